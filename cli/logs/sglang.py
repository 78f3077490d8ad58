"""Parse the events that SGLang writes with `--log-requests-format json`."""

from typing import Any, Final

from ngramd.cli.logs.fields import Fields
from ngramd.cli.logs.records import Completion, Exchange
from ngramd.cli.logs.values import SGLANG_LEVEL_HINT, as_ids, as_text, check_uncut

_FINISHED: Final = "request.finished"


def is_finished_request(fields: Fields) -> bool:
    return "obj" in fields and "out" in fields and fields["event"] in (_FINISHED, None)


def is_other_event(value: Any) -> bool:
    """Return whether this event adds no traffic. A finished request's event repeats its prompt."""
    event = str(value.get("event")) if isinstance(value, dict) else ""
    if event == _FINISHED:
        return str(value.get("rid")).startswith("HEALTH_CHECK")
    return event == "scheduler.status" or (event.startswith("request.received") and "obj" in value)


def parse_finished_request(fields: Fields) -> list[Exchange]:
    request, output = Fields(fields["obj"]), Fields(fields["out"])
    meta = Fields(output["meta_info"])
    if "embedding" in output or Fields(meta["finish_reason"])["type"] == "abort":
        return []
    prompt, prompt_ids = request["text"], request["input_ids"]
    text, ids, count = output["text"], output["output_ids"], meta["completion_tokens"]
    if not (prompt or prompt_ids) or (text is None and ids is None):
        raise ValueError(f"it holds no text. {SGLANG_LEVEL_HINT}")
    prompt, text = as_text(prompt, "the prompt"), as_text(text, "the response")
    check_uncut(prompt, text)
    ids = as_ids(ids, "response")
    if ids and type(count) is int:
        if request["stream"] and len(ids) < count - 1:
            raise ValueError(
                f"only the last {len(ids)} of its {count} streamed tokens were logged. Run SGLang "
                "without incremental streaming output"
            )
        ids = ids[max(len(ids) - count, 0) :]  # Some releases put the prompt's end before them.
    # Ids are used only in pairs if there is a choice, since --tokenizer may not be the engine's.
    has_ids = bool(prompt_ids and ids)
    return [
        Completion(
            as_ids(prompt_ids, "prompt") if has_ids or not prompt else prompt,
            ids if has_ids or not text else text,
        )
    ]
