"""Drafts for a whole engine: every rank of a `torch.distributed` group gets the same ones."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ngramd.integration.group import GroupDrafts, GroupProposer

__all__ = ["GroupDrafts", "GroupProposer"]


def __getattr__(name: str) -> object:
    """Import torch only on demand: replay at one rank, and so the demo, runs without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.group"), name)
