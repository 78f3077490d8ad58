"""A repeating fault neither floods the log nor hides another."""

import gc
import itertools
import string
import tracemalloc

import pytest

from ngramd.shm import log


@pytest.fixture
def logger(request):
    return log.rate_limited_logger(request.node.name)


@pytest.fixture
def advance_a_minute(monkeypatch):
    def advance():
        later_s = log.time.monotonic() + log.WINDOW_S
        monkeypatch.setattr(log.time, "monotonic", lambda: later_s)

    return advance


def words(count):
    return map("".join, itertools.islice(itertools.product(string.ascii_letters, repeat=3), count))


def test_a_repeating_message_is_limited_and_then_counted(logger, caplog, advance_a_minute):
    for number in range(100):
        logger.warning("worker %d ended", number)
    logger.warning("something else")
    advance_a_minute()
    logger.warning("worker %d ended", 100)
    assert caplog.messages[4:] == [
        "worker 4 ended",
        "something else",
        "worker 100 ended (95 more like this were not logged)",
    ]


@pytest.mark.parametrize(
    ("repeated", "other"),
    [
        (["the disk is full"] * 100, "the snapshot is damaged"),
        (["a job ended with signal 9"] * 100, "a job ended with signal 11"),
        ([f"cannot write /state/tmp{n}x" for n in range(100)], "the snapshot is damaged"),
        ([f"{word!r} is too long" for word in words(100)], "'a' is not a name"),
    ],
    ids=["same", "other number", "changing path", "changing quote"],
)
def test_a_fault_hides_no_other_of_the_same_format(logger, caplog, repeated, other):
    for cause in (*repeated, other):
        logger.error("%s", cause)
    assert caplog.messages == [*repeated[:5], other]


def test_an_exception_hides_no_other_under_the_same_message(logger, caplog):
    for error in (*[KeyError("a")] * 100, MemoryError()):
        logger.error("no drafts for this step", exc_info=error)
    assert [record.exc_info[0] for record in caplog.records] == [*[KeyError] * 5, MemoryError]


def test_invented_messages_cost_bounded_lines_and_memory(logger, caplog, advance_a_minute):
    tracemalloc.start()
    try:
        for number, word in enumerate(words(3000)):
            logger.warning(f"bad request: {word * 100}")
            if number % 1000 == 999:
                advance_a_minute()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 150_000
    finally:
        tracemalloc.stop()
    assert len(caplog.messages) == 3 * (log.KINDS_PER_CALL_SITE + log.MESSAGES_PER_WINDOW)
    assert sum("985 more like this" in message for message in caplog.messages) == 2


def test_invented_messages_hide_none_from_elsewhere(logger, caplog):
    for word in words(100):
        logger.error("%s", word)
    logger.error("%s", "the disk is full")
    assert caplog.messages[-1] == "the disk is full"
