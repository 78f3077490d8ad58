"""Find a record's fields, by the usual names or by those that the user gave."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from ngramd.cli.logs.values import as_json, embedded

FIELDS_HINT: Final = "Name them with --prompt-field and --response-field, or use --select"


@functools.lru_cache(maxsize=1024, typed=True)
def plain_name(name: object) -> str:
    """Normalise a name, so that "Prompt token-ids" and "promptTokenIds" are the same."""
    return re.sub(r"[\s_-]+", "", str(name)).lower()


def names_in(text: str) -> tuple[str, ...]:
    return tuple(map(plain_name, text.split()))


PROMPT: Final = names_in(
    "prompt question instruction input inputs query problem user human request request_body "
    "user_prompt user_message user_input prompt_text input_text gen_ai.input.messages"
)
REFERENCE: Final = names_in("answer target targets solution")  # People often wrote these.
RESPONSE: Final = REFERENCE + names_in(
    "response completion output outputs reply assistant generation generated_text chosen "
    "response_body model_response model_output response_text output_text gen_ai.output.messages"
)
MESSAGES: Final = names_in("messages conversations conversation chat dialog dialogue")
PROMPT_IDS: Final = names_in("prompt_token_ids prompt_ids input_token_ids input_ids")
RESPONSE_IDS: Final = names_in(
    "response_token_ids response_ids output_token_ids output_ids completion_token_ids "
    "completion_ids generated_token_ids generated_ids token_ids"
)
_SAMPLES: Final = names_in("responses completions generations")
_PREDICTIONS: Final = names_in("predict prediction predictions pred")
# Beside a reference answer, a field with a name like these makes the response ambiguous.
_LIKE_RESPONSE: Final = re.compile(
    r"(?!num|max|expected|gold|ref).*(response|resp|completion|output|generation|prediction|pred)s?"
    r"\d*|(model|llm|generated|predicted).*(answer|solution|text|cot)s?|replies|rollouts"
    r"|gen|generated"
)
# These make any response field ambiguous, since a data set's "output" may be its reference.
_MODELS_OWN: Final = re.compile(
    r"(prediction|predict|pred|result)s?|gen|generated|resps|responses|completions|generations"
    r"|(model|llm|generated|predicted).*(answer|solution|response|output|text|cot)s?"
)
_GRADE_CHARS_MAX: Final = 16
# These match the words of a longer name, such as "generated_response_zero_shot" or "answerGpt4".
_WORD: Final = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OUTPUT_WORD: Final = re.compile(r"(response|resp|completion|output|reply|answer|solution)s?")
_MODEL_WORD: Final = re.compile(
    r"generat(ed|ions?)|pred(s|ict|icted|ictions?)?|hypothesis|(zero|few)?shot|(fine)?tuned"
    r"|(chat)?gpt|llama|claude|gemini|gemma|m[ia][sx]tral|qwen|deepseek|phi"
)
# With one of these, a field is an input, a reference, a judgement or a fact about the response.
_OTHER_WORD: Final = re.compile(
    r"(prompt|input|question|query|instruction|context|system|template|tool|test|choice|option"
    r"|ref|reference|gold|golden|expected|truth|true|correct|incorrect|wrong|best|human|rejected"
    r"|judge|judge?ment|grade|grader|critique|feedback|score|explanation|rationale|extracted|parsed"
    r"|short|alias|aliase|id|at|by|time|date|type|format|status|reason|error|config|param|path)s?"
)


@functools.lru_cache(maxsize=1024, typed=True)
def _read_name(name: object) -> tuple[bool, bool]:
    """Return whether a field's name speaks of an output, and whether of a model's."""
    words = [word.lower() for word in _WORD.findall(str(name))]
    if plain_name(name) in RESPONSE or any(map(_OTHER_WORD.fullmatch, words)):
        return False, False
    names_output = any(map(_OUTPUT_WORD.fullmatch, words))
    names_writer = names_output and not {"model", "llm", "gen"}.isdisjoint(words)
    return names_output, names_writer or any(map(_MODEL_WORD.fullmatch, words))


class Fields:
    """A view of an object's fields that ignores case and separators, and treats null as absent."""

    def __init__(self, record: Any) -> None:
        self.record: Mapping[Any, Any] = record if isinstance(record, dict) else {}
        self._keys: dict[str, list[Any]] = {}
        for key in self.record:
            self._keys.setdefault(plain_name(key), []).append(key)

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._keys

    def __getitem__(self, name: str) -> Any:
        keys = self._keys.get(plain_name(name), [])
        values = [self.record[key] for key in keys if self.record[key] is not None]
        if any(value != values[0] for value in values):
            raise ValueError(f"there are {len(values)} fields called {name!r}: rename all but one")
        return values[0] if values else None

    def has_any(self, names: Sequence[str]) -> bool:
        return not self._keys.keys().isdisjoint(names)

    def first(self, *names: str) -> Any:
        return next((self[name] for name in names if self[name] is not None), None)

    def only(self, names: Sequence[str], flag: str) -> Any:
        """Return the value of the one field among `names`. If several differ, ask for `flag`."""
        found = [name for name in names if name in self._keys]
        if any(self[name] != self[found[0]] for name in found):
            listed = " or ".join(repr(self._keys[name][0]) for name in found)
            raise ValueError(f"it could be {listed}: choose with {flag}")
        return self[found[0]] if found else None

    def response_names(self) -> list[str]:
        """Return the names of the fields that could be the response."""
        found = [name for name in RESPONSE if name in self._keys]
        if "response" in found:
            rivals = (name for name in found if name not in REFERENCE and self._has_words(name))
            found = ["response", *rivals]
        if not found:
            found = [name for name in _SAMPLES if name in self._keys]
            if found or not self.has_any(PROMPT):
                return found
            # An object is the option of that name in OpenAI's API.
            named = (name for name in _PREDICTIONS if name in self._keys)
            if not (found := [name for name in named if not isinstance(self[name], dict)][:1]):
                return []
        if set(found) <= set(REFERENCE):
            found += filter(self._has_words, filter(_LIKE_RESPONSE.fullmatch, self._keys))
        own = filter(_MODELS_OWN.fullmatch, self._keys)
        found += [name for name in own if self[found[0]] and self._rivals(name, found[0])]
        found += [name for name in self._keys if self._is_variant(name, found[0])]
        return list(dict.fromkeys(found))

    def at(self, path: str) -> Any:
        """Return a field that the user named. Dots in `path` lead into objects and lists."""
        if path in self:
            return self[path]
        value: Any = self.record
        for step in path.split("."):
            if step in (inner := Fields(value := embedded(value))):
                value = inner[step]
            elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            elif value is not None:
                raise ValueError(f"there is no field {path!r}; the record has {self.describe()}")
        return value

    def describe(self) -> str:
        return ", ".join(repr(key)[:40] for key in list(self.record)[:16]) or "no fields"

    def _rivals(self, name: str, other: str) -> bool:
        """Return whether the field `name` could be the response in place of `other`.

        A short text is a grade or an extract, and an object is a call's option or its body.
        """
        text, others = as_json(self[name]), as_json(self[other])
        has_object = any(one.lstrip('["').startswith("{") for one in (text, others))
        return not has_object and len(text) > max(_GRADE_CHARS_MAX, len(others) // 2)

    def _is_variant(self, name: str, other: str) -> bool:
        """Return whether `name` is a rival of `other` that is named for a model or a setting."""
        names_output, names_model = _read_name(self._keys[name][0])
        may_be_reference = other in (*REFERENCE, "output")
        if name == other or not (names_model or (names_output and may_be_reference)):
            return False
        value = self[name]
        text = value[0] if isinstance(value, list) and value else value
        if not isinstance(text, str) or (text.isascii() and len(text.split(maxsplit=2)) < 3):
            return False
        return other in REFERENCE or (bool(self[other]) and self._rivals(name, other))

    def _has_words(self, name: str) -> bool:
        return bool(self[name]) and not re.fullmatch(r"(?i)[-.\d]+|true|false", str(self[name]))


@dataclass(frozen=True)
class FieldNames:
    """The fields that the user named with flags. The others are guessed."""

    prompt: tuple[str, ...] = ()  # Several are joined.
    response: str | None = None
    messages: str | None = None
    select: str | None = None  # A jq program that each record goes through first.

    def __post_init__(self) -> None:
        if self.prompt and self.messages:
            raise ValueError("--prompt-field and --messages-field both name the prompt: give one")

    @property
    def given(self) -> list[str]:
        return [name for name in (*self.prompt, self.response, self.messages) if name]

    def are_among(self, columns: list[str]) -> bool:
        """Return whether a table with these columns is a log."""
        fields = Fields(dict.fromkeys(columns, "text"))
        if self.select:
            return any(word in fields for word in re.findall(r'\."?(\w[\w ]*)', self.select))
        if not all(name in fields or name.partition(".")[0] in fields for name in self.given):
            return False
        is_batch = "custom_id" in fields and fields.has_any(("body", "response"))
        has_prompt = self.prompt or fields.has_any(PROMPT + PROMPT_IDS)
        has_response = self.response or fields.response_names() or fields.has_any(RESPONSE_IDS)
        return bool(
            self.messages or fields.has_any(MESSAGES) or is_batch or (has_prompt and has_response)
        )

    def describe(self) -> str:
        named = f", and the column(s) {', '.join(map(repr, self.given))}" * bool(self.given)
        return f"columns for a prompt and a response, or for messages{named}"
