"""Coding agents' transcripts, with a message on each line."""

import pytest

from ngramd.cli.commands.log_options import describe_reading
from ngramd.cli.logs.fields import FieldNames
from tests.support.logs import Reader, as_jsonl, chatml, message

SIDE = {"isSidechain": True}


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


def read_lines(read, *lines):
    return read(as_jsonl(lines), fields=FieldNames(select=".message"))


def line(role, content, **marks):
    return {**marks, "message": message(role, content)}


def call(name):
    return {"type": "tool_use", "id": name, "name": name, "input": {}}


def result(content):
    return message("user", [{"type": "tool_result", "content": content}])


def apart(*names):
    return [(chatml(("user", name)), name.upper()) for name in names]


@pytest.mark.parametrize(
    "marks_of",
    [
        lambda name: {"sessionId": name},
        lambda name: {"conversation_id": name},
        lambda name: SIDE | {"agentId": name},
        lambda name: {"session_id": "s", "parent_tool_use_id": None if name == "a" else name},
    ],
)
def test_conversations_that_run_at_once_are_kept_apart(read, marks_of):
    asked = [line("user", name, **marks_of(name)) for name in "abc"]
    answered = [line("assistant", name.upper(), **marks_of(name)) for name in "cab"]
    assert read_lines(read, *asked, *answered) == apart(*"abc")
    flat = [one | one["message"] | {"message": None} for one in asked + answered]
    assert read(as_jsonl(flat)) == apart(*"abc")


def test_sub_agents_with_no_id_are_told_apart_by_links_or_by_their_tasks(read):
    asked = [line("user", name, uuid=name, parentUuid=None, **SIDE) for name in "ab"]
    answered = [line("assistant", name.upper(), parentUuid=name, **SIDE) for name in "ab"]
    assert read_lines(read, *asked, *answered) == apart(*"ab")
    turns = [("user", "a"), ("assistant", "A"), ("user", "b"), ("assistant", "B")]
    assert read_lines(read, *(line(*turn, **SIDE) for turn in turns)) == apart(*"ab")


def test_a_conversation_goes_on_past_a_sub_agent_and_ends_when_it_is_compacted(read):
    assert read_lines(
        read,
        line("user", "a", sessionId="old", uuid="1", parentUuid=None),
        line("user", "b", sessionId="old", uuid="2", parentUuid="1", **SIDE),
        line("assistant", "B", sessionId="old", parentUuid="2", **SIDE),
        {"message": message("assistant", "API Error", model="<synthetic>")},
        line("assistant", "A", sessionId="resumed", parentUuid="1"),
        line("user", "c", parentUuid="boundary", isCompactSummary=True),
        line("assistant", "C", parentUuid="a line with no message"),
    ) == apart(*"abc")


def test_the_parts_of_a_turn_are_joined_across_results_and_notes(read):
    first, second, third = (message("assistant", [call(name)], id="m") for name in "fgh")
    between = [result("1"), message("user", "a hook's note"), result("2")]
    last = message("assistant", "done", id="n")
    split = [first, *between[:2], second, between[2], third, last]
    whole = [message("assistant", list(map(call, "fgh"))), *between, last]
    assert read(as_jsonl(split)) == read(as_jsonl(whole))


@pytest.mark.parametrize("shared", ["a conversation's id", ["langchain", "AIMessage"]])
def test_an_id_that_is_not_a_messages_own_joins_nothing(read, shared):
    turns = [message("assistant", [call("f")]), result("1"), message("assistant", "done")]
    assert read(as_jsonl(turn | {"id": shared} for turn in turns)) == read(as_jsonl(turns))


def test_unknown_parts_are_left_out_and_counted(read):
    text = {"type": "text", "text": "a"}
    unknown = [{"type": "novel", "content": {"x": 1}}, {"searchHint": {"x": 1}}]
    turns = [
        result([text, {"type": "novel"}]),
        message("assistant", [*unknown, text]),
        {"role": "bashExecution", "command": "ls", "output": "b"},
        message("assistant", "c"),
    ]
    assert read(as_jsonl(turns)) == [
        (chatml(("user", "a")), "a"),
        (chatml(("user", "a"), ("assistant", "a"), ("user", "")), "c"),
    ]
    assert list(describe_reading(read.log)) == [
        "left out 4 content part(s) of an unknown type: 'novel', 'searchHint', 'bash_execution'"
    ]
