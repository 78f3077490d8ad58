"""One request of a log, as tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class RecordedRequest(NamedTuple):
    prompt_parts: list[NDArray[np.int32]]  # The requests of one conversation share these.
    response: list[int]
    tenant: str | None = ""  # It is "" if tenants are not kept apart, and None to share nothing.
    user: str | None = None  # Who sent it, if the log says so and its tenants were not named.

    @property
    def prompt(self) -> NDArray[np.int32]:
        return np.concatenate(self.prompt_parts)
