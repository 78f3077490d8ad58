"""Find a record's fields, by the usual names or by those that the user gave."""

import functools
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from ngramd.integration.replay.logs.json_text import embedded_or_text

FIELDS_HINT: Final = "Name the fields with --prompt-field and --response-field, or --messages-field"


@functools.lru_cache(maxsize=1024, typed=True)
def plain_name(name: object) -> str:
    """The same for "Prompt token-ids", "promptTokenIds" and "prompt_token_ids"."""
    return re.sub(r"[\s_-]+", "", str(name)).lower()


def _names(text: str) -> tuple[str, ...]:
    return tuple(map(plain_name, text.split()))


# The first name of each kind is sure. Two of the others in one record are ambiguous.
PROMPT: Final = _names(
    "prompt question instruction input inputs query problem user human request request_body "
    "user_prompt user_message user_input prompt_text input_text"
)
RESPONSE: Final = _names(
    "response completion answer output outputs reply assistant generation generated_text target "
    "targets solution chosen response_body model_response model_output response_text output_text"
)
MESSAGES: Final = _names("messages conversations conversation chat dialog dialogue")
PROMPT_IDS: Final = _names("prompt_token_ids prompt_ids input_token_ids input_ids")
RESPONSE_IDS: Final = _names(
    "response_token_ids response_ids output_token_ids output_ids completion_token_ids "
    "completion_ids generated_token_ids token_ids"
)
SYSTEM: Final = _names("system system_prompt system_message")


class Fields:
    """An object's fields, whatever their letter case. A null one reads as one that is absent."""

    def __init__(self, record: Mapping[Any, Any]) -> None:
        self._record = record
        self._keys: dict[str, list[Any]] = {}
        for key in record:
            self._keys.setdefault(plain_name(key), []).append(key)

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._keys

    def __getitem__(self, name: str) -> Any:
        keys = self._keys.get(plain_name(name), [])
        values = [self._record[key] for key in keys if self._record[key] is not None]
        if any(value != values[0] for value in values):
            raise ValueError(f"there are {len(values)} fields called {name!r}: rename all but one")
        return values[0] if values else None

    def has_any(self, names: Sequence[str]) -> bool:
        return not self._keys.keys().isdisjoint(names)

    def first(self, names: Sequence[str]) -> Any:
        values = (self[name] for name in names if name in self._keys)
        return next((value for value in values if value is not None), None)

    def only(self, names: Sequence[str], flag: str) -> Any:
        """The field with the first of `names`, or else the only one with any of them."""
        found = [name for name in names if name in self._keys]
        if len(found) > 1 and found[0] != names[0]:
            listed = " or ".join(repr(self._keys[name][0]) for name in found)
            raise ValueError(f"it could be {listed}: choose with {flag}")
        return self[found[0]] if found else None

    def at(self, path: str) -> Any:
        """A field that the user named. Dots lead into objects and lists."""
        if path in self:
            return self[path]
        value: Any = self._record
        for step in path.split("."):
            value = embedded_or_text(value)
            if isinstance(value, dict) and step in (inner := Fields(value)):
                value = inner[step]
            elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            elif value is not None:
                raise ValueError(f"there is no field {path!r}; the record has {self.describe()}")
        return value

    def describe(self) -> str:
        quoting = reprlib.Repr()
        quoting.maxlist = 12
        return quoting.repr(list(self._record))[1:-1] or "no fields"


@dataclass(frozen=True)
class FieldNames:
    """The fields that the user named. The others are guessed."""

    prompt: tuple[str, ...] = ()  # Several are joined.
    response: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        if self.prompt and self.messages:
            raise ValueError("--prompt-field and --messages-field both name the prompt: give one")

    @property
    def given(self) -> list[str]:
        return [name for name in (*self.prompt, self.response, self.messages) if name]

    def are_among(self, columns: list[str]) -> bool:
        """Whether a table with these columns is a log."""
        fields = Fields(dict.fromkeys(columns))
        if not all(name in fields or name.partition(".")[0] in fields for name in self.given):
            return False
        if self.messages or fields.has_any(MESSAGES):
            return True
        if "custom_id" in fields and ("body" in fields or "response" in fields):
            return True
        has_prompt = bool(self.prompt) or fields.has_any(PROMPT + PROMPT_IDS)
        return has_prompt and (bool(self.response) or fields.has_any(RESPONSE + RESPONSE_IDS))

    def describe(self) -> str:
        if self.given:
            return f"a prompt and a response, and the column(s) {', '.join(map(repr, self.given))}"
        return "columns for a prompt and a response, or for messages"
