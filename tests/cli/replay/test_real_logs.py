"""Logs in the shapes of public ones. Each `NAME.plain.jsonl` holds the same traffic, plainly."""

import json
import re
import shutil
from pathlib import Path

import jq
import pytest

from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.fields import FieldNames
from tests.support.logs import Reader, as_csv, as_jsonl, chatml, message
from tests.support.processes import ROOT, ngramd

LOGS = Path(__file__).with_name("logs")
NO_FLAG = """json-strings-a json-strings-c anthropic-a anthropic-c answer-object-a langchain-calls-a
responses-api-a gemini-a otel-parts-a message-array-a zstd-a""".split()  # noqa: SIM905
SELECTED = {
    "nested-records-a": "Inspect",
    "otlp-spans-a": "OTLP",
    "message-lines-a": "a message on each line",
    "openhands-events-a": "OpenHands",
    "litellm-spend-a": "LiteLLM",
    "lm-eval-a": "lm-evaluation-harness",
}
HIDDEN = message("user", "redacted-by-litellm")
HIDDEN_REPLY = {"choices": [{"message": HIDDEN | {"role": "assistant"}}]}


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


def log(name):
    (path,) = (
        one for one in LOGS.glob(f"{name}.*") if one.suffixes[0] not in (".plain", ".questions")
    )
    return path.read_bytes()


def twin(name):
    return (LOGS / f"{name}.plain.jsonl").read_bytes()


def line_in_the_docs(source):
    docs = (ROOT / "docs" / "logs.md").read_text()
    return FieldNames(select=re.search(rf"# [^\n]*{source}[^\n]*\n--select '([^']+)'", docs)[1])


@pytest.mark.parametrize("name", NO_FLAG)
def test_a_standard_shape_needs_no_flag(read, name):
    assert read(log(name)) == read(twin(name))


@pytest.mark.parametrize("name", SELECTED)
def test_the_docs_give_a_select_line_for_each_other(read, name):
    assert read(log(name), fields=line_in_the_docs(SELECTED[name])) == read(twin(name))
    with pytest.raises(ReplayError, match="--select"):
        read(log(name))


def test_a_reference_answer_is_not_taken_for_the_models(read):
    with pytest.raises(ReplayError, match="'answer' or 'responses': choose with --response-field"):
        read(log("gold-answer-a"))
    named = FieldNames(response="responses")
    assert read(log("gold-answer-a"), fields=named) == read(twin("gold-answer-a"))
    prompt = ("arguments.gen_args_0.arg_0",)
    with pytest.raises(ReplayError, match="'target' or 'resps' or 'filtered_resps': choose"):
        read(log("lm-eval-a"), fields=FieldNames(prompt))
    assert read(log("lm-eval-a"), fields=FieldNames(prompt, "resps")) == read(twin("lm-eval-a"))


@pytest.mark.parametrize("rival", ["pred", "gpt4_output", "generated_solution", "Model Answer"])
def test_any_field_that_is_named_like_a_models_output_is_a_rival(read, rival):
    records = [{"problem": "p", "solution": "gold", rival: "r", "num_responses": 4}]
    for spelled in (as_jsonl(records), as_csv(records)):
        with pytest.raises(ReplayError, match=f"'solution' or '{rival}'"):
            read(spelled)


def test_response_wins_over_a_reference_and_not_over_another_output(read):
    record = {"prompt": "p", "response": "r", "answer": "gold", "output": 17, "reply": "r"}
    assert read(as_jsonl([record])) == [(chatml(("user", "p")), "r")]
    with pytest.raises(ReplayError, match="'response' or 'completion'"):
        read(as_jsonl([record | {"completion": "other"}]))


@pytest.mark.parametrize("field", ["output", "response", "answer"])
@pytest.mark.parametrize("rival", ["prediction", "generated", "result", "model_cot", "responses"])
def test_a_data_sets_output_does_not_win_over_the_models(read, field, rival):
    records = [{"input": "p", field: "what the data set has", rival: "what the model wrote"}]
    for spelled in (as_jsonl(records), as_csv(records)):
        with pytest.raises(ReplayError, match=f"'{field}' or '{rival}': choose"):
            read(spelled)


@pytest.mark.parametrize(
    "other",
    [
        {"pred": "B"},
        {"result": "incorrect"},
        {"prediction": {"type": "content", "content": "what the caller expected to see"}},
        {"judge_response": "another model's words about it"},
    ],
)
def test_a_grade_an_extract_or_an_option_is_no_rival(read, other):
    records = [{"input": "p", "output": "So it is B."} | other]
    assert read(as_jsonl(records)) == [(chatml(("user", "p")), "So it is B.")]


def test_a_response_that_is_an_object_is_refused_with_a_flag_that_works(read):
    log = as_jsonl([{"prompt": "p", "response": {"message": message("assistant", "r"), "done": 1}}])
    with pytest.raises(ReplayError, match=r"with 'message', 'done'.*--response-field response\."):
        read(log)
    named = FieldNames(response="response.message")
    assert read(log, fields=named) == [(chatml(("user", "p")), "r")]


def test_logs_with_no_text_or_no_prompts_say_so(read):
    for content, cause in [
        (log("litellm-spend-c"), "may hold no text"),
        ('{"input": "{}", "output": "{}"}', "holds no text"),
        ('{"input": "__REDACTED__", "output": "__REDACTED__"}', "holds no text"),
        (
            as_jsonl([{"request": {"messages": [HIDDEN]}, "response": HIDDEN_REPLY}]),
            "holds no text",
        ),
        (log("vllm-bench-a"), "holds no prompts"),
    ]:
        with pytest.raises(ReplayError, match=cause):
            read(content)


def test_mt_bench_is_refused_with_a_line_that_joins_it(read):
    questions, answers = (LOGS / "mt-bench-a.questions.jsonl").read_text(), log("mt-bench-a")
    with pytest.raises(ReplayError, match="must be joined first") as refusal:
        read(answers, questions)
    program = re.search(r"--slurpfile q QUESTIONS '(.*)' ANSWERS", str(refusal.value))[1]
    joined = jq.compile(program, args={"q": [json.loads(questions)]}).input_text(answers.decode())
    assert read(as_jsonl(joined)) == read(twin("mt-bench-a"))


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("cue", "cue"),
        ("parallel", "first-call"),
        ("text-arguments", "text-arguments"),
        ("text-thought-call", "one-of-two"),
    ],
)
def test_each_template_gives_the_responses_of_the_plain_one(read, tmp_path, name, template):
    def responses(template):
        shutil.copy(LOGS / "templates" / f"{template}.jinja", tmp_path / "chat_template.jinja")
        return [one[1] for one in read(log(f"template-{name}-a"), use_chat_template=True)]

    assert responses(template) == responses("plain")
    assert "((run tide_at with" in responses(template)[0]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--drafter suffix --prompt-lookup-min 2", "--prompt-lookup-min has no effect"),
        ("--drafter ngram --min-confidence 0.9", "--min-confidence has no effect"),
        ("--drafter ngram --no-corpus", "--no-corpus has no effect"),
    ],
)
def test_a_flag_with_no_effect_says_so_and_the_first_request_is_shown(daemon, flags, said):
    result = ngramd("replay", LOGS / "ignored-flags.jsonl", "--name", daemon.name, *flags.split())
    assert said in result.stderr
    assert r"first prompt ends: 'Tidy this:\nfor crate" in result.stderr
    assert r"first response: 'Tidied:\nfor crate" in result.stderr


def events(*chunks):
    return "".join(f"event: {one.get('type', 'x')}\ndata: {json.dumps(one)}\n\n" for one in chunks)


def gemini(*parts):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}}]}


USER = [message("user", "q")]
OUTPUT = [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "ab"}]},
    {"type": "web_search_call", "status": "completed"},
    {"type": "mcp_list_tools", "tools": []},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"x": 1}'},
]
BLOCKS = [
    {"type": "thinking", "thinking": "hm", "signature": "z"},
    {"type": "text", "text": "ab"},
    {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}},
]
ANTHROPIC_EVENTS = events(
    {"type": "message_start", "message": {"content": []}},
    *(
        {"type": kind, "index": index, "content_block" if kind == "start" else "delta": part}
        for index, kind, part in [
            (0, "start", {"type": "thinking", "thinking": ""}),
            (0, "delta", {"type": "thinking_delta", "thinking": "hm"}),
            (1, "start", {"type": "text", "text": "a"}),
            (1, "delta", {"type": "text_delta", "text": "b"}),
            (2, "start", BLOCKS[2] | {"input": {}}),
            (2, "delta", {"type": "input_json_delta", "partial_json": '{"x"'}),
            (2, "delta", {"type": "input_json_delta", "partial_json": ": 1}"}),
        ]
    ),
)
THOUGHT, CALL = {"text": "hm", "thought": True}, {"functionCall": {"name": "f", "args": {"x": 1}}}
ASKED_OF_GEMINI = {
    "systemInstruction": {"parts": [{"text": "s"}]},
    "contents": [{"parts": [{"text": "q"}]}],
}
OTEL_PARTS = [
    {"type": "reasoning", "content": "hm"},
    {"type": "text", "content": "ab"},
    {"type": "tool_call", "id": "1", "name": "f", "arguments": {"x": 1}},
]
OTEL = {
    "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "s"}]),
    "gen_ai.input.messages": json.dumps(
        [{"role": "user", "parts": [{"type": "text", "content": "q"}]}]
    ),
    "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": OTEL_PARTS}]),
}
LANGCHAIN = [
    {"type": "system", "data": {"content": "s"}},
    {"type": "human", "content": "q"},
    {
        "type": "ai",
        "content": "ab",
        "tool_calls": [{"name": "f", "args": {"x": 1}}],
        "additional_kwargs": {"reasoning_content": "hm"},
    },
]
RESPONSES_API, ANTHROPIC = {"instructions": "s", "input": "q"}, {"system": "s", "messages": USER}
ONE_CALL = {
    "Responses": [{"request": RESPONSES_API, "response": {"output": OUTPUT}}],
    "Responses, flat": [{"model": "m", **RESPONSES_API, "output": OUTPUT}],
    "Responses, streamed": [
        {
            "request": RESPONSES_API,
            "response": events({"type": "response.created"}, {"response": {"output": OUTPUT}}),
        }
    ],
    "Anthropic, in texts": [
        {"input": json.dumps(ANTHROPIC), "output": json.dumps(message("assistant", BLOCKS))}
    ],
    "Anthropic, streamed": [{"request": ANTHROPIC, "response": ANTHROPIC_EVENTS}],
    "Anthropic's batch": [
        {"custom_id": "a", "params": ANTHROPIC},
        {"custom_id": "a", "result": {"message": message("assistant", BLOCKS)}},
    ],
    "Gemini": [{"request": ASKED_OF_GEMINI, "response": gemini(THOUGHT, {"text": "ab"}, CALL)}],
    "Gemini, flat": [ASKED_OF_GEMINI | gemini(THOUGHT, {"text": "ab"}, CALL)],
    "Gemini, streamed": [
        {
            "request": ASKED_OF_GEMINI,
            "response": list(map(gemini, (THOUGHT, {"text": "a"}, {"text": "b"}, CALL))),
        }
    ],
    "OpenTelemetry": [OTEL],
    "a span": [{"name": "chat", "attributes": OTEL}],
    "LangChain": [{"messages": LANGCHAIN}],
    "LangChain's classes": [
        {
            "messages": [
                {"type": "constructor", "id": ["langchain", f"{name}Message"], "kwargs": kwargs}
                for name, kwargs in [
                    ("System", {"content": "s"}),
                    ("Human", {"content": "q"}),
                    ("AI", {"content": BLOCKS}),
                ]
            ]
        }
    ],
    "parts in texts": [
        {"system": "s", "messages": [*USER, message("assistant", json.dumps(BLOCKS))]}
    ],
    "encoded twice": [
        {
            "input": json.dumps(json.dumps([message("system", "s"), *USER])),
            "output": json.dumps(json.dumps(message("assistant", BLOCKS))),
        }
    ],
    "a block on each line": [
        message("system", "s"),
        *USER,
        *(message("assistant", [block], id="m") for block in BLOCKS),
    ],
}


@pytest.mark.parametrize("kind", ONE_CALL)
def test_other_files_of_each_kind(read, kind):
    call = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
    expected = chatml(("system", "s"), ("user", "q")), f"<think>\nhm\n</think>\n\nab\n{call}"
    for spelled in (as_jsonl(ONE_CALL[kind]), json.dumps(ONE_CALL[kind], indent=1)):
        assert read(spelled) == [expected]


def test_a_span_whose_texts_are_spelled_in_json_gives_the_texts(read):
    records = [{"input": json.dumps("a\nb"), "output": json.dumps('c\n"d"')}]
    for spelled in (as_jsonl(records), as_csv(records)):
        assert read(spelled) == [(chatml(("user", "a\nb")), 'c\n"d"')]
    assert read(as_jsonl([{"input": "p", "output": '"r"'}])) == [(chatml(("user", "p")), '"r"')]


def test_anthropics_documents_are_prompt_and_its_cited_sentences_are_whole(read):
    sent = [
        {"type": "document", "source": {"type": "text", "data": "Grass is green."}},
        {"type": "document", "source": {"type": "content", "content": [BLOCKS[1]]}},
        {"type": "document", "source": {"type": "base64", "data": "JVBERi0"}},
        {"type": "text", "text": "q"},
    ]
    blocks = [{"type": "text", "text": text} for text in ("It says ", "green", ".")]
    blocks[1]["citations"] = [{"cited_text": "Grass is green."}]
    record = {"messages": [message("user", sent), message("assistant", blocks)]}
    assert read(as_jsonl([record])) == [
        (chatml(("user", "Grass is green.\nab\nq")), "It says green.")
    ]


TOOL_INPUT = {"code": "f()"}
PROVIDERS_TOOLS = {
    "Anthropic": message(
        "assistant",
        [
            {"type": "server_tool_use", "name": "code_execution", "input": TOOL_INPUT},
            {"type": "code_execution_tool_result", "content": {"stdout": "its result"}},
        ],
    ),
    "Gemini": gemini(
        {"executableCode": TOOL_INPUT}, {"codeExecutionResult": {"output": "its result"}}
    ),
    "Responses": {"output": [{"type": "code_execution_call", "action": TOOL_INPUT}]},
    "MCP": {
        "output": [
            {
                "type": "mcp_call",
                "name": "code_execution",
                "arguments": TOOL_INPUT,
                "output": "result",
            }
        ]
    },
}


@pytest.mark.parametrize("kind", PROVIDERS_TOOLS)
def test_the_model_wrote_the_call_of_a_providers_tool_and_not_its_result(read, kind):
    record = {"request": {"messages": USER}, "response": PROVIDERS_TOOLS[kind]}
    call = '<tool_call>\n{"name": "code_execution", "arguments": {"code": "f()"}}\n</tool_call>'
    assert read(as_jsonl([record])) == [(chatml(("user", "q")), call)]


@pytest.mark.parametrize(
    "text",
    ['[{"from": "ada", "text": "hi"}]', '{"contents": "a"}', '{"input": 1}', "data: {oops", "{}"],
)
def test_json_that_a_user_or_a_model_wrote_stays_text(read, text):
    records = [{"prompt": text, "response": "r"}, {"prompt": "p", "response": text}]
    assert read(as_jsonl(records)) == [(chatml(("user", text)), "r"), (chatml(("user", "p")), text)]


def test_an_agents_other_fields_are_no_response_and_no_system_prompt(read):
    turns = [message("user", "q"), message("assistant", "a"), message("tool", "t")]
    record = {"messages": turns, "test_output": "ok", "system": {"os": "x"}, "instructions": "i"}
    assert read(as_jsonl([record])) == [(chatml(("user", "q")), "a")]


def test_a_bad_select_is_named(read):
    for source, cause in [
        (".a |", "not a jq program"),
        (".prompt[]", "log:1: --select fails"),
    ]:
        with pytest.raises(ReplayError, match=cause):
            read('{"prompt": "a"}', fields=FieldNames(select=source))


def test_select_reads_a_tables_columns(read):
    named = FieldNames(select='select(.kind == "chat") | {prompt: .q, response: .a}')
    assert read("kind;q;a\nchat;p;r\nother;x;y", fields=named) == [(chatml(("user", "p")), "r")]
