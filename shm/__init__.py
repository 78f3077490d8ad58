"""The engine's side of ngramd: attach to a daemon and ask it for drafts."""

from importlib import import_module
from typing import TYPE_CHECKING

from ngramd.shm.errors import DaemonError

if TYPE_CHECKING:
    from ngramd.shm.admin.private_daemon import PrivateDaemon
    from ngramd.shm.client.client import Client
    from ngramd.shm.client.drafts import Drafts
    from ngramd.shm.options import DraftOptions

__all__ = ["Client", "DaemonError", "DraftOptions", "Drafts", "PrivateDaemon"]

# These import numpy or numba, which `ngramd status` and `ngramd stop` should not wait for.
_LAZY_MODULES = {
    "Client": "client.client",
    "Drafts": "client.drafts",
    "DraftOptions": "options",
    "PrivateDaemon": "admin.private_daemon",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
