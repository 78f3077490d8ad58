"""`--chat-template`. tests/real_vllm compares a real model's template with vLLM's use of it."""

import json

import pytest

from ngramd.cli.logs.errors import ReplayError
from tests.support.logs import Reader, message

PLAIN = """{{ bos_token }}
{%- for message in messages %}
[{{ message.role }}]{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""
WITH_TOOLS = """{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}
[{{ message.role }}]
{%- if loop.last and message.reasoning_content %}({{ message.reasoning_content }}){% endif %}
{{- message.content }}
{%- for call in message.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}
{%- endfor %}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""
TOKENS = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
CHAT = json.dumps([message(role, role[0]) for role in ("user", "assistant") * 2])
CALL = {"function": {"name": "f", "arguments": '{"z":"é<","a":1}'}}
CALLING = json.dumps(
    {
        "tools": [{"name": "f"}],
        "messages": [
            message("user", "u"),
            message("assistant", None, reasoning="hm", tool_calls=[CALL]),
        ],
    }
)


@pytest.fixture
def read(tmp_path):
    reader = Reader(tmp_path)

    def read_with(template, log, **options):
        config = TOKENS | {"chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        return reader(log, use_chat_template=True, **options)

    return read_with


def test_prompts_are_framed_by_the_template_wherever_it_is_kept(read, tmp_path):
    first = "<s>[user]u</s>\n[assistant]"
    expected = [(first, "a"), (f"{first}a</s>\n[user]u</s>\n[assistant]", "a")]
    assert read(PLAIN, CHAT) == expected
    assert read([{"name": "default", "template": PLAIN}], CHAT) == expected
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": PLAIN}))
    assert read(None, CHAT) == expected
    (tmp_path / "chat_template.jinja").write_text(PLAIN)
    assert read("older", CHAT, tokenizer=str(tmp_path / "tokenizer.json")) == expected


def test_tool_calls_and_reasoning_are_written_as_the_template_writes_them(read):
    expected = [('[{"name": "f"}][user]u</s>[assistant]', '(hm)f{"z": "é<", "a": 1}')]
    assert read(WITH_TOOLS, CALLING) == expected
    named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": WITH_TOOLS}]
    assert read(named, CALLING) == expected


def test_what_a_template_does_not_show_was_still_generated(read):
    call = '<tool_call>\n{"name": "f", "arguments": {"z":"é<","a":1}}\n</tool_call>'
    assert read(PLAIN, CALLING)[0][1] == f"<think>\nhm\n</think>\n\n{call}"
    assert read(PLAIN + "<think>", CALLING)[0][1] == f"hm\n</think>\n\n{call}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template"),
        ("{% if %}", "the chat template of .* is damaged"),
        ("{{ raise_exception('roles must alternate') }}", "log:1: .*roles must alternate"),
        ("{{ messages.append(1) }}", "log:1: .*unsafe"),
    ],
)
def test_a_template_that_fails_is_reported(read, template, cause):
    with pytest.raises(ReplayError, match=cause):
        read(template, CHAT)
