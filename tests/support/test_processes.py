"""The tests' own guard against signalling what they did not start."""

import os

import pytest

from tests.support.processes import kill, kill_group


@pytest.mark.parametrize("send", [kill, kill_group])
@pytest.mark.parametrize("pid", [0, -1, os.getpid()], ids=["zero", "all", "self"])
def test_a_pid_that_is_not_a_child_gets_no_signal(send, pid):
    with pytest.raises(AssertionError, match=r"group of processes|did not start"):
        send(pid, 0)  # Signal 0 delivers nothing, should the guard fail.
