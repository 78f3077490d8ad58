"""What commands print for people: notes and progress on standard error, and tables."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, Final

import click
from tabulate import tabulate

from ngramd.cli.commands.parameters import UNIT_SECONDS
from ngramd.shm.admin.status import DaemonStatus
from ngramd.shm.namespaces import Holding

_ITEMS_A_REDRAW: Final = 64
_BAR_CHARS: Final = 14  # With its label it must fit a line, or each redraw leaves one behind.


def printable(message: str) -> str:
    """A message may quote a file or its name, which must not steer the terminal."""
    return "".join(
        char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in message
    )


def note(message: str) -> None:
    click.echo(printable(message), err=True)


def progress_bar(label: str, length: int | None = None, items: Iterable[Any] | None = None) -> Any:
    """Give a `length` to update it, or `items` to iterate over it. Into a file, only the label."""
    return click.progressbar(
        items,
        length,
        printable(label),
        file=sys.stderr,
        width=_BAR_CHARS,
        show_pos=length is None,
        update_min_steps=1 if length else _ITEMS_A_REDRAW,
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


def format_namespaces(holdings: Sequence[Holding]) -> str:
    # Escaped, so that a name can neither steer the terminal nor pass for another row.
    rows = [
        (
            *one[1:4],
            _duration(one.age_s),
            one.evictions,
            "yes" if one.pinned else "no",
            repr(one[0])[1:-1],
        )
        for one in holdings
    ]
    headings = "responses", "tokens", "bytes", "age", "evictions", "pinned", "namespace"
    return format_table(headings, rows, left=-1)


def _duration(seconds: int) -> str:
    unit = next((unit for unit in "dhm" if seconds >= UNIT_SECONDS[unit]), "s")
    return f"{round(seconds / UNIT_SECONDS[unit], 1):g}{unit}"


def format_figures(figures: dict[str, Any]) -> str:
    """The acceptance lines are worded as in vLLM's example, to compare at a glance."""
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
    """The column numbered `left` holds names, and the others numbers."""
    aligns = ["left" if left is not None and one == headings[left] else "right" for one in headings]
    return tabulate(
        rows, headings, "plain", disable_numparse=True, colalign=aligns if rows else None
    )


def mebibytes(size_bytes: int) -> str:
    return f"{size_bytes / (1 << 20):.1f} MiB"
