"""Resolve `--metrics-host`, and refuse a value that means every interface only by accident."""

import ipaddress
import socket
from typing import Final

_EVERY_INTERFACE: Final = ("0.0.0.0", "::")


def parse_metrics_host(host: str) -> str:
    """Return `host`, or raise `ValueError` if it is blank, as an unset variable leaves it."""
    if not host.strip():
        raise ValueError("the address is empty. For every interface, write 0.0.0.0 or ::")
    return host


def resolve_metrics_host(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Return the address to listen on. Raise `ValueError` or `OSError` if there is none."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    found = socket.getaddrinfo(parse_metrics_host(host), None, family)[0][4][0]
    address = ipaddress.ip_address(found)
    # The resolver also takes 0, 0x0 and ::ffff:0.0.0.0 for every interface, and a name may be it.
    mapped = address.ipv4_mapped if isinstance(address, ipaddress.IPv6Address) else None
    if (mapped or address).is_unspecified and host not in _EVERY_INTERFACE:
        raise ValueError(f"{host!a} is every interface. If you mean that, write 0.0.0.0 or ::")
    return address
