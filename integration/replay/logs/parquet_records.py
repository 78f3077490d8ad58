"""Read Parquet, a few rows at a time."""

import contextlib
import io
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Final

from ngramd.integration.replay.errors import ReplayError, missing_extra
from ngramd.integration.replay.logs.records import BadRecord, Record

PARQUET_MAGIC: Final = b"PAR1"
_BATCH_ROWS: Final = 64
_BUFFER_BYTES: Final = 1 << 20  # Without a buffer, a whole row group is read at once.


def read_parquet(stream: io.BufferedReader, name: str) -> Iterator[Record | BadRecord]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("pyarrow", "parquet", f"{name} is Parquet, which") from None
    numbers = itertools.count(1)
    with _seekable(stream) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
                for row in range(len(batch)):
                    place = f"{name}: row {next(numbers)}"
                    try:
                        yield Record(place, batch.slice(row, 1).to_pylist()[0])
                    except (OverflowError, ValueError) as error:
                        yield BadRecord(place, str(error))
        except pyarrow.ArrowException as error:
            raise ReplayError(f"cannot read {name}: {error}") from error


@contextlib.contextmanager
def _seekable(stream: io.BufferedReader) -> Iterator[IO[bytes]]:
    """Parquet's index is at the file's end."""
    if stream.seekable():
        yield stream
    else:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            yield copy
