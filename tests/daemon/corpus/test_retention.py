"""What has expired leaves nothing behind, and all else stays."""

import os
import random
import time

import numpy as np
import pytest

from ngramd.cli.commands.parameters import parse_duration
from ngramd.daemon.corpus.store.batch import identify
from ngramd.daemon.corpus.store.editing import Editor
from ngramd.daemon.corpus.store.layout import BUCKET_BYTES, CorpusMemory
from ngramd.daemon.corpus.store.reading import Reader
from ngramd.shm import Client
from ngramd.shm.admin.control import stop_daemon
from tests.support.corpus import (
    SECRET,
    SECRET_TOKENS,
    count_traces,
    files_of,
    held,
    load,
    responses_in,
    saved,
    shared_memory_of,
)
from tests.support.memory import remembers
from tests.support.processes import ngramd, wait_until
from tests.support.suffix_traffic import forked_text, novel_text, suffix


def test_responses_expire_in_memory_and_in_the_folder_and_pins_do_not(start, name, folder):
    start(retention_s=100)
    load(name, [("pinned", [1])], age_s=1000, pin=True)
    assert load(name, [("old", [2])], age_s=1000).expired == 1
    load(name, [("a", [3]), ("a", [4])])
    assert load(name, [("a", SECRET), ("b", SECRET[:5])], age_s=95).responses == 2
    wait_until(lambda: not remembers(name, SECRET))
    kept = [("pinned", [1]), ("a", [3]), ("a", [4])]
    assert held(name) == kept
    wait_until(lambda: saved(folder / "corpus.snapshot") == kept)


def test_a_response_keeps_its_age_over_a_restart(start, name, folder):
    start()
    load(name, [("old", SECRET)], age_s=8 * 86_400)
    load(name, [("young", [1])], age_s=6 * 86_400)
    stop_daemon(name)
    flags = "--state-dir", folder, "--retention", "7d", "--discard-excess"
    ngramd("start", "--name", name, "--detach", *flags)
    shown = ngramd("corpus", "list", "--name", name).stdout
    assert count_traces(files_of(folder), SECRET) == 0
    stop_daemon(name)
    assert (" 6d " in shown, "retention 7d" in shown, "old" in shown) == (True, True, False)


def test_a_response_that_expires_while_it_is_open_stays_gone(start, name):
    start(retention_s=1)
    with Client.connect(name, None) as client:
        request = client.open([], suffix("a"))
        client.propose([request], [SECRET[:300]], 0)
        wait_until(lambda: count_traces(shared_memory_of(name), SECRET) == 0)
        client.propose([request], [SECRET[300:]], 0)
    assert count_traces(shared_memory_of(name), SECRET) == 0


def test_durations():
    given = ["90s", "30m", "1.5h", "7d", "7D", " 2 w", "1d12h"]
    assert [*map(parse_duration, given)] == [90, 1800, 5400, 604_800, 604_800, 1_209_600, 129_600]
    for text in ("7", "", "6M", "1y", "-1d", "0s", "99999d", "7days", "1,5h", "5ms"):
        with pytest.raises(ValueError, match="is not"):
            parse_duration(text)


def test_a_damaged_snapshot_expires_on_an_idle_daemon(start, folder):
    folder.mkdir()
    (damaged := folder / "corpus.snapshot.damaged-1").write_bytes(b"damage")
    os.utime(damaged, (time.time() - 40,) * 2)
    start(retention_s=50)
    wait_until(lambda: not damaged.exists())


def expire(corpus, until_ms):
    """Make one pass, as the supervisor does. Return how many blocks it had to visit."""
    corpus.control.expired_until_ms = until_ms
    indexes = np.flatnonzero(corpus.ages <= until_ms)
    assert Editor(corpus).expire(indexes, until_ms, is_being_read=False)
    return len(indexes)


def contents_of(corpus):
    return responses_in(found.batch for found in Reader(corpus).scan())


@pytest.mark.parametrize("seed", range(4))
def test_expiry_erases_just_what_began_by_then_through_evictions_and_moves(seed):
    rng, corpus, began_ms = random.Random(seed), CorpusMemory(1 << 20, has_retention=True), {}
    editor = Editor(corpus)
    for time_ms in range(100, 2600):
        mark = SECRET_TOKENS.start + time_ms
        text = [mark, *forked_text(rng, rng.choice([0, 5, 60, 200])), mark]
        began_ms[mark] = time_ms - rng.randrange(50)
        namespace = rng.choice(["busy"] * 20 + ["quiet", "calm/ada"])
        editor.store(*identify([(namespace, [], text)], began_ms[mark]))
        if time_ms % 250 == 0:
            until_ms, before = time_ms - rng.choice([100, 900]), contents_of(corpus)
            until_ms = max(until_ms, corpus.control.expired_until_ms)
            expire(corpus, until_ms)
            assert contents_of(corpus) == [one for one in before if began_ms[one[1][0]] > until_ms]
            marks = [mark for mark, its_ms in began_ms.items() if its_ms <= until_ms]
            assert not marks or count_traces([corpus.memory], marks) == 0
    assert corpus.control.evicted > 0
    expire(corpus, 3000)
    view = corpus.view()
    table = np.frombuffer(corpus.memory, np.uint8)[view.buckets - view.ring :]
    assert np.count_nonzero(table.reshape(-1, BUCKET_BYTES)[:, : BUCKET_BYTES // 2]) == 0
    assert (contents_of(corpus), corpus.control.held_blocks) == ([], 0)


def test_a_pass_visits_only_the_blocks_that_have_changed_or_expired():
    corpus = CorpusMemory(16 << 20, has_retention=True)
    for number in range(1000):
        Editor(corpus).store(*identify([("a", [], novel_text(400, number))], 1000 + number))
    assert expire(corpus, 0) == corpus.control.held_blocks
    assert [expire(corpus, until_ms) for until_ms in (0, 1009, 1019)] == [0, 10, 10]
    assert len(contents_of(corpus)) == 980
