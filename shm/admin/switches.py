"""Read and set the switch of an engine's name, which every client of that name follows."""

import contextlib
import struct
from typing import Final, NamedTuple

from ngramd.shm.errors import DaemonError
from ngramd.shm.limits import DRAFT_LEN_MAX, MODES
from ngramd.shm.namespaces import check_namespace, namespace_words
from ngramd.shm.segment.mailbox import await_daemon
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import (
    MODE_BITS,
    SWITCHES_LOCK_BYTE,
    SWITCHES_MAX,
    Switches,
    read_text,
    write_text,
)

_TIMEOUT_S: Final = 10.0
_NO_LIMIT: Final = DRAFT_LEN_MAX + 1


class Switch(NamedTuple):
    mode: str
    max_draft_tokens: int | None = None


def read_switches(table: Switches) -> dict[str, Switch]:
    switches = {}
    for entry in table.entries:
        if entry.key:
            limit, mode = divmod(entry.setting, 1 << MODE_BITS)
            switch = Switch(MODES[min(mode, len(MODES) - 1)], limit if limit < _NO_LIMIT else None)
            switches[read_text(entry.name)] = switch
    return switches


def write_switch(table: Switches, engine: str, switch: Switch | None) -> None:
    """Set an engine's switch, or remove it for None. One process at a time may call."""
    check_namespace(engine, "an engine's name")
    (key,) = struct.unpack("<q", struct.pack("<ii", *namespace_words(engine)[:2]))
    key |= 1  # As in `client.counters.name_key`.
    entries = [one for wanted in (key, 0) for one in table.entries if one.key == wanted]
    if switch is None:
        for entry in entries:
            entry.key = 0
    elif not entries:
        raise DaemonError(f"{SWITCHES_MAX} engines have a switch, which is the limit. Reset one.")
    else:
        entries[0].setting = _encode(switch)
        write_text(entries[0].name, engine)
        entries[0].key = key
    table.serial += 1


def set_switch(daemon_name: str, engine: str, switch: Switch | None) -> None:
    """Do as `write_switch` in a running daemon, and return once that has saved its switches."""
    with contextlib.closing(Segment.attach(daemon_name)) as segment:
        segment.check_trust()
        table = segment.control.switches
        await_daemon(segment, lambda: segment.locks.try_lock(SWITCHES_LOCK_BYTE), _TIMEOUT_S)
        write_switch(table, engine, switch)
        if segment.control.corpus.has_state_dir:
            await_daemon(segment, lambda: table.tried_serial == table.serial, _TIMEOUT_S)
        if problem := read_text(table.problem):
            raise DaemonError(
                f"the switch is set, but would not outlast a restart: {problem}. The daemon keeps "
                "trying to save it."
            )


def _encode(switch: Switch) -> int:
    if switch.mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {switch.mode!r}")
    limit = switch.max_draft_tokens
    if limit is None:
        limit = _NO_LIMIT
    elif type(limit) is not int or not 0 <= limit <= DRAFT_LEN_MAX:
        raise ValueError(f"max_draft_tokens must be from 0 to {DRAFT_LEN_MAX}, not {limit!r}")
    return limit << MODE_BITS | MODES.index(switch.mode)


def describe(switch: Switch | None) -> str:
    """Return words that follow "the engine is"."""
    if switch is None:
        return "back to its own mode option"
    limit = switch.max_draft_tokens
    return f"in mode {switch.mode}" + f", with at most {limit} draft tokens" * (limit is not None)
