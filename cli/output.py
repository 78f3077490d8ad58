"""What commands print for people: notes and progress on standard error, and tables."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, Final

import click

from ngramd.cli.parameters import UNIT_SECONDS
from ngramd.shm.admin.status import DaemonStatus, FleetStatus, Traffic
from ngramd.shm.namespaces import Holding

_ITEMS_A_REDRAW: Final = 64
_NAMESPACES_IN_STATUS: Final = 20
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


def format_status(status: DaemonStatus, problems: list[str], holdings: list[Holding] | None) -> str:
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
    lines = [
        f"ngramd {status.name!r} is {health}: pid {status.pid}, up {status.uptime_s} s",
        f"memory: {_mebibytes(status.memory_bytes)} of {_mebibytes(status.memory_limit_bytes)}, "
        f"and a segment of {_mebibytes(status.segment_bytes)}",
        format_corpus(status),
        *([_format_fleet(status.fleet)] if status.fleet else []),
        f"step latency: {latency or 'no steps yet'}\n\n{workers}\n\n{clients}",
    ]
    largest = sorted(holdings or (), key=lambda one: -one.bytes)[:_NAMESPACES_IN_STATUS]
    if largest:
        lines.append(f"\n{format_namespaces(largest)}")
    if holdings is None or len(holdings) > len(largest):
        lines.append("\n`ngramd corpus list` shows all namespaces")
    return "\n".join(lines)


def format_corpus(status: DaemonStatus) -> str:
    corpus = status.corpus
    parts = [
        f"corpus: {_mebibytes(status.corpus_bytes)}, given {status.stored_tokens} tokens so far",
        f"{corpus.fill:.1%} full",
        corpus.pinned_bytes and f"{_mebibytes(corpus.pinned_bytes)} pinned",
        corpus.tenants and f"{corpus.tenants} tenant(s), each due {_mebibytes(corpus.share_bytes)}",
        corpus.evicted_responses and f"{corpus.evicted_responses} responses evicted",
        corpus.retention_s and f"retention {_duration(corpus.retention_s)}",
    ]
    return "; ".join(part for part in parts if isinstance(part, str))


def _format_fleet(fleet: FleetStatus) -> str:
    tokens = f"{fleet.sent_tokens} tokens sent, {fleet.received_tokens} received"
    line = f"fleet: {fleet.address}, lag {fleet.lag_s:.1f} s, {tokens}"
    return printable(f"{line}; out of touch: {fleet.problem}" if fleet.problem else line)


def format_namespaces(holdings: Sequence[Holding]) -> str:
    headings = "responses", "tokens", "bytes", "age", "evictions", "pinned"
    rows = [
        (*one[1:4], _duration(one.age_s), one.evictions, "yes" if one.pinned else "no")
        for one in holdings
    ]
    # Escaped, so that a name can neither steer the terminal nor pass for another row.
    names = ["namespace", *(repr(one.namespace)[1:-1] for one in holdings)]
    lines = zip(_table(headings, rows).splitlines(), names, strict=True)
    return "\n".join(f"{numbers}  {name}" for numbers, name in lines)


def _duration(seconds: int) -> str:
    unit = next((unit for unit in "dhm" if seconds >= UNIT_SECONDS[unit]), "s")
    return f"{round(seconds / UNIT_SECONDS[unit], 1):g}{unit}"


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
