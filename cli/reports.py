"""Results as text for people."""

from collections.abc import Sequence
from typing import Any

from ngramd.shm.control import DaemonStatus


def format_status(status: DaemonStatus) -> str:
    state = "ready" if status.ready else "starting"
    workers = _table(
        ("worker", "pid", "restarts", "requests", "memory", "drafts"),
        [
            (number, w.pid, w.restarts, w.requests, _mebibytes(w.memory_bytes), w.drafts)
            for number, w in enumerate(status.workers)
        ],
    )
    clients = _table(
        ("client pid", "steps", "timeouts"),
        [(client.pid, client.steps, client.timeouts) for client in status.clients],
    )
    return (
        f"ngramd {status.name!r} is {state}: pid {status.pid}, up {status.uptime_s} s, "
        f"segment {_mebibytes(status.segment_bytes)}\n\n{workers}\n\n"
        f"{clients if status.clients else 'no clients'}"
    )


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
