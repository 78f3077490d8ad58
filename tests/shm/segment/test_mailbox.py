"""No length in the mailbox is trusted, whichever side wrote it."""

import json
import os
import zlib

import pytest

from ngramd.shm import Client, DaemonError
from ngramd.shm.admin.corpus import export_corpus
from ngramd.shm.segment import mailbox
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import MAILBOX_LOCK_BYTE, MESSAGE_BYTES
from tests.support.corpus import list_sizes
from tests.support.suffix_traffic import respond
from tests.support.traffic import check_it_drafts


@pytest.fixture
def stored(name, start_daemon):
    start_daemon(1)
    with Client.connect(name, None) as client:
        respond(client, "kept", [1, 2, 3])
    return b"".join(export_corpus(name))


def test_a_command_of_many_messages_arrives_whole_and_writes_over_nothing(name, stored):
    bare = len(json.dumps({"action": "export", "namespaces": ["", "kept"], "uid": os.getuid()})) + 1
    for size in (*range(MESSAGE_BYTES - 2, MESSAGE_BYTES + 2), 10 * MESSAGE_BYTES):
        assert b"".join(export_corpus(name, ["x" * (size - bare), "kept"])) == stored
    check_it_drafts(name)


def test_a_command_past_the_limit_is_refused_by_its_caller(name):
    with pytest.raises(DaemonError, match=f"the limit is {mailbox.COMMAND_BYTES_MAX}"):
        list(mailbox.ask(name, {"": "x" * mailbox.COMMAND_BYTES_MAX}))


def test_a_command_past_the_limit_is_refused_by_the_daemon_too(name, stored, monkeypatch):
    size = mailbox.COMMAND_BYTES_MAX
    monkeypatch.setattr(mailbox, "COMMAND_BYTES_MAX", 2 * size)
    with pytest.raises(DaemonError, match=f"longer than {size} bytes"):
        list(mailbox.ask(name, {"action": "list", "": "x" * (size + MESSAGE_BYTES)}))


@pytest.mark.parametrize("size_bytes", [-1, MESSAGE_BYTES + 1, 1 << 62])
def test_a_message_that_claims_another_size_is_ignored(name, size_bytes):
    segment = Segment.create(name, 1)
    caller = Segment.attach(name, ready=False)
    assert caller.locks.try_lock(MAILBOX_LOCK_BYTE)
    message = segment.control.mailbox.question
    message.text[0], message.size_bytes, message.serial = ord("S"), MESSAGE_BYTES, 7
    message.checksum = zlib.crc32(bytes(message.text), 7)
    assert mailbox.find_command(segment, 0) == 7
    message.size_bytes = size_bytes
    assert mailbox.find_command(segment, 0) is None
    segment.close()


@pytest.mark.parametrize(
    ("command", "data", "cause"),
    [
        ({"action": "dance"}, b"", "does not know"),
        ({"action": "check_pins"}, b"nonsense", "does not start as a snapshot"),
    ],
)
def test_a_bad_command_is_refused_and_the_next_is_served(name, stored, command, data, cause):
    with pytest.raises(DaemonError, match=cause):
        list(mailbox.ask(name, command, [data]))
    assert list_sizes(name) == [("kept", 1, 3)]
