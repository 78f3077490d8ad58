"""Closing a private daemon waits for its last save, but not for a daemon that is stuck."""

import pytest

from ngramd.shm import PrivateDaemon
from ngramd.shm.admin import launch
from tests.support.corpus import add, saved
from tests.support.processes import segments

SILENCE_S = 2
# It stands in for a corpus of gigabytes, or for a disk that hangs.
SLOW_SAVE = """
import time
from ngramd.daemon.corpus.deletion.deleter import Deleter
save = Deleter.save_snapshot
def save_slowly(*arguments):
    stop_s = time.monotonic() + {seconds}
    while time.monotonic() < stop_s:
        time.sleep({pause_s})
    save(*arguments)
Deleter.save_snapshot = save_slowly
"""


@pytest.fixture
def close_slowly(tmp_path, monkeypatch, new_interpreters):
    def close(**how):
        monkeypatch.setattr(launch, "_RUN_MODULE", SLOW_SAVE.format(**how) + launch._RUN_MODULE)
        with PrivateDaemon(1, state_dir=tmp_path) as daemon:
            add(daemon.name, ("a", [1, 2, 3]))
        assert segments(daemon.name) == set()
        return tmp_path / "corpus.snapshot"

    monkeypatch.setattr(launch, "_EXIT_TIMEOUT_S", 0.1)
    monkeypatch.setattr(launch, "_SAVE_SILENCE_S_MAX", SILENCE_S)
    return close


def test_a_save_that_makes_progress_is_waited_for(close_slowly):
    assert saved(close_slowly(seconds=2 * SILENCE_S, pause_s=0.05)) == [("a", [1, 2, 3])]


def test_a_save_that_is_stuck_is_given_up_on_and_that_is_logged(close_slowly, caplog):
    assert not close_slowly(seconds=1000, pause_s=1000).exists()
    assert f"its last save has made no progress for {SILENCE_S} s" in caplog.text
