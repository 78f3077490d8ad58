"""The traces of a folder and of its `more`, under one tokenizer or another."""

from pathlib import Path
from typing import Final

import click

from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.tokenizer import DEFAULT_TOKENIZER, Tokenizer
from ngramd.cli.logs.traces import Log

BYTES: Final = "bytes"  # In place of a tokenizer's name.
TOKENIZERS: Final = (
    DEFAULT_TOKENIZER,
    "openai-community/gpt2",
    "FacebookAI/xlm-roberta-base",
    BYTES,
)

Workloads = dict[str, list[RecordedRequest]]


class _ByteTokenizer(Tokenizer):
    """The extreme of a word taking many tokens."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())


def load_workloads(traces: Path, tokenizer: str | None = None, more: bool = False) -> Workloads:
    paths = sorted(traces.glob("*.jsonl")) + (sorted(traces.glob("more/*.jsonl")) if more else [])
    if not paths:
        raise click.UsageError(f"{traces} holds no .jsonl trace")
    loaded = _ByteTokenizer() if tokenizer == BYTES else Tokenizer(tokenizer)
    return {path.stem: list(Log([path], loaded)) for path in paths}
