"""ngramd's own errors. Bad arguments raise `TypeError` or `ValueError` instead."""


class DaemonError(RuntimeError):
    """The daemon cannot be started, reached or stopped. The message says why."""


class NotRunningError(DaemonError):
    """No live daemon has the name."""


class NotReadyError(DaemonError):
    """The daemon is still starting."""


class MismatchError(DaemonError):
    """The daemon is of another release than this program."""
