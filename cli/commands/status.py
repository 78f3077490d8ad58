"""`ngramd status`."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator, Mapping
from typing import Final, NoReturn

import click

from ngramd.cli.commands.parameters import json_option, name_option, warn_unused
from ngramd.cli.output import (
    escape_name,
    format_corpus,
    format_namespaces,
    format_table,
    mebibytes,
    printable,
)
from ngramd.shm.admin.control import find_problems, read_status
from ngramd.shm.admin.corpus import list_namespace_info
from ngramd.shm.admin.counters import Usage
from ngramd.shm.admin.discovery import find_daemons
from ngramd.shm.admin.status import DaemonStatus, Traffic
from ngramd.shm.errors import DaemonError, NotRunningError
from ngramd.shm.namespaces import NamespaceInfo

_LISTING_TIMEOUT_S: Final = 2.0
_ROWS_MAX: Final = 20
_RATES: Final = {  # The values are fields of `Usage`.
    "steps": "steps",
    "drafted": "drafted_tokens",
    "accepted": "accepted_tokens",
    "by head": "head_accepted_tokens",
    "shadow": "shadow_accepted_tokens",
    "late": "late",
    "shed": "shed",
}
_TRAFFIC: Final = [field.name for field in dataclasses.fields(Traffic)]


@click.command()
@name_option
@click.option(
    "--watch", is_flag=True, help="Show each engine's and namespace's rates, until Ctrl-C."
)
@json_option
def status(name: str, watch: bool, as_json: bool) -> None:
    """Show a daemon's workers, clients, traffic and corpus. Exits with 1 unless it is healthy."""
    with naming_other_daemons():
        if watch:
            warn_unused(["as_json"], "--watch draws a table")
            _watch(name)
        problems, found = find_problems(name), read_status(name)
    namespaces: list[NamespaceInfo] | None = None if found.corpus.held_bytes else []
    if namespaces is None and not problems:
        with contextlib.suppress(DaemonError):  # It may be busy with a save or another command.
            namespaces = list_namespace_info(name, _LISTING_TIMEOUT_S)
    if as_json:
        listed = None if namespaces is None else [one._asdict() for one in namespaces]
        extras = {"healthy": not problems, "problems": problems, "namespaces": listed}
        click.echo(json.dumps(extras | dataclasses.asdict(found), indent=2))
    else:
        click.echo("\n\n".join([_summary(found, problems), *_details(found, namespaces)]))
    raise click.exceptions.Exit(bool(problems))


@contextlib.contextmanager
def naming_other_daemons() -> Iterator[None]:
    try:
        yield
    except NotRunningError as error:
        if others := find_daemons():
            raise NotRunningError(
                f"{error}\nOther daemons are running: {', '.join(others)}. `ngramd list` shows "
                "them, and --name picks one."
            ) from None
        raise


def _watch(name: str) -> NoReturn:
    before, before_s = read_status(name), time.monotonic()
    while True:
        time.sleep(1)
        try:
            problems, now, now_s = find_problems(name), read_status(name), time.monotonic()
            before = before if before.pid == now.pid else now
            parts = [
                _summary(now, problems),
                *_engines(now),
                _rates("engine", before.by_engine, now.by_engine, now_s - before_s),
                _rates("namespace", before.by_namespace, now.by_namespace, now_s - before_s),
            ]
            before, before_s = now, now_s
        except DaemonError as error:  # It may be restarting.
            parts = [printable(str(error))]
        click.clear()
        click.echo("\n\n".join(parts) + "\n")


def _rates(kind: str, before: Mapping[str, Usage], now: Mapping[str, Usage], seconds: float) -> str:
    rows = []
    for name, usage in now.items():
        fields = (*_RATES.values(), "waited_s")
        old = (getattr(before[name], field) if name in before else 0 for field in fields)
        pairs = zip(fields, old, strict=True)
        *counts, waited_s = (max(getattr(usage, field) - then, 0) for field, then in pairs)
        rates = (round(count / seconds) for count in counts)
        wait_us, speedup = waited_s / max(counts[0], 1) * 1e6, _figure(usage.speedup, "{:.2f}x")
        rows.append((*rates, f"{wait_us:.0f}", speedup, escape_name(name) or "(others)"))
    headings = *(f"{count}/s" for count in _RATES), "wait us", "speed-up", kind
    return format_table(headings, sorted(rows, reverse=True)[:_ROWS_MAX], left=-1)


def _engines(status: DaemonStatus) -> list[str]:
    """Return a table of the engines, and of the switches that none has met, if there is any."""
    rows = [
        (
            one.mode,
            _figure(one.speedup, "{:.2f}x" + " if on" * (one.mode == "shadow")),
            _figure(one.draft_len, "{:.1f}"),
            _figure(one.max_draft_tokens, "{}"),
            _figure(one.verify_cost, "{:.1%}"),
            escape_name(name) or "(others)",
        )
        for name, one in status.by_engine.items()
    ]
    for name, switch in status.switches.items():
        if name not in status.by_engine:
            limit = _figure(switch["max_draft_tokens"], "{}")
            rows.append((switch["mode"], "-", "-", limit, "-", escape_name(name)))
    headings = "mode", "speed-up", "draft length", "its limit", "verify cost", "engine"
    return [format_table(headings, rows, left=-1)] if rows else []


def _tenants(status: DaemonStatus) -> list[str]:
    """Return a table of the busiest namespaces that have a speed-up, if there is any."""
    busiest = sorted(status.by_namespace.items(), key=lambda item: -item[1].without_s)
    rows = [
        (
            f"{one.speedup:.2f}x",
            one.accepted_tokens,
            one.shadow_accepted_tokens,
            escape_name(name) or "(others)",
        )
        for name, one in busiest
        if one.speedup
    ]
    headings = "speed-up", "accepted", "in shadow", "namespace"
    return [format_table(headings, rows[:_ROWS_MAX], left=-1)] if rows else []


def _figure(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def _summary(status: DaemonStatus, problems: list[str]) -> str:
    health = f"not healthy ({'; '.join(problems)})" if problems else "healthy"
    latency = ", ".join(f"{name} {us:.1f} us" for name, us in status.latency_us.items() if us)
    lines = [
        f"ngramd {status.name!r} is {health}: pid {status.pid}, up {status.uptime_s} s",
        f"memory: {mebibytes(status.memory_bytes)} of {mebibytes(status.memory_limit_bytes)}, "
        f"and a segment of {mebibytes(status.segment_bytes)}",
        format_corpus(status),
        f"step latency: {latency or 'no steps yet'}",
    ]
    if fleet := status.fleet:
        tokens = f"{fleet.sent_tokens} tokens sent, {fleet.received_tokens} received"
        problem = f"; out of touch: {fleet.problem}" * bool(fleet.problem)
        lines.append(
            printable(f"fleet: {fleet.address}, lag {fleet.lag_s:.1f} s, {tokens}{problem}")
        )
    return "\n".join(lines)


def _details(status: DaemonStatus, namespaces: list[NamespaceInfo] | None) -> list[str]:
    workers = [
        (number, one.pid, one.restarts, one.requests, mebibytes(one.memory_bytes), one.drafts)
        for number, one in enumerate(status.workers)
    ]
    named = [
        *((one.pid, one, escape_name(one.engine)) for one in status.clients),
        ("since start", status, ""),
    ]
    clients = [
        (pid, *(getattr(one, name) for name in _TRAFFIC), engine) for pid, one, engine in named
    ]
    headings = "client pid", *(name.removesuffix("_tokens") for name in _TRAFFIC), "engine"
    largest = sorted(namespaces or (), key=lambda one: -one.bytes)[:_ROWS_MAX]
    parts = [
        format_table(("worker", "pid", "restarts", "requests", "memory", "drafts"), workers),
        format_table(headings, clients, left=-1),
        *_engines(status),
        *_tenants(status),
    ]
    if largest:
        parts.append(format_namespaces(largest))
    if namespaces is None or len(namespaces) > len(largest):
        parts.append("`ngramd corpus list` shows all namespaces")
    return parts
