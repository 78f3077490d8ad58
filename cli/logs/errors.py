"""The errors that stop a replay, and the import of optional packages."""

import importlib
from typing import Any


class ReplayError(Exception):
    """A replay cannot go on. The message is for the user, and names the cause."""


def import_extra(module: str, extra: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ReplayError(f"{needed_for} needs {package}: pip install 'ngramd[{extra}]'") from None
