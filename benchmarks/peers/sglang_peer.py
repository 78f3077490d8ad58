"""SGLang's own n-gram corpus, built from its wheel, and driven as its worker drives it."""

import ctypes
import functools
import itertools
import subprocess
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.peers.vllm_peer import download_wheel

SGLANG_VERSION: Final = "1.0.1"
# Its defaults.
_CAPACITY: Final = 10_000_000
_DEPTH: Final = 18
_BREADTH: Final = 10
_PROMPT_TAIL_LEN: Final = 1024

_SOURCES: Final = "sglang/kernels/jit/csrc/ngram_corpus/"
_UNITS: Final = ("ngram", "result", "suffix_automaton", "trie")
_BRIDGE: Final = Path(__file__).with_name("sglang_bridge.cpp")


class Trees(NamedTuple):
    """In SGLang's form, with the root as node 0."""

    nodes: NDArray[Any]  # [batch, k + 1]
    masks: NDArray[np.uint8]  # [batch, k + 1, k + 1]

    def tolist(self) -> list[list[int]]:
        return list(self.nodes[:, 1:].tolist())

    @property
    def parents(self) -> NDArray[np.int64]:
        order = np.arange(self.nodes.shape[1])
        return np.asarray((np.tril(self.masks, -1) * order).max(axis=2)[:, 1:] - 1)


class SglangCorpus:
    """Behind the interface that `replay` drives. Its trees have `k` nodes, whatever is asked."""

    def __init__(self, k: int, capacity: int = _CAPACITY) -> None:
        self._library, self._nodes = load_library(), k + 1
        address = self._library.corpus_new(capacity, _DEPTH, _BREADTH, self._nodes)
        self._corpus = ctypes.c_void_p(address)
        self._handles = itertools.count()
        self._tails: dict[int, list[int]] = {}
        self._lens: dict[int, int] = {}

    def open(self, prompt_tokens: Any, options: object = None) -> int:
        handle, tail = next(self._handles), prompt_tokens[-_PROMPT_TAIL_LEN:].tolist()
        self._tails[handle], self._lens[handle] = tail[-_DEPTH:], len(prompt_tokens)
        self._library.corpus_insert(self._corpus, *_flatten([tail]))
        return handle

    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> Trees | None:
        """A request's last tokens, which come with a k of 0, never reach SGLang's corpus."""
        if k == 0:
            return None
        tails, lens, batch, nodes = self._tails, self._lens, len(requests), self._nodes
        for handle, tokens in zip(requests, new_tokens, strict=True):
            tails[handle] = (tails[handle] + tokens)[-_DEPTH:]
            lens[handle] += len(tokens)
        trees = Trees(np.empty((batch, nodes), np.int32), np.empty((batch, nodes, nodes), np.uint8))
        flat = _flatten([tails[handle] for handle in requests])
        arrays = np.array(requests), np.array([lens[handle] for handle in requests]), *trees
        self._library.corpus_match(self._corpus, *flat, *(array.ctypes for array in arrays))
        self._library.corpus_insert(self._corpus, *flat)
        return trees

    def finish(self, request: int) -> None:
        del self._tails[request], self._lens[request]
        self._library.corpus_forget(self._corpus, ctypes.c_int64(request))

    def close(self) -> None:
        self._library.corpus_free(self._corpus)


def count_nodes(lengths: Iterable[tuple[int, int]]) -> int:
    """Return a capacity that acts as the default does, for these prompts' and responses' lengths.

    A smaller corpus takes less time to build.
    """
    tokens = sum(min(prompt, _PROMPT_TAIL_LEN) + response + _DEPTH for prompt, response in lengths)
    return min(tokens * _DEPTH, _CAPACITY)


def _flatten(rows: list[list[int]]) -> tuple[Any, Any, int]:
    tokens = np.array(list(itertools.chain.from_iterable(rows)), np.int32)
    return tokens.ctypes, np.cumsum(list(map(len, rows))).ctypes, len(rows)


@functools.cache
def load_library() -> ctypes.CDLL:
    wheel = download_wheel(SGLANG_VERSION, "sglang")
    path = wheel.with_name(f"sglang-corpus-{SGLANG_VERSION}.so")
    if not path.exists() or path.stat().st_mtime < _BRIDGE.stat().st_mtime:
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [n for n in archive.namelist() if n.startswith(_SOURCES)])
            sources = Path(folder, _SOURCES)
            flags = ["-std=c++20", "-O3", "-pthread", "-shared", "-fPIC", f"-I{sources}"]
            units = [sources / f"{unit}.cpp" for unit in _UNITS]
            subprocess.run(["g++", *flags, _BRIDGE, *units, "-o", path], check=True)
    library = ctypes.CDLL(str(path))
    library.corpus_new.restype = ctypes.c_void_p
    return library
