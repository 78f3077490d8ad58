"""A fleet's log in Valkey or Redis: a stream for each topic."""

from collections.abc import Iterator
from typing import Any, Final

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ngramd.daemon.fleet.address import FleetAddress
from ngramd.daemon.fleet.log import CHUNKS, RESPONSES, TIMEOUT_S, Entry, LogError, Orders

_FIELD: Final = b"data"
_CHUNKS_LIFE_S: Final = 60


class RedisLog:
    def __init__(self, address: FleetAddress, retention_s: int | None = None) -> None:
        """Raise `ValueError` for an option that the client does not know."""
        self._prefix = f"ngramd:{{{address.name}}}:"
        # In case no host is left to trim a stream, it expires this long after its last append.
        self._lives_s = {CHUNKS: min(retention_s or _CHUNKS_LIFE_S, _CHUNKS_LIFE_S)}
        if retention_s:
            self._lives_s[RESPONSES] = retention_s
        try:
            pool = redis.ConnectionPool.from_url(
                address.server_url,
                protocol=2,
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
                retry=Retry(NoBackoff(), 0),  # An append that is sent again is stored again.
                **({"ssl_check_hostname": True} if address.scheme == "rediss" else {}),
            )
            # A pool would silently replace a broken connection, and hide a restart of the server.
            self._connection: Any = pool.make_connection()  # This does not connect yet.
        except (TypeError, redis.RedisError) as error:
            raise ValueError(f"an option of the URL is wrong: {error}") from None

    def carry_out(self, orders: Orders) -> list[list[Entry]]:
        commands, connection = list(self._commands(orders)), self._connection
        try:
            connection.send_packed_command(connection.pack_commands(commands))
            replies = [connection.read_response() for _ in commands]
        except (redis.RedisError, OSError) as error:
            # After a failover this server may be a replica, and the address may lead to another.
            connection.disconnect()
            # The server quotes an unknown command's arguments, which are tenants' tokens. The
            # client has no exception type for that reply, so the quotation is cut from the text.
            raise LogError(str(error).partition(", with args")[0]) from None
        return [
            [Entry(cursor, _data_of(fields)) for cursor, fields in page]
            for page in replies[len(replies) - len(orders.reads) :]
        ]

    def _commands(self, orders: Orders) -> Iterator[tuple[Any, ...]]:
        prefix = self._prefix
        for topic in dict(orders.deletions):
            yield "XDEL", prefix + topic, *(one for its, one in orders.deletions if its == topic)
        for topic, cursor in orders.trims:
            time_ms, serial = map(int, cursor.split(b"-"))
            yield "XTRIM", prefix + topic, "MINID", f"{time_ms}-{serial + 1}"
        for topic, data in orders.appends:
            yield "XADD", prefix + topic, "*", _FIELD, data
        for topic in dict(orders.appends).keys() & self._lives_s.keys():
            yield "EXPIRE", prefix + topic, self._lives_s[topic]
        for topic, cursor, count in orders.reads:
            yield "XRANGE", prefix + topic, b"(" + cursor if cursor else "-", "+", "COUNT", count


def _data_of(fields: list[bytes]) -> bytes:
    """Return our field of an entry, whose names and values alternate."""
    return dict(zip(fields[::2], fields[1::2], strict=True)).get(_FIELD, b"")
