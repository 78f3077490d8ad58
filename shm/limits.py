"""The bounds that client and daemon agree on."""

from typing import Final

WORKERS_MAX: Final = 64  # A client keeps one bit per worker in an int64.
CLIENTS_MAX: Final = 32
REQUESTS_MAX: Final = 16_384  # How many requests one client may have open at once.
HISTORY_LEN_MAX: Final = (1 << 22) - 1  # The index packs a position into 22 bits.
LOOKUP_LEN_MAX: Final = 1024  # The index packs an n-gram's length into the other 10.
DRAFT_LEN_MAX: Final = 256  # One draft must fit the smallest ring.
RETENTION_S_MAX: Final = 3650 * 86_400
CORPUS_BYTES_MIN: Final = 1 << 20
CORPUS_BYTES_MAX: Final = 8 << 30  # A larger corpus could not be saved in time at a stop.
DEADLINE_MS_MAX: Final = 3_600_000
ENGINE_K: Final = 32  # A governed engine verifies only what pays, so its default k is a ceiling.
DEFAULT_DEADLINE_MS: Final = 10.0
LOAD_PER_WORKER: Final = 1024  # The `Traits.load` that a worker serves within that deadline.

TOKEN_MIN: Final = -(1 << 31)
TOKEN_MAX: Final = (1 << 31) - 1
PADDING: Final = -1  # Fills rows of new tokens and of drafts.

# How many sections a step's packed drafts have: tokens, then confidences, then a tree's links.
PLAIN: Final = 1
SCORED: Final = 2
BRANCHED: Final = 3

MODES: Final = ("on", "shadow", "off")  # An engine's modes. Compiled code knows them by index.
ON, SHADOW, OFF = range(len(MODES))
