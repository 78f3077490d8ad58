"""Turn responses into entries of the fleet's log, and back."""

import io
from collections.abc import Iterator
from typing import Final

import numpy as np

from ngramd.daemon.corpus.store.batch import Batch, SnapshotError, read_frame
from ngramd.daemon.corpus.store.headers import FINISHED, IS_PINNED
from ngramd.daemon.fleet.log import CHUNKS, RESPONSES
from ngramd.shm.log import logger

ENTRY_VERSION: Final = b"\x01"  # Then come the sender's 8 bytes, and a frame.
PREFIX_BYTES: Final = 9
_ENTRY_TOKENS: Final = 1 << 14


def encode(topic: str, batch: Batch, prefix: bytes, span_ms: int | None) -> Iterator[bytes]:
    """Yield the entries for a batch.

    An entry is deleted when its oldest response expires. So with a `span_ms`, the finished
    responses in one entry began within that time of each other.
    """
    if not len(batch.records):
        return
    batch.records["marks"] &= FINISHED | IS_PINNED
    groups = [batch]
    if topic == RESPONSES and span_ms:
        spans = batch.records["began_ms"] // span_ms
        groups = [batch.only(spans == span) for span in np.unique(spans)]
    for group in groups:
        for part in [group] if topic == CHUNKS else group.split(_ENTRY_TOKENS):
            yield prefix + part.frame()


def decode(data: bytes) -> Batch | None:
    """Return an entry's responses, or None if it has none or is malformed, which is logged."""
    try:
        if not data.startswith(ENTRY_VERSION):
            raise SnapshotError("it is another program's, or a later release's")
        batch = read_frame(io.BytesIO(data[PREFIX_BYTES:]).read)
    except SnapshotError as error:
        logger.warning("an entry of the fleet's log is skipped: %s", error)
        return None
    return batch if batch and len(batch.records) else None
