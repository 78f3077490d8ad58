"""Read what a daemon's processes hold, shared or private. It needs root."""

import contextlib
import itertools
import mmap

import numpy as np
import psutil

from ngramd.shm.admin.control import read_status
from tests.support import forking
from tests.support.corpus import SECRET_TOKENS, shared_memory_of

_PRESENT, _FRAME = 1 << 63, (1 << 55) - 1


def all_memory_of(name):
    """Yield a daemon's shared memory, and each private page that it has written."""
    # Only a job that has ended may have touched a shared page, so no page table need show it.
    yield from shared_memory_of(name)
    supervisor = psutil.Process(read_status(name).pid)
    seen = set()
    if origin := forking.server.process:
        seen.update(frame for _, frames in _pages(origin.pid) for frame in frames.tolist())
    for process in (supervisor, *supervisor.children()):
        with (
            contextlib.suppress(OSError, psutil.Error),  # It has ended, and its memory with it.
            open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory,
        ):
            for start, frames in _pages(process.pid):
                is_new = np.array([frame and frame not in seen for frame in frames.tolist()], bool)
                seen.update(frames.tolist())
                edges = np.flatnonzero(np.diff(is_new, prepend=False, append=False)).tolist()
                for first, stop in zip(edges[::2], edges[1::2], strict=True):
                    memory.seek(start + first * mmap.PAGESIZE)
                    yield memory.read((stop - first) * mmap.PAGESIZE)


def _pages(pid):
    """For each private writable mapping: its start, and each page's frame, or 0 if it has none."""
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/pagemap", "rb", 0) as pagemap:
        for span, rights, *_ in map(str.split, maps.readlines()):
            if rights == "rw-p":
                start, stop = (int(address, 16) // mmap.PAGESIZE for address in span.split("-"))
                pagemap.seek(8 * start)
                entries = np.frombuffer(pagemap.read(8 * (stop - start)), np.uint64)
                frames = np.where(entries & _PRESENT, entries & _FRAME, 0)
                assert frames.any() == (entries & _PRESENT).any(), "only root sees page frames"
                yield start * mmap.PAGESIZE, frames


def pairs_in(blobs):
    """The pairs of secret tokens that lie side by side, as int32s or in the corpus's cells.

    A process has so much other data that a single token may be there by chance.
    """
    found = set()
    for blob in blobs:
        data = np.frombuffer(blob, np.uint8)
        starts = np.flatnonzero(data[3:] == SECRET_TOKENS.start >> 24)
        for gap in (4, 8):
            starts = starts[starts + gap + 4 <= len(data)]
            places = starts[:, None] + [0, 1, 2, 3, gap, gap + 1, gap + 2, gap + 3]
            pairs = np.ascontiguousarray(data[places]).view("<i4")
            is_secret = (SECRET_TOKENS.start <= pairs) & (pairs < SECRET_TOKENS.stop)
            found.update(map(tuple, pairs[is_secret.all(axis=1)].tolist()))
    return found


def remembers(name, text):
    """Whether any memory of the daemon's has two successive tokens of this secret text."""
    return not pairs_in(all_memory_of(name)).isdisjoint(itertools.pairwise(text))
