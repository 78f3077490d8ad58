"""Follow the engine's switch, which `ngramd engine set` writes in the segment."""

from typing import Final

from ngramd.shm.client.governor.verifier import RAGGED
from ngramd.shm.client.state import Owner, Step
from ngramd.shm.limits import DRAFT_LEN_MAX, OFF, ON
from ngramd.shm.native.atomics import load_acquire
from ngramd.shm.native.compiler import kernel
from ngramd.shm.native.memory import struct_at
from ngramd.shm.wire.layout import MODE_BITS, SWITCHES_MAX, Switches

_CHECK_NS: Final = 100_000_000
# An engine that gets no drafts calls in a way that cannot end its rest, so a rest lasts about this.
_REST_NS: Final = 300_000_000
_REST_STEPS_MAX: Final = 127
_AVERAGED_STEPS: Final = 4


@kernel
def read_switch(owner: Owner, step: Step) -> None:
    """Set the step's mode, and the most that it may draft."""
    switch, table = owner.switch, struct_at(Switches, owner.switch.table)
    period_ns = min(step.called_ns - switch.called_ns, _REST_NS)
    switch.period_ns += (period_ns - switch.period_ns) // (
        _AVERAGED_STEPS if switch.called_ns else 1
    )
    switch.called_ns, serial = step.called_ns, load_acquire(table, "serial")
    # The command's stores have no barrier, so the table is also read again from time to time.
    is_due = step.called_ns >= switch.next_check_ns
    if is_due or serial != switch.serial:
        switch.serial, switch.next_check_ns = serial, step.called_ns + _CHECK_NS
        mode, switch.draft_len_max = switch.own_mode, DRAFT_LEN_MAX
        for number in range(SWITCHES_MAX if serial else 0):
            if table.entries[number].key == switch.key:
                setting = table.entries[number].setting
                mode = min(setting & (1 << MODE_BITS) - 1, OFF)
                switch.draft_len_max = max(setting >> MODE_BITS, 0)
        switch.changes += mode != switch.mode
        switch.mode = mode
    step.draft_len_max = min(step.k, switch.draft_len_max)
    step.asked_k = step.draft_len_max if switch.mode == ON else 0
    step.checks_daemon = is_due and step.asked_k == 0  # No late draft would show that it has gone.


@kernel
def plan_by_switch(owner: Owner, step: Step) -> None:
    """Complete the step's plan, for an engine whose scheduler sets the verified lengths."""
    plan, switch = step.plan, owner.switch
    if not owner.governor.is_on:
        plan.width = RAGGED if step.asked_k else 0
        plan.first_len = plan.first_mixed_len = step.asked_k
        plan.rest_steps = 0
        for index in range(step.batch):
            step.rows[index].length = step.rows[index].mixed_length = step.asked_k
    if (switch.mode != ON or switch.draft_len_max == 0) and not owner.has_head:
        plan.rest_steps = min(_REST_NS // max(switch.period_ns, 1), _REST_STEPS_MAX)
