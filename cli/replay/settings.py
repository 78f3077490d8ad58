"""The settings of a replay, and the draft options that each tenant gets from them."""

import hashlib
from dataclasses import dataclass, replace

from ngramd.shm import DraftOptions


@dataclass(frozen=True)
class ReplaySettings:
    options: DraftOptions
    k: int
    concurrency: int
    sampled: frozenset[int] = frozenset()  # The numbers of the requests to keep a `Sample` of.

    def with_namespace(self, namespace: str) -> "ReplaySettings":
        return replace(self, options=replace(self.options, namespace=namespace))


def options_for(options: DraftOptions, tenant: str | None) -> DraftOptions:
    """Return a tenant's options, whose namespace lies under the replay's."""
    if options.namespace is None or tenant == "":
        return options
    digest = tenant and hashlib.sha256(tenant.encode(errors="surrogatepass")).hexdigest()[:32]
    return replace(options, namespace=digest and f"{options.namespace}/{digest}")
