"""The records that travel in a lane, as int32 words.

Every record starts with a header (its kind, and its size in words, header included).

    client to worker
    OPEN_NGRAM    header, slot, history_len, lookup_min, lookup_max, latest
    OPEN_SUFFIX   header, slot, history_len, prompt_len, stored_len, min_confidence,
                  has_prediction, is_patient, namespace...
    APPEND        header, slot, tokens...
    ASK           header, slot, step, row, k, tokens...
    FINISH        header, slot

    worker to client, one of these for each ASK
    DRAFT         header, step, row, tokens...
    SCORED_DRAFT  header, step, row, tokens..., confidences... (16 bits each, the first lowest)
"""

from typing import Final

from ngramd.shm.native.compiler import kernel
from ngramd.shm.wire.lane import Port, put, take

MALFORMED: Final = 0
OPEN_NGRAM: Final = 1
APPEND: Final = 2
ASK: Final = 3
FINISH: Final = 4
DRAFT: Final = 5
OPEN_SUFFIX: Final = 6
SCORED_DRAFT: Final = 7

# Sizes without the parts that vary.
OPEN_NGRAM_WORDS: Final = 6
OPEN_SUFFIX_WORDS: Final = 8
APPEND_WORDS: Final = 2
ASK_WORDS: Final = 5
FINISH_WORDS: Final = 2
DRAFT_WORDS: Final = 3

CONFIDENCE_BITS: Final = 16
CONFIDENCE_SCALE: Final = (1 << CONFIDENCE_BITS) - 1  # Stands for certainty.
MIN_CONFIDENCE_SCALE: Final = 1 << 30
STEP_MASK: Final = 0x7FFFFFFF
# Each party publishes after this many records, so that the two work on a large step at once.
RECORDS_PER_PUBLISH: Final = 16

_KIND_BITS: Final = 8


@kernel
def scored_draft_words(length: int) -> int:
    return DRAFT_WORDS + length + (length + 1) // 2


@kernel
def scored_draft_len(size: int) -> int:
    return 2 * (size - DRAFT_WORDS) // 3


@kernel
def put_header(port: Port, kind: int, size: int) -> None:
    put(port, size << _KIND_BITS | kind)


@kernel
def take_header(port: Port) -> tuple[int, int]:
    """Return a record's kind and size. The kind is MALFORMED unless all of it was published."""
    available = port.read_limit - port.read
    header = take(port)
    size = header >> _KIND_BITS
    kind = header & ((1 << _KIND_BITS) - 1)
    return (kind if 2 <= size <= available else MALFORMED), size
