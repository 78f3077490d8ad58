"""What stops a replay."""

import importlib
from typing import Any


class ReplayError(Exception):
    """The message is for the user, and names the cause."""


class BadRecordError(ReplayError):
    """One record cannot be read, and perhaps the others can."""


def missing_extra(package: str, extra: str, needed_for: str) -> ReplayError:
    return ReplayError(f"{needed_for} needs {package}: pip install 'ngramd[{extra}]'")


def import_extra(module: str, extra: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise missing_extra(module.partition(".")[0], extra, needed_for) from None
