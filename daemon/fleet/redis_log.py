"""A fleet's log in Valkey or Redis: a stream for each topic."""

from typing import Final

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ngramd.daemon.fleet.address import FleetAddress
from ngramd.daemon.fleet.log import PIECES, TIMEOUT_S, Entry, LogError, Orders

_FIELD: Final = b"data"
_PIECES_LIFE_S: Final = 60  # For when no host is left to trim them.


class RedisLog:
    def __init__(self, address: FleetAddress) -> None:
        """Raises `ValueError` for an option that the client does not know."""
        self._prefix = f"ngramd:{{{address.name}}}:"
        try:
            self._client = redis.Redis.from_url(
                address.server_url,
                protocol=2,
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
                retry=Retry(NoBackoff(), 0),  # An append that is sent again is stored again.
                **({"ssl_check_hostname": True} if address.scheme == "rediss" else {}),
            )
            pool = self._client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # This does not connect yet.
        except (TypeError, redis.RedisError) as error:
            raise ValueError(f"an option of the URL is wrong: {error}") from None

    def carry_out(self, orders: Orders) -> list[list[Entry]]:
        pipeline, prefix = self._client.pipeline(transaction=False), self._prefix
        for topic, cursor in orders.deletions:
            pipeline.xdel(prefix + topic, cursor)
        for topic, cursor in orders.trims:
            time_ms, serial = map(int, cursor.split(b"-"))
            pipeline.xtrim(prefix + topic, minid=f"{time_ms}-{serial + 1}", approximate=False)
        for topic, data in orders.appends:
            pipeline.xadd(prefix + topic, {_FIELD: data})
        if any(topic == PIECES for topic, _ in orders.appends):
            pipeline.expire(prefix + PIECES, _PIECES_LIFE_S)
        for topic, cursor, count in orders.reads:
            pipeline.xrange(prefix + topic, b"(" + cursor if cursor else "-", count=count)
        try:
            replies = pipeline.execute(raise_on_error=False)  # Its own error would quote tokens.
        except (redis.RedisError, OSError) as error:
            raise LogError(str(error)) from None
        for reply in replies:
            if isinstance(reply, Exception):
                raise LogError(str(reply).partition(", with args")[0])
        return [
            [Entry(cursor, fields.get(_FIELD, b"")) for cursor, fields in page]
            for page in replies[len(replies) - len(orders.reads) :]
        ]
