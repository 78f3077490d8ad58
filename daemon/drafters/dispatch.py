"""Pass each call on to a request's drafter. No other file in the daemon knows which exist."""

import ctypes
import importlib
from collections.abc import Callable
from typing import Any, Final

from ngramd.daemon.corpus.store.layout import CorpusMemory
from ngramd.daemon.drafters.interface import OWN_BYTES_MAX, Drafter
from ngramd.shm.native.compiler import switch
from ngramd.shm.native.structs import Struct
from ngramd.shm.options import DRAFTERS


def _load(name: str) -> Drafter:
    drafter: Drafter = importlib.import_module(f"{__package__}.{name}.drafter").DRAFTER
    if ctypes.sizeof(drafter.state) > OWN_BYTES_MAX:
        raise TypeError(f"the state of {name!r} is above {OWN_BYTES_MAX} bytes: allocate the rest")
    return drafter


_DRAFTERS: Final = [_load(name) for name in DRAFTERS]


def _each(operation: str) -> Callable[..., Any]:
    """Return a kernel that takes a drafter's number and calls that drafter's `operation`."""
    kernels = [getattr(drafter, operation) for drafter in _DRAFTERS]
    return switch({number: one for number, one in enumerate(kernels) if one})


open: Final = _each("open")
draft: Final = _each("draft")
prepare: Final = _each("prepare")
warm_cache: Final = _each("warm_cache")
note_tokens: Final = _each("note_tokens")
has_work: Final = _each("has_work")
lag: Final = _each("lag")
work: Final = _each("work")
size_bytes: Final = _each("size_bytes")
free: Final = _each("free")


def new_workspaces(corpus: CorpusMemory) -> list[Struct]:
    return [one.new_workspace(corpus) if one.new_workspace else Struct() for one in _DRAFTERS]
