"""Put finished responses into the corpus, by the path that an engine's take."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Final

from ngramd.shm.client.client import Client
from ngramd.shm.client.placement import LOAD_BEFORE_SPILL, LOADS
from ngramd.shm.options import DraftOptions

_BATCH: Final = LOAD_BEFORE_SPILL // LOADS["suffix"]  # For one worker, which keeps their order.


def store_responses(
    client: Client, responses: Iterable[tuple[str, Sequence[int]]]
) -> tuple[int, int]:
    """Take namespaces and tokens, and return how many responses and tokens there were.

    The client must have no deadline.
    """
    waiting = iter(responses)
    count = tokens = 0
    while batch := list(itertools.islice(waiting, _BATCH)):
        requests = [client.open([], _options_for(namespace)) for namespace, _ in batch]
        client.propose(requests, [response for _, response in batch], 0)
        for request in requests:
            client.finish(request)
        count += len(batch)
        tokens += sum(len(response) for _, response in batch)
    return count, tokens


@functools.lru_cache(maxsize=1024)
def _options_for(namespace: str) -> DraftOptions:
    return DraftOptions(drafter="suffix", namespace=namespace)
