"""Reading traces. The tokenizer here gives each byte of the text as a token."""

import json

import pytest

from ngramd.integration.replay.errors import ReplayError
from ngramd.integration.replay.traces import read_trace

PAIR = '{"id": 1, "prompt": "a\u2028é", "response": "b"}'


@pytest.fixture
def read(tmp_path):
    model = {
        "type": "BPE",
        "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)},
        "merges": [],
        "byte_fallback": True,
    }
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": model, "truncation": truncation}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))

    def read_as_text(content, tokenizer=str(tmp_path)):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [
            (bytes(request.prompt.tolist()).decode(), bytes(request.response).decode())
            for request in read_trace(path, tokenizer)
        ]

    return read_as_text


def test_a_pair_is_a_user_message_and_an_assistant_message(read):
    assert read(PAIR) == [("<|im_start|>user\na\u2028é<|im_end|>\n<|im_start|>assistant\n", "b")]


def test_every_assistant_message_that_is_not_empty_is_a_request(read):
    turns = [
        ("system", "s"),
        ("assistant", "a"),
        ("assistant", ""),
        ("tool", None),
        ("Assistant", "b"),
    ]
    record = {"messages": [{"role": role, "content": content} for role, content in turns]}
    first = "<|im_start|>system\ns<|im_end|>\n<|im_start|>assistant\n"
    second = (
        f"{first}a<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n"
        "<|im_start|>tool\n<|im_end|>\n<|im_start|>assistant\n"
    )
    assert read(json.dumps(record)) == [(first, "a"), (second, "b")]


def test_token_ids_need_no_tokenizer(read):
    lines = (
        '{"prompt": [97], "response": [98]}\n{"prompt_token_ids": [], "response_token_ids": [99]}'
    )
    assert read(lines, tokenizer="/no/such/tokenizer") == [("a", "b"), ("", "c")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n  \n\n"])
def test_encodings_and_line_ends_change_nothing(read, encoding, line_end):
    assert read(((PAIR + line_end) * 2).encode(encoding)) == read(PAIR) * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a", ', "not JSON"),
        (b"[1, 2]", "a record must have"),
        (b'{"prompt": "a"}', "a record must have"),
        (b'{"prompt": "a", "response": [1]}', "the response must be text"),
        (b'{"messages": [{"role": "user"}]}', "each message must have"),
        (b'{"prompt": [1.5], "response": [1]}', r"prompt\[0\] must be an integer"),
        (b'{"prompt": [1], "response": [4294967296]}', r"response\[0\] must be from"),
        (b'{"prompt": [1], "response": [5, -1]}', "negative id"),
        (b'{"prompt": "caf\xe9", "response": "b"}', "character 16 of the line is not UTF-8"),
        (b'{"prompt": "\\ud800", "response": "b"}', "surrogate"),
        (b"[" * 100_000, "nested too deeply"),
        (b"9" * 5000, "too many digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_reported_with_its_file_line_and_cause(read, line, cause):
    with pytest.raises(ReplayError, match=rf"trace\.jsonl:3: .*{cause}"):
        read(PAIR.encode() + b"\n\n" + line)


def test_a_line_past_the_limit_is_refused(read):
    with pytest.raises(ReplayError, match=":1: the line is longer than 67108864"):
        read(PAIR + " " * (64 << 20))


def test_an_empty_trace_is_refused(read):
    with pytest.raises(ReplayError, match="no response to replay"):
        read("\n")


def test_a_broken_tokenizer_is_named(read, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ReplayError, match="cannot load the tokenizer"):
        read(PAIR)
