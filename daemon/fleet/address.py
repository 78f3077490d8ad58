"""Parse a fleet's URL. It may hold a password, so no message here quotes it."""

import os
import re
from dataclasses import dataclass, field
from typing import Final
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

RAY: Final = "ray"
_SCHEMES: Final = ("redis", "rediss", "valkey", "valkeys", "unix", RAY)
_PATH_OPTIONS: Final = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
_SECRET_OPTIONS: Final = ("username", "password", "ssl_password")
_ESCAPING: Final = "Any of : / ? # [ ] @ & % in a password must be percent-encoded"


@dataclass(frozen=True)
class FleetAddress:
    scheme: str
    server: str  # A host and perhaps a port.
    name: str  # One server may keep the logs of several fleets.
    shown: str  # The URL without credentials, for messages.
    server_url: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> "FleetAddress":
        """Parse a URL, or raise `ValueError`."""
        parts = _split(url.strip())
        options = dict(parse_qsl(parts.query))
        for option in _PATH_OPTIONS:
            if not os.path.isabs(options.get(option, "/")):
                raise ValueError(f"the URL's {option} must be an absolute path")
        given = parts.username, parts.password, *map(options.get, _SECRET_OPTIONS)
        secrets = {form for secret in given if secret for form in (secret, unquote(secret))}
        if parts.scheme == RAY and (secrets or parts.query or parts.path.strip("/")):
            raise ValueError("give Ray as ray://auto, or as ray://HOST:PORT of its head node's GCS")
        server = parts.netloc.rpartition("@")[2]
        shown = f"{parts.scheme}://{server}{parts.path}{'#' * bool(parts.fragment)}{parts.fragment}"
        scheme = parts.scheme.replace("valkey", "redis")
        server_url = f"{scheme}://{parts.netloc}{parts.path}?{parts.query}"
        longest_first = tuple(sorted(secrets, key=len, reverse=True))
        return cls(scheme, server, parts.fragment or "default", shown, server_url, longest_first)

    def without_secrets(self, message: str) -> str:
        for secret in self.secrets:
            message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
        return message


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise ValueError(f"the URL's host or port is malformed. {_ESCAPING}") from None
    if parts.scheme not in _SCHEMES:
        raise ValueError(f"the URL must start with one of {', '.join(f'{s}://' for s in _SCHEMES)}")
    if parts.scheme == "unix":
        if parts.hostname or not parts.path.startswith("/") or "@" in parts.path:
            raise ValueError(f"give a socket as unix:///path/to/it. {_ESCAPING}")
    elif not parts.hostname or not re.fullmatch(r"/?[0-9]*", parts.path) or "@" in parts.query:
        raise ValueError(f"the URL needs a host, and then at most a database's number. {_ESCAPING}")
    if not re.fullmatch(r"[A-Za-z0-9._-]{0,64}", parts.fragment):
        raise ValueError(f"a fleet's name, after #, is up to 64 of A-Z a-z 0-9 . _ -. {_ESCAPING}")
    return parts
