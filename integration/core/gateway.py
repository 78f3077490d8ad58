"""Read a request's namespace from the HTTP header that the operator's gateway sets.

An adapter calls this in the engine's API server, and adds the result to every request that goes to
the scheduler, after the body is parsed. So no route, content type or encoding needs its own care.
"""

import logging
from collections.abc import Iterable
from typing import TypeAlias

from ngramd.integration.core.options import check_namespace_part

Headers: TypeAlias = Iterable[tuple[bytes, bytes]]  # As in ASGI.


def vouch_for_namespace(headers: Headers, name: str, logger: logging.Logger | None) -> str:
    """Return the header's value. If it is missing or cannot be trusted, log why and return ""."""
    try:
        return _read_header(headers, name)
    except ValueError as error:
        if logger:
            logger.warning("ngramd gives a request no namespace: %s", error)
        return ""


def _read_header(headers: Headers, name: str) -> str:
    what, wanted = f"the {name} header", name.lower().encode()
    values = [value for key, value in headers if key.lower() == wanted]
    if not values:
        raise ValueError(f"it lacks {what}")
    # A proxy may join repeated headers with commas, and one of them would be the caller's.
    if len(values) > 1 or b"," in values[0]:
        raise ValueError(
            f"{what} is repeated or has a comma. The gateway must replace the caller's, and not "
            "add to it"
        )
    try:
        namespace = values[0].strip(b" \t").decode()
    except UnicodeDecodeError:
        raise ValueError(f"{what} is not UTF-8") from None
    check_namespace_part(namespace, what)
    return namespace
