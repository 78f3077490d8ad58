"""Parse a prompt and a response that are logged as token ids."""

import re
from typing import Any, Final

from ngramd.integration.replay.logs.exchanges import Completion
from ngramd.integration.replay.logs.messages import as_list
from ngramd.shm.arguments import as_token_list, check_history_len
from ngramd.shm.limits import TOKEN_MAX, TOKEN_MIN

_BARE_IDS: Final = re.compile(r"\[?[-0-9\s]*\]?")  # With no commas, as numpy prints them.


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) in (int, float) for item in value[:1])


def parse_id_pair(prompt: Any, response: Any) -> Completion:
    response_ids = parse_ids(response, "response")
    if min(response_ids, default=0) < 0:
        raise ValueError(f"the response holds a negative id, {min(response_ids)}")
    return Completion(parse_ids(prompt, "prompt"), response_ids)


def parse_ids(value: Any, what: str) -> list[int]:
    if isinstance(value, str) and _BARE_IDS.fullmatch(value):
        value = f"[{','.join(value.strip('[]').split())}]"
    ids = as_list(value, f"the {what}'s token ids")
    check_history_len(len(ids), f"the {what}")
    if set(map(type, ids)) == {int} and min(ids) >= TOKEN_MIN and max(ids) <= TOKEN_MAX:
        return ids
    return as_token_list(ids, what)  # Slower, but it names the id that is wrong.
