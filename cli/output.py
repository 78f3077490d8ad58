"""Format what commands print for people: notes, progress bars, tables and engine flags."""

import json
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Final

import click
from tabulate import tabulate

from ngramd.cli.commands.parameters import UNIT_SECONDS
from ngramd.shm.admin.status import DaemonStatus
from ngramd.shm.namespaces import NamespaceInfo

_ITEMS_PER_REDRAW: Final = 64
_BAR_CHARS: Final = 14  # The bar and its label must fit one line, or each redraw adds a line.


def printable(message: str) -> str:
    """Escape control characters, so that text quoted from a file cannot control the terminal."""
    return "".join(
        char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in message
    )


def escape_name(name: str) -> str:
    """Escape a name, so that it can neither control the terminal nor pass for another row."""
    return repr(name)[1:-1]


def note(message: str) -> None:
    click.echo(printable(message), err=True)


def progress_bar(label: str, length: int | None = None, items: Iterable[Any] | None = None) -> Any:
    """Return a progress bar over `length` updates or over `items`. A file gets only the label."""
    return click.progressbar(
        items,
        length,
        printable(label),
        file=sys.stderr,
        width=_BAR_CHARS,
        show_pos=length is None,
        update_min_steps=1 if length else _ITEMS_PER_REDRAW,
    )


def format_corpus(status: DaemonStatus) -> str:
    corpus = status.corpus
    parts = [
        f"corpus: {mebibytes(status.corpus_bytes)}, given {status.stored_tokens} tokens so far",
        f"{corpus.fill:.1%} full",
        corpus.pinned_bytes and f"{mebibytes(corpus.pinned_bytes)} pinned",
        corpus.tenants and f"{corpus.tenants} tenant(s), each due {mebibytes(corpus.share_bytes)}",
        corpus.evicted_responses and f"{corpus.evicted_responses} responses evicted",
        corpus.snapshot_age_s is not None and f"saved {_duration(corpus.snapshot_age_s)} ago",
        corpus.retention_s and f"retention {_duration(corpus.retention_s)}",
    ]
    return "; ".join(part for part in parts if isinstance(part, str))


def format_namespaces(namespaces: Sequence[NamespaceInfo]) -> str:
    rows = []
    for one in namespaces:
        sizes, pinned = (one.responses, one.tokens, one.bytes), "yes" if one.pinned else "no"
        age = _duration(one.age_s)
        rows.append((*sizes, age, one.evictions, pinned, escape_name(one.namespace)))
    headings = "responses", "tokens", "bytes", "age", "evictions", "pinned", "namespace"
    return format_table(headings, rows, left=-1)


def _duration(seconds: int) -> str:
    unit = next((unit for unit in "dhm" if seconds >= UNIT_SECONDS[unit]), "s")
    return f"{round(seconds / UNIT_SECONDS[unit], 1):g}{unit}"


def format_figures(figures: dict[str, Any]) -> str:
    """Format a replay's figures. The acceptance lines match those of vLLM's own example."""
    latency = figures["step_latency_us"]
    return "\n".join(
        [
            f"requests: {figures['requests']}",
            f"steps: {figures['steps']}",
            f"tokens per step: {figures['tokens_per_step']:.3f}",
            f"drafted per step: {figures['drafted_per_step']:.2f}",
            f"step latency: median {latency['median']:.1f} us, p99 {latency['p99']:.1f} us",
            f"mean acceptance length: {figures['acceptance_length']:.2f}",
            *(
                f"acceptance at token {position}: {rate:.2f}"
                for position, rate in enumerate(figures["acceptance_by_position"])
            ),
        ]
    )


def format_table(
    headings: Sequence[str], rows: Sequence[Sequence[object]], left: int | None = None
) -> str:
    """Format a table that is aligned to the right, except for the column at index `left`."""
    aligns = ["left" if left is not None and one == headings[left] else "right" for one in headings]
    return tabulate(
        rows, headings, "plain", disable_numparse=True, colalign=aligns if rows else None
    )


def format_flags(arguments: dict[str, Any]) -> str:
    """Format an engine's keyword arguments as shell flags, with JSON for all but strings."""
    words: list[str] = []
    for name, value in arguments.items():
        words += f"--{name.replace('_', '-')}", value if type(value) is str else json.dumps(value)
    return shlex.join(words)


def mebibytes(size_bytes: int) -> str:
    return f"{size_bytes / (1 << 20):.1f} MiB"
