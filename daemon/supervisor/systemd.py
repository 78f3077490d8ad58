"""Tell systemd that the daemon is ready, for a unit of `Type=notify`."""

import os
import socket

from ngramd.shm.log import logger


def notify_ready() -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # An abstract socket.
        address = "\0" + address[1:]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(b"READY=1", address)
    except OSError as error:
        logger.warning("cannot tell systemd that the daemon is ready: %s", error)
