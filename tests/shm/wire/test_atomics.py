"""x86 orders most accesses by itself, and would hide a missing barrier. aarch64 does not."""

import re

import llvmlite.binding as llvm
import numba
import pytest

from ngramd.shm.native.memory import struct_at
from ngramd.shm.wire.doorbell import announce_sleep, wake
from ngramd.shm.wire.lane import Port, poll, publish
from ngramd.shm.wire.layout import Doorbell

TRIPLE = "aarch64-unknown-linux-gnu"


def aarch64_barriers(function):
    """Return the ordering instructions of the function's body, in order."""
    dispatcher = numba.njit("(int64,)", _nrt=False, no_cfunc_wrapper=True)(function)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine()
    module = llvm.parse_assembly(dispatcher.inspect_llvm(dispatcher.signatures[0]))
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    body = machine.emit_assembly(module).split(".Lfunc_end0")[0]
    return re.findall(r"^\s+(ldar|stlr|dmb\s+ish|ldaxr|stlxr)\b", body.replace("\t", " "), re.M)


@pytest.mark.parametrize(
    ("function", "barriers"),
    [
        (lambda address: poll(struct_at(Port, address)), ["ldar", "ldar"]),
        (lambda address: publish(struct_at(Port, address)), ["stlr", "stlr"]),
        (lambda address: announce_sleep(struct_at(Doorbell, address)), ["ldar", "stlr", "dmb ish"]),
        (
            lambda address: wake(struct_at(Doorbell, address), 0),
            ["dmb ish", "ldar", "ldaxr", "stlxr"],
        ),
    ],
    ids=["poll", "publish", "announce_sleep", "wake"],
)
def test_the_handshakes_have_their_barriers_on_aarch64(function, barriers):
    assert aarch64_barriers(function) == barriers
