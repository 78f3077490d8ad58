"""The settings of a replay, and the draft options that each tenant gets from them."""

import hashlib
from dataclasses import dataclass, replace
from typing import Final

from ngramd.shm import DraftOptions

_SAMPLES: Final = 4


@dataclass(frozen=True)
class ReplaySettings:
    options: DraftOptions
    k: int
    concurrency: int
    sampled: frozenset[int] = frozenset()  # The numbers of the requests to keep a `Sample` of.


def choose_samples(requests: int) -> frozenset[int]:
    """Choose the requests that a report quotes. They are spread evenly, so as to be typical."""
    return frozenset((2 * part + 1) * requests // (2 * _SAMPLES) for part in range(_SAMPLES))


def options_for(options: DraftOptions, tenant: str | None) -> DraftOptions:
    """Return a tenant's options, whose namespace lies under the replay's."""
    if options.namespace is None or tenant == "":
        return options
    digest = tenant and hashlib.sha256(tenant.encode(errors="surrogatepass")).hexdigest()[:32]
    return replace(options, namespace=digest and f"{options.namespace}/{digest}")
