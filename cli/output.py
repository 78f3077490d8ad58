"""What commands print for people: notes and progress on standard error, and tables."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, Final

import click

from ngramd.shm.admin.corpus import NamespaceSize
from ngramd.shm.admin.status import DaemonStatus, Traffic

_ITEMS_A_REDRAW: Final = 64
_BAR_CHARS: Final = 14  # With its label it must fit a line, or each redraw leaves one behind.
_TRAFFIC_HEADINGS = (
    "steps",
    "hits",
    "misses",
    "timeouts",
    "drafted",
    "accepted",
    "hurried",
    "shed",
)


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


def format_status(status: DaemonStatus, problems: list[str]) -> str:
    health = f"not healthy ({'; '.join(problems)})" if problems else "healthy"
    latency = ", ".join(f"{name} {us:.1f} us" for name, us in status.latency_us.items() if us)
    workers = _table(
        ("worker", "pid", "restarts", "requests", "memory", "drafts"),
        [
            (number, w.pid, w.restarts, w.requests, _mebibytes(w.memory_bytes), w.drafts)
            for number, w in enumerate(status.workers)
        ],
    )
    clients = _table(
        ("client pid", *_TRAFFIC_HEADINGS),
        [*((c.pid, *_traffic(c)) for c in status.clients), ("since start", *_traffic(status))],
    )
    return (
        f"ngramd {status.name!r} is {health}: pid {status.pid}, up {status.uptime_s} s\n"
        f"memory: {_mebibytes(status.memory_bytes)} of {_mebibytes(status.memory_limit_bytes)}, "
        f"and a segment of {_mebibytes(status.segment_bytes)}\n"
        f"corpus: {_mebibytes(status.corpus_bytes)}, given {status.stored_tokens} tokens so far\n"
        f"step latency: {latency or 'no steps yet'}\n\n{workers}\n\n{clients}"
    )


def format_namespaces(sizes: Sequence[NamespaceSize]) -> str:
    if not sizes:
        return "the corpus is empty"
    numbers = _table(("responses", "tokens"), [size[1:] for size in sizes]).splitlines()
    # Escaped, so that a name can neither steer the terminal nor pass for another row.
    names = ["namespace", *(repr(size.namespace)[1:-1] for size in sizes)]
    return "\n".join(f"{row}  {name}" for row, name in zip(numbers, names, strict=True))


def _traffic(traffic: Traffic) -> list[int]:
    return [getattr(traffic, field.name) for field in fields(Traffic)]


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


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [headings, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def _mebibytes(size_bytes: int) -> str:
    return f"{size_bytes / (1 << 20):.1f} MiB"
