"""Find who sent a logged request, so that a log of several users is not taken for one user's."""

from collections.abc import Iterator
from typing import Any, Final

from ngramd.cli.logs import fields as usual
from ngramd.cli.logs.fields import FieldNames, Fields, names_in, plain_name
from ngramd.cli.logs.messages import is_conversation
from ngramd.cli.logs.records import Record
from ngramd.cli.logs.values import embedded

_SECRETS: Final = names_in(
    "api_key api_key_id api_key_hash key_id user_api_key user_api_key_hash x-api-key "
    "authorization cache_salt extra_key"
)
_USERS: Final = _SECRETS + names_in(
    "user user_id user.id user_name user_email end_user end_user_id enduser.id safety_identifier "
    "tenant tenant_id customer customer_id account_id org_id organization organization_id team_id "
    "workspace_id hashed_ip user_api_key_user_id user_api_key_team_id user_api_key_end_user_id "
    "ngramd_namespace"
)
# Only these objects are searched, since a message or a tool's arguments may name other users.
_ENVELOPES: Final = names_in(
    "request request_body proxy_server_request body params extra_body headers metadata meta "
    "attributes vllm_xargs obj sampling_params custom_params"
)
_PROMPTS: Final = tuple(
    name for name in (*usual.PROMPT, *usual.PROMPT_IDS, "messages", "contents") if name != "user"
)
_DEPTH_MAX: Final = 4


class Users:
    """The users of one log. An API key or a cache salt is known by a number, never by its text."""

    def __init__(self, names: FieldNames) -> None:
        self._text_fields = set(map(plain_name, names.given))
        self._has_named_prompt = bool(names.prompt or names.messages)
        self._secrets: dict[str, int] = {}
        self.fields: set[str] = set()  # The paths at which a user was found.

    def find(self, record: Record) -> str | None:
        """Return a name made of all of the record's user, tenant and key fields, or None."""
        for value in (record.value, record.source):
            first = value[0] if isinstance(value, list) and value else value
            if found := sorted(self._search(Fields(first), ())):
                self.fields.update(path for path, _ in found)
                return " ".join(dict.fromkeys(self.name_of(*one) for one in found))
        return None

    def name_of(self, path: str, text: str) -> str:
        """Return the name to show for a user whose field at `path` holds `text`."""
        if plain_name(path.rpartition(".")[2]) not in _SECRETS:
            return text
        return f"key {self._secrets.setdefault(text, len(self._secrets) + 1)}"

    def _search(self, fields: Fields, steps: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        for key, value in fields.record.items():
            name = plain_name(key)
            if name in _ENVELOPES and len(steps) < _DEPTH_MAX:
                yield from self._search(Fields(embedded(value)), (*steps, key))
            elif name in _USERS and (text := _as_name(value)):
                path = ".".join((*steps, key))
                is_prompt = path.lower() == "user" and not self._has_other_prompt(fields)
                if not is_prompt and plain_name(path) not in self._text_fields:
                    yield path, text

    def _has_other_prompt(self, fields: Fields) -> bool:
        chats = (value for key, value in fields.record.items() if plain_name(key) in usual.MESSAGES)
        has_chat = any(is_conversation(embedded(value)) for value in chats)
        return self._has_named_prompt or has_chat or fields.has_any(_PROMPTS)


def _as_name(value: Any) -> str:
    if isinstance(value, dict):
        value = next((value[key] for key in ("id", "email", "name") if value.get(key)), None)
    is_name = type(value) in (str, int, float) and value == value  # An empty cell may be NaN.
    return str(value) if is_name else ""
