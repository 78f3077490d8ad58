"""Put finished responses into the corpus, by the path that an engine's take."""

import functools
from collections.abc import Iterable, Sequence

from ngramd.shm.client.client import Client
from ngramd.shm.options import DraftOptions


def store_responses(
    client: Client, responses: Iterable[tuple[str, Sequence[int]]]
) -> tuple[int, int]:
    """Take namespaces and tokens, and return how many responses and tokens there were.

    The client must have no deadline.
    """
    count = tokens = 0
    for namespace, response in responses:  # One at a time, which keeps their order.
        request = client.open([], _options_for(namespace))
        client.propose([request], [response], 0)
        client.finish(request)
        count += 1
        tokens += len(response)
    return count, tokens


@functools.lru_cache(maxsize=1024)
def _options_for(namespace: str) -> DraftOptions:
    return DraftOptions(drafter="suffix", namespace=namespace)
