"""Responses that were saved with their prompt, and those in which the model repeated it."""

import json

import pytest

from ngramd.cli.commands.log_options import describe_reading
from ngramd.cli.logs.errors import ReplayError
from tests.support.logs import FORMATS, Reader, as_jsonl, chatml, message

PAIRS = [(f"When does ferry {n} leave , please?", f"At {n} sharp.") for n in range(3)]
EXPECTED = [(chatml(("user", prompt)), response) for prompt, response in PAIRS]
LLAMA_3 = "<|start_header_id|>{}<|end_header_id|>\n\n"


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


def saved(template, pairs=PAIRS):
    return as_jsonl({"prompt": p, "output": template.format(p=p, r=r)} for p, r in pairs)


def said(read):
    return "\n".join(describe_reading(read.log))


@pytest.mark.parametrize(
    "template",
    [
        "{p}{r}",
        "<pad><pad><s> {p}{r}</s><pad><pad>",
        "<|im_start|>user\n{p}<|im_end|>\n<|im_start|>assistant\n{r}<|im_end|>",
        "system\nBe brief.\nuser\n{p}\nassistant\n{r}",
        "user\n\n{p}assistant\n\n{r}",
        LLAMA_3.format("user") + "{p}<|eot_id|>" + LLAMA_3.format("assistant") + "{r}<|eot_id|>",
        "<bos><start_of_turn>user\n{p}<end_of_turn>\n<start_of_turn>model\n{r}<eos>",
        "<s>[INST] {p} [/INST]{r}</s>",
        "<|user|>\n{p}</s>\n<|assistant|>\n{r}",
        "USER: {p} ASSISTANT:{r}",
    ],
)
def test_the_prompt_is_taken_off_with_its_template_and_padding(read, template):
    assert read(saved(template)) == EXPECTED
    assert "took the prompt off 3 response(s)" in said(read)


def test_decoding_may_change_spaces_and_drop_special_tokens(read):
    framed = [(chatml(("user", p)), f"user\n{p}\nassistant\n{r}") for p, r in PAIRS]
    tidied = [(p, p.replace(" ,", ",") + r) for p, r in PAIRS]
    for pairs in (framed, tidied):
        assert [one[1] for one in read(saved("{r}", pairs))] == [r for _, r in PAIRS]


@pytest.mark.parametrize("format_", ["jsonl", "csv", "csv from pandas"])
@pytest.mark.parametrize(
    "record_of",
    [
        lambda p, r: {"prompt": p, "output": [{"generated_text": p + r}]},
        lambda p, r: {"prompt": p, "output": [[{"generated_text": p + r}]]},
        lambda p, r: {"messages": [message("user", p)], "output": chatml(("user", p)) + r},
        lambda p, r: {"messages": [message("user", p), message("assistant", p + r)]},
        lambda p, r: {"prompt": p, "output": [message("user", p), message("assistant", r)]},
        lambda p, r: {
            "question": p[5:],
            "output": [{"generated_text": [message("user", p), message("assistant", r)]}],
        },
    ],
)
def test_what_a_pipeline_returns_may_be_saved_whole(read, format_, record_of):
    assert read(FORMATS[format_]([record_of(*pair) for pair in PAIRS])) == EXPECTED


def test_the_examples_in_a_whole_chat_are_no_responses(read):
    sent = [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "q")]
    turns = [message(*turn) for turn in (*sent, ("assistant", "r"))]
    from_numpy = repr(turns).replace("}, {", "}\n {")
    for chat in (turns, json.dumps(turns), repr(turns), from_numpy):
        assert read(as_jsonl([{"question": "q", "response": chat}])) == [(chatml(*sent), "r")]


def test_a_dialogue_that_the_model_wrote_stays_text(read):
    text = json.dumps([message("user", "Are the ferries late?"), message("assistant", "No.")] * 2)
    assert read(saved("{r}", [("ferries", text)])) == [(chatml(("user", "ferries")), text)]


@pytest.mark.parametrize(
    ("sent", "returned"),
    [
        ([5, 6, 7, 8], [5, 6, 7, 8, 9, 2]),
        ([[5, 6, 7, 8]], [[5, 6, 7, 8, 9, 2]]),
        ([0, 0, 5, 6, 7, 8], [0, 0, 5, 6, 7, 8, 9, 2, 2, 2]),
        ([5, 6, 7, 8], [0, 0, 1, 5, 6, 7, 8, 9, 2]),
        ([1, 6, 7, 8], [1, 1, 1, 6, 7, 8, 9, 2]),
    ],
)
def test_token_ids_may_be_padded_on_both_sides(read, sent, returned):
    ((_, response),) = read.tokens(as_jsonl([{"input_ids": sent, "generated_ids": returned}]))
    assert response == [9, 2]


@pytest.mark.parametrize("position", range(4))
def test_one_response_of_many_that_starts_with_its_prompt_is_the_models(read, position):
    edit = "def tide(port):\n", "def tide(port):\n    return 6\n"
    pairs = [*PAIRS[:position], edit, *PAIRS[position:]]
    assert [one[1] for one in read(saved("{r}", pairs))] == [r for _, r in pairs]
    assert "1 response(s) start with their prompt" in said(read)


@pytest.mark.parametrize("template", ["{p}", "{p}{p}{p}", "```python\n{p}{r}```", "{r} {p} {r}"])
def test_a_model_may_copy_loop_over_or_quote_every_prompt(read, template):
    assert [one[1] for one in read(saved(template))] == [
        template.format(p=p, r=r) for p, r in PAIRS
    ]


def test_an_answer_may_start_with_a_tools_result(read):
    called = message("assistant", None, tool_calls=[{"name": "f"}])
    prompt, response = PAIRS[0]
    for role in ("tool", "user"):
        record = {"messages": [called, message(role, prompt)], "response": prompt + response}
        assert read(as_jsonl([record]))[0][1] == prompt + response


def test_each_file_is_judged_alone_and_a_mixed_one_needs_a_flag(read):
    assert read(saved("{p}{r}"), saved("{r}")) == EXPECTED * 2
    for copies in (1, 20):
        echoed, clean = saved("{p}{r}") * copies, saved("{r}") * copies
        for mixed in (echoed + clean, clean + echoed):
            with pytest.raises(ReplayError, match=f"{3 * copies} of {6 * copies} .*--strip-prompt"):
                read(mixed)
            assert read(mixed, strip_prompt=True) == EXPECTED * 2 * copies
    assert read(saved("{p}{r}"), strip_prompt=False)[0][1] == "".join(PAIRS[0])


def test_text_before_every_prompt_may_be_a_template_or_the_models(read):
    template = "### Instruction:\nAnswer.\n\n### Input:\n{}\n\n### Response:\n{}"
    alpaca = [
        {"instruction": "Answer.", "input": p, "output": template.format(p, r)} for p, r in PAIRS
    ]
    for log in (saved("Question: {p}\nAnswer:{r}"), as_jsonl(alpaca)):
        with pytest.raises(ReplayError, match=r"log:1: .* and then their prompt.*--strip-prompt"):
            read(log)
        assert [one[1] for one in read(log, strip_prompt=True)] == [r for _, r in PAIRS]
