"""Logs in the shapes of public ones. Each `NAME.plain.jsonl` holds the same traffic, plainly."""

import json
import re
import shutil
from pathlib import Path

import jq
import pytest

from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.logs.fields import FieldNames
from tests.support.logs import Reader, as_csv, as_jsonl, chatml, line_in_the_docs, message
from tests.support.processes import ngramd

LOGS = Path(__file__).with_name("logs")
NO_FLAG = """json-strings-a json-strings-c anthropic-a anthropic-c answer-object-a langchain-calls-a
responses-api-a gemini-a otel-parts-a message-array-a zstd-a echo-text-a echo-ids-a echo-chat-a
sglang-log-a predict-label-a""".split()  # noqa: SIM905
SELECTED = {
    "nested-records-a": "Inspect",
    "otlp-spans-a": "OTLP",
    "message-lines-a": "a message on each line",
    "openhands-events-a": "OpenHands",
    "litellm-spend-a": "LiteLLM",
    "lm-eval-a": "lm-evaluation-harness",
    **dict.fromkeys(("sidechain-a", "split-turn-a"), "a message on each line"),
    **dict.fromkeys(("tool-reference-a", "camel-tool-call-a"), "a message on each line"),
    **dict.fromkeys(("bedrock-invoke-a", "bedrock-converse-a"), "Bedrock"),
    "gemini-cli-a": "Gemini CLI",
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


@pytest.mark.parametrize("name", NO_FLAG)
def test_a_standard_shape_needs_no_flag(read, name):
    assert read.tokens(log(name)) == read.tokens(twin(name))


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


def test_a_column_with_a_suffix_is_a_rival(read):
    with pytest.raises(ReplayError, match="'answer' or 'generated_response_zero_shot': choose"):
        read(log("suffixed-column-a"))
    named = FieldNames(response="generated_response_zero_shot")
    assert read(log("suffixed-column-a"), fields=named) == read(twin("suffixed-column-a"))


@pytest.mark.parametrize(
    ("field", "rival"),
    [
        *(
            ("answer", one)
            for one in ("response_gpt-4o", "Output (Llama 3)", "ragAnswer", "few_shot")
        ),
        *(("output", one) for one in ("response_v2", "predict", "GPT4", "prediction_ft")),
        *(("response", one) for one in ("response_finetuned", "model_output_t0.7")),
        ("predict", "generated_cot"),
    ],
)
def test_a_name_may_hold_a_model_or_a_setting_anywhere(read, field, rival):
    records = [{"question": "p", field: "gold", rival: "what the model wrote"}]
    for spelled in (as_jsonl(records), as_csv(records)):
        with pytest.raises(ReplayError, match=re.escape(f"'{field}' or '{rival}': choose")):
            read(spelled)


def test_a_fact_about_the_response_is_no_rival(read):
    names = "generated_at answer_explanation gpt4_judgement few_shot_prompt response_format_v2"
    record = dict.fromkeys(names.split(), "some words that are no response")
    record |= {"response_model": "meta-llama/Llama-3.1-8B-Instruct", "output_tokens": 7}
    assert read(as_jsonl([{"question": "p", "answer": "r"} | record])) == [
        (chatml(("user", "p")), "r")
    ]


@pytest.mark.parametrize("name", ["predict", "Prediction", "pred"])
def test_a_prediction_is_the_response_if_nothing_else_is(read, name):
    records = [{"label": "gold", "input": "p", name: "r"}]
    assert read(as_jsonl(records)) == read(as_csv(records)) == [(chatml(("user", "p")), "r")]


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
CONVERSE = {"system": [{"text": "s"}, {"cachePoint": {"type": "default"}}], "messages": USER}
CONVERSE_BLOCKS = [
    {"reasoningContent": {"reasoningText": {"text": "hm", "signature": "z"}}},
    {"text": "ab"},
    {"toolUse": {"toolUseId": "1", "name": "f", "input": {"x": 1}}},
]
CONVERSE_EVENTS = [
    {"messageStart": {"role": "assistant"}},
    *(
        {f"contentBlock{kind.title()}": {"contentBlockIndex": index, kind: part}}
        for index, kind, part in [
            (0, "delta", {"reasoningContent": {"text": "hm"}}),
            (1, "delta", {"text": "a"}),
            (1, "delta", {"text": "b"}),
            (2, "start", {"toolUse": {"toolUseId": "1", "name": "f"}}),
            (2, "delta", {"toolUse": {"input": '{"x"'}}),
            (2, "delta", {"toolUse": {"input": ": 1}"}}),
        ]
    ),
    {"messageStop": {"stopReason": "tool_use"}},
]
KEBAB_CALL = {"type": "tool-call", "toolCallId": "1", "toolName": "f", "input": {"x": 1}}
ONE_CALL = {
    "Converse": [
        {
            "request": CONVERSE,
            "response": {"output": {"message": message("assistant", CONVERSE_BLOCKS)}},
        }
    ],
    "Converse, streamed": [{"request": CONVERSE, "response": CONVERSE_EVENTS}],
    "types in kebab case": [
        {"system": "s", "messages": [*USER, message("assistant", [*BLOCKS[:2], KEBAB_CALL])]}
    ],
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


def invocation(request, response, **output):
    return {"input": {"inputBodyJson": request}, "output": {"outputBodyJson": response, **output}}


def test_bedrocks_line_reads_text_models_and_streams_and_names_a_body_that_is_elsewhere(read):
    named = line_in_the_docs("Bedrock")
    records = [
        invocation({"prompt": "p"}, {"generation": "ab"}),
        invocation({"prompt": "p"}, [{"completion": "a"}, {"completion": "b"}]),
        invocation({"prompt": "p"}, {"outputs": [{"text": "ab"}]}),
        invocation({"inputText": "p"}, {"results": [{"outputText": "ab"}]}),
        invocation({"inputText": "p"}, {"embedding": [0.5]}),
        {"errorCode": "ThrottlingException"},
    ]
    assert read(as_jsonl(records), fields=named) == [("p", "ab")] * 4
    assert read.log.unanswered_records == 2
    streamed = as_jsonl([invocation(CONVERSE, CONVERSE_EVENTS)])
    assert read(streamed, fields=named) == read(as_jsonl(ONE_CALL["Converse"]))
    with pytest.raises(ReplayError, match="its body is in S3"):
        read(as_jsonl([invocation(CONVERSE, None, outputBodyS3Path="s3://a")]), fields=named)


def test_gemini_clis_line_reads_a_session_that_was_saved_line_by_line(read):
    asked, called, answered = json.loads(log("gemini-cli-a"))["messages"]
    asked["content"], called["id"] = [{"text": asked["content"]}], "m"
    notice = {"type": "info", "content": "An update is ready."}
    lines = [
        {"sessionId": "s"},
        asked,
        notice,
        called | {"toolCalls": None},
        called,
        called,
        answered,
    ]
    assert read(as_jsonl(lines), fields=line_in_the_docs("Gemini CLI")) == read(
        twin("gemini-cli-a")
    )


def finished(request, output, **others):
    return {"event": "request.finished", "obj": request, "out": output, **others}


def test_sglangs_log_may_have_timestamps_other_events_and_text_alone(read):
    aborted = {"finish_reason": {"type": "abort"}}
    records = [
        {"event": "request.received.openai", "obj": {"messages": USER}},
        {"event": "scheduler.status", "running_rids": []},
        finished({"input_ids": [0]}, {"output_ids": [1]}, rid="HEALTH_CHECK_1"),
        finished({"text": "p", "input_ids": None}, {"text": "r", "output_ids": [1]}),
        finished({"text": "p", "input_ids": [1]}, {"text": "r"}),
        finished(
            {"input_ids": [112]}, {"output_ids": [112, 114], "meta_info": {"completion_tokens": 1}}
        ),
        finished({"text": "p"}, {"embedding": [0.5]}),
        finished({"text": "p"}, {"text": "r", "meta_info": aborted}),
    ]
    for prefix in ("", "[2026-03-04 05:06:07] "):
        assert read("".join(prefix + as_jsonl([one]) for one in records)) == [("p", "r")] * 3
        assert read.log.unanswered_records == 2


def test_a_text_that_the_logger_cut_is_refused_however_it_is_read(read):
    select = "select(.out) | {prompt: .obj.text, response: .out.text}"
    for named in (FieldNames(), FieldNames(("obj.text",), "out.text"), FieldNames(select=select)):
        with pytest.raises(ReplayError, match=r"log:2: .*cut the middle.*level 3"):
            read(log("sglang-cut-a"), fields=named)
    assert read(twin("sglang-cut-a"))
    last_chunk = {"output_ids": [1], "meta_info": {"completion_tokens": 9}}
    for record, cause in [
        (finished({"input_ids": [*[1] * 1024, "...", *[1] * 1024]}, {"text": "r"}), "level 3"),
        (finished({"rid": "a"}, {"meta_info": {}}), "holds no text.*level 3"),
        (finished({"text": "p", "stream": True}, last_chunk), "last 1 of its 9"),
        ({"prompt": "p", "response": "a... (litellm_truncated skipped 9 chars) ...b"}, "LiteLLM"),
    ]:
        with pytest.raises(ReplayError, match=cause):
            read(as_jsonl([record]))
    assert read(as_jsonl([{"prompt": "p", "response": "a" * 1024 + "..." + "b" * 1025}]))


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
