"""What stops a replay."""


class ReplayError(Exception):
    """The message is for the user, and names the cause."""


class BadRecordError(ReplayError):
    """One record cannot be read, and perhaps the others can."""


def missing_extra(package: str, extra: str, needed_for: str) -> ReplayError:
    return ReplayError(
        f"{needed_for} needs {package}: `pip install {package}`, or install ngramd with its "
        f"[{extra}] extra"
    )
