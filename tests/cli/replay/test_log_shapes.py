"""What a log's records may look like."""

import json

import pytest

from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.fields import FieldNames
from tests.support.logs import (
    FORMATS,
    SHAPES,
    Reader,
    as_batch,
    as_jsonl,
    chat_response,
    chatml,
    message,
)

PAIRS = [
    ('a, "b";\tc\u2028é', "d\ne 🙂"),
    ("[1, 2]", '{"choices": "none"}'),
    ("quiz", '{"choices": [{"text": "a"}]}'),
    (" x\r\ny ", "\\n"),
]
EXPECTED = [(chatml(("user", prompt)), response) for prompt, response in PAIRS]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x":"é"}'}}
TAGGED_CALL = '<tool_call>\n{"name": "f", "arguments": {"x":"é"}}\n</tool_call>'
ASKED = {"messages": [message("user", "q")]}


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


@pytest.fixture
def read_one(read):
    return lambda record, **options: read(json.dumps(record), **options)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format_", FORMATS)
def test_every_shape_in_every_format_gives_the_same_requests(read, shape, format_):
    assert read(FORMATS[format_]([SHAPES[shape](*pair) for pair in PAIRS])) == EXPECTED


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("keys", [("prompt", "response"), ("input_ids", "Output IDs")])
def test_token_ids_need_no_tokenizer(read, format_, keys):
    records = [dict(zip(keys, ids, strict=True)) for ids in [([97, 98], [99]), ([], [100])]]
    assert read(FORMATS[format_](records), tokenizer="/no/such") == [("ab", "c"), ("", "d")]


def test_token_ids_in_a_table_need_no_commas(read):
    assert read("prompt_token_ids,response_token_ids\n[ 97  98],99 100") == [("ab", "cd")]


def test_every_assistant_message_that_is_not_empty_is_a_request(read_one):
    turns = [("system", "s"), ("assistant", "a"), ("assistant", ""), ("tool", None)]
    messages = [*(message(*turn) for turn in turns), {"Role": " Assistant:", "CONTENT": "b"}]
    assert read_one({"messages": messages}) == [
        (chatml(turns[0]), "a"),
        (chatml(*turns[:3], ("tool", "")), "b"),
    ]


def test_tool_calls_and_reasoning_are_generated_and_reasoning_is_not_sent_again(read_one):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    messages = [
        message("user", [{"type": "text", "text": "a"}, image, "b"]),
        message("assistant", None, tool_calls=[CALL], reasoning_content="hm"),
        message("tool", "7", tool_call_id="1"),
        {"role": "assistant", "tool_calls": [CALL, CALL], "content": "so"},
    ]
    before = [("system", '<tools>\n{"name": "f"}\n</tools>'), ("user", "a\nb")]
    assert read_one({"messages": messages, "tools": [{"name": "f"}]}) == [
        (chatml(*before), f"<think>\nhm\n</think>\n\n{TAGGED_CALL}"),
        (
            chatml(*before, ("assistant", TAGGED_CALL), ("tool", "7")),
            f"so\n{TAGGED_CALL}\n{TAGGED_CALL}",
        ),
    ]


@pytest.mark.parametrize(
    "reply",
    [
        {"role": "assistant", "function_call": CALL["function"]},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        message("assistant", [{"type": "tool_use", "name": "f", "input": '{"x":"é"}'}]),
        message("assistant", [{"type": "tool_call", "value": json.dumps(CALL["function"])}]),
    ],
)
def test_other_spellings_of_a_tool_call(read_one, reply):
    assert read_one({"messages": [reply]}) == [(chatml(), TAGGED_CALL)]


def test_content_parts_may_hold_reasoning_and_values(read_one):
    parts = [{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "a"}]
    assert read_one([message("assistant", parts)]) == [(chatml(), "<think>\nhm\n</think>\n\na")]


def test_alpaca_has_an_input_a_system_prompt_and_a_history(read_one):
    record = {
        "instruction": "i",
        "input": "x",
        "output": 42,
        "system": "s",
        "history": [["q", "a"]],
    }
    turns = [("system", "s"), ("user", "q"), ("assistant", "a"), ("user", "i\n\nx")]
    assert read_one(record) == [(chatml(*turns), "42")]


def test_a_call_generates_only_its_choices(read_one):
    sent = [message("user", "q"), message("assistant", "old"), message("user", "r")]
    response = chat_response(message("assistant", "a"), message("assistant", "b"))
    prompt = chatml(("user", "q"), ("assistant", "old"), ("user", "r"))
    for record in (
        {"request": {"messages": sent}, "response": response},
        {"request_body": json.dumps({"messages": sent}), "response_body": json.dumps(response)},
        {"messages": sent, "response": response},
        [{"messages": sent}, response, {"row": 1}],
    ):
        assert read_one(record) == [(prompt, "a"), (prompt, "b")]


def test_a_completion_is_not_framed_and_its_choices_find_their_prompts(read_one):
    choices = [{"index": index, "text": "pq"[index // 2] + str(index)} for index in (3, 0, 1, 2)]
    record = {"request": {"prompt": ["p", "q"], "echo": True}, "response": {"choices": choices}}
    assert read_one(record) == [("q", "3"), ("p", "0"), ("p", "1"), ("q", "2")]


def test_the_token_ids_that_vllm_returns_are_preferred_to_its_text(read_one):
    choice = {"message": message("assistant", "other"), "token_ids": [98]}
    response = {"prompt_token_ids": [97], "choices": [choice]}
    assert read_one({"request": ASKED, "response": response}) == [("a", "b")]


def test_a_streamed_response_is_joined(read_one):
    deltas = [
        {"role": "assistant", "content": "a"},
        {
            "content": "b",
            "tool_calls": [{"index": 0, "function": {"name": "f", "arguments": '{"x"'}}],
        },
        {"content": None, "tool_calls": [{"index": 0, "function": {"arguments": ':"é"}'}}]},
    ]
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas] + [{"choices": []}]
    events = "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + "data: [DONE]"
    for response in (chunks, events):
        assert read_one({"request": ASKED, "response": response}) == [
            (chatml(("user", "q")), f"ab\n{TAGGED_CALL}")
        ]


def test_calls_that_failed_are_counted_and_are_not_bad(read):
    failures = [None, {"error": {"message": "no"}}, {"status_code": 429}, {"object": "error"}]
    records = [{"request": ASKED, "response": failure} for failure in failures]
    records += [{"request": ASKED, "error": "timeout"}, [ASKED, ["timeout"]]]
    assert read(as_jsonl([*records, SHAPES["pair"](*PAIRS[0])])) == EXPECTED[:1]
    assert (read.log.unanswered_records, read.log.bad_records) == (6, 0)


def test_an_unsure_guess_asks_for_a_flag(read_one):
    record = {"question": "q", "answer": "a", "output": "b"}
    with pytest.raises(ReplayError, match="'answer' or 'output': choose with --response-field"):
        read_one(record)
    assert read_one(record, fields=FieldNames(response="Output")) == [(chatml(("user", "q")), "b")]


@pytest.mark.parametrize("format_", FORMATS)
def test_flags_name_fields_at_any_depth(read, format_):
    log = FORMATS[format_]([{"a": "c", "x": {"y": ["q", "r"]}, "t": [message("user", "m")]}])
    fields = FieldNames(prompt=("a", "x.y.0"), response="x.y.1")
    assert read(log, fields=fields) == [(chatml(("user", "c\n\nq")), "r")]
    assert read(log, fields=FieldNames(messages="t", response="a")) == [
        (chatml(("user", "m")), "c")
    ]
    with pytest.raises(ReplayError, match=r"no field 'x\.z'"):
        read(log, fields=FieldNames(prompt=("a",), response="x.z"))


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("shape", ["chat call", "completion call"])
@pytest.mark.parametrize("has_status", [True, False])
def test_a_batch_is_joined_in_the_order_of_its_input(read, format_, shape, has_status):
    files = list(map(FORMATS[format_], as_batch([SHAPES[shape](*p) for p in PAIRS], has_status)))
    assert read(*files) == read(*reversed(files)) == EXPECTED


def test_a_batch_that_does_not_match_is_reported(read):
    inputs, outputs = as_batch([SHAPES["chat call"](*pair) for pair in PAIRS])
    outputs.sort(key=lambda output: output["custom_id"])
    for files, cause in [
        ([inputs], "log:1: this is a batch's input; give its output file too"),
        ([outputs], "log:1: this is a batch's output; give its input file too"),
        ([inputs, outputs[:2]], "log:3: no result has the custom_id 'request-2'"),
        ([inputs[1:], outputs], "log1:1: no request has the custom_id 'request-0'"),
        ([inputs * 2, outputs], "log:5: custom_id 'request-0' is also at .*log:1"),
    ]:
        with pytest.raises(ReplayError, match=cause):
            read(*map(as_jsonl, files))
    outputs[0] |= {"response": None, "error": {"code": "batch_expired"}}
    assert read(as_jsonl(inputs + outputs)) == EXPECTED[1:]
    assert read.log.unanswered_records == 1


def spoiled(value):
    """Yield every way to replace one part of a value by something of another type."""
    yield from (None, True, 1.5, "", "[", [], [None], [[]], {}, [{}], {"role": []})
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from (value | {key: other} for other in spoiled(inner))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from ([*value[:index], other, *value[index + 1 :]] for other in spoiled(inner))


def test_no_spoiled_record_stops_a_reading_that_skips_bad_ones(read):
    chunks = [{"choices": [{"index": 0, "delta": {"content": "a", "tool_calls": [CALL]}}]}]
    records = [shape("p", "r") for shape in SHAPES.values()] + [
        {"instruction": "i", "input": "x", "output": "o", "history": [["q", "a"]], "system": "s"},
        {"request": ASKED | {"tools": [CALL]}, "response": chunks},
        {"request": {"prompt": [[97]]}, "response": {"choices": [{"text": "a", "index": 0}]}},
        {"prompt_token_ids": [97], "response_token_ids": [98]},
    ]
    causes = []
    assert read(as_jsonl(bad for one in records for bad in spoiled(one)), on_bad=causes.append)
    assert causes
    assert [cause for cause in causes if "' object " in cause] == []
