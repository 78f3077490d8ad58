"""Read and erase whole responses with numpy, while workers go on writing."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ngramd.daemon.corpus.layout import (
    BLOCK_CELLS,
    FIRST_VALUE,
    TO_FIRST,
    TO_NEXT,
    TO_PREVIOUS,
    CorpusMemory,
)
from ngramd.shm.limits import PADDING
from ngramd.shm.namespaces import KEY_WORDS, NAMESPACE_BYTES_MAX, namespace_words

_BLOCKS_AT_ONCE: Final = 1024


class Contents(NamedTuple):
    """Responses, oldest first."""

    namespaces: list[str]
    namespace_numbers: NDArray[np.uint32]  # For each response, an index into `namespaces`.
    lengths: NDArray[np.uint32]
    tokens: NDArray[np.int32]  # End to end.

    @classmethod
    def of(cls, responses: Iterable[tuple[str, ArrayLike]]) -> "Contents":
        namespaces: dict[str, int] = {}
        namespace_numbers, texts = [], []
        for namespace, tokens in responses:
            namespace_numbers.append(namespaces.setdefault(namespace, len(namespaces)))
            texts.append(np.asarray(tokens, np.int32))
        return cls(
            list(namespaces),
            np.array(namespace_numbers, np.uint32),
            np.array([len(text) for text in texts], np.uint32),
            np.concatenate([np.empty(0, np.int32), *texts]),
        )

    def without_padding(self) -> "Contents":
        """No engine gives a -1. A stray one is dropped, and ends the response that it is in."""
        if PADDING not in self.tokens:
            return self
        return self.of(
            (namespace, list(part))
            for namespace, tokens in self.responses()
            for is_padding, part in itertools.groupby(tokens, lambda token: token == PADDING)
            if not is_padding
        )

    def responses(self) -> Iterator[tuple[str, list[int]]]:
        start = 0
        for number, length in zip(
            self.namespace_numbers.tolist(), self.lengths.tolist(), strict=True
        ):
            yield self.namespaces[number], self.tokens[start : start + length].tolist()
            start += length

    def sizes(self) -> list[tuple[str, int, int]]:
        """Each namespace with its responses and its tokens."""
        responses = np.bincount(self.namespace_numbers).tolist()
        tokens = np.bincount(self.namespace_numbers, self.lengths).astype(np.int64).tolist()
        return sorted(zip(self.namespaces, responses, tokens, strict=True))


def read_contents(corpus: CorpusMemory, only: Collection[str] | None = None) -> Contents:
    named = itertools.starmap(_split_off_name, _read_chains(corpus))
    return Contents.of(
        (namespace, tokens)
        for namespace, tokens in named
        if namespace and len(tokens) and (only is None or namespace in only)
    )


def erase_namespace(corpus: CorpusMemory, namespace: str) -> None:
    """Zero its blocks. A response in progress goes on as a new one."""
    ring = _ring(corpus)
    key = namespace_words(namespace)[:KEY_WORDS]
    for numbers in _block_numbers(corpus):
        places = numbers % corpus.block_count
        ring[places[(ring[places, :KEY_WORDS].astype(np.int32) == key).all(axis=1)]] = 0


def _read_chains(corpus: CorpusMemory) -> Iterator[tuple[tuple[int, ...], NDArray[np.int32]]]:
    """The key and the values of each response whose first block is there."""
    ring = _ring(corpus)
    # By the number of a chain's last block so far: its first block, its key and its values.
    chains: dict[int, tuple[int, tuple[int, ...], list[NDArray[np.int32]]]] = {}
    for numbers in _block_numbers(corpus):
        cells = ring[numbers % corpus.block_count]  # A copy, which no one writes to.
        values = cells.astype(np.int32)
        is_stamped = (cells >> 32).astype(np.int32) == numbers.astype(np.int32)[:, None]
        is_stamped[:, TO_NEXT] = True
        stops = np.logical_and.accumulate(is_stamped, axis=1).sum(axis=1).tolist()
        heads = values[:, :FIRST_VALUE].tolist()
        for number, head, row, stop in zip(numbers.tolist(), heads, values, stops, strict=True):
            if stop <= FIRST_VALUE:
                continue
            if head[TO_FIRST] == 0:
                chains[number] = (number, tuple(head[:KEY_WORDS]), [row[FIRST_VALUE:stop]])
            elif chain := chains.pop(number - head[TO_PREVIOUS], None):
                chain[2].append(row[FIRST_VALUE:stop])
                chains[number] = chain
    for _, key, parts in sorted(chains.values()):
        yield key, np.concatenate(parts)


def _split_off_name(
    key: tuple[int, ...], values: NDArray[np.int32]
) -> tuple[str | None, NDArray[np.int32]]:
    """The name is None unless it is whole and gives the key."""
    size_bytes = int(values[0])
    if not 0 < size_bytes <= NAMESPACE_BYTES_MAX:
        return None, values
    name_end = 1 + (size_bytes + 3) // 4
    name = values[1:name_end].tobytes()[:size_bytes].decode(errors="replace")
    is_sound = namespace_words(name)[:KEY_WORDS] == key
    return name if is_sound else None, values[name_end + 1 :]


def _block_numbers(corpus: CorpusMemory) -> Iterator[NDArray[np.int64]]:
    limit, count = corpus.header.blocks_taken, corpus.block_count
    for start in range(max(limit - count, count), limit, _BLOCKS_AT_ONCE):
        yield np.arange(start, min(limit, start + _BLOCKS_AT_ONCE))


def _ring(corpus: CorpusMemory) -> NDArray[np.int64]:
    count = corpus.block_count * BLOCK_CELLS
    return np.frombuffer(corpus.memory, np.int64, count, corpus.ring_offset).reshape(
        -1, BLOCK_CELLS
    )
