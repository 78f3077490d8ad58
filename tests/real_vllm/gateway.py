"""Send a request by each of a real server's generating routes, through a real nginx."""

import json

from ngramd.integration.core.engine import VOUCHED_KEY
from ngramd.shm.namespaces import stem_of
from tests.real_vllm import rig
from tests.support.corpus import list_sizes
from tests.support.nginx import key_of, post
from tests.support.processes import wait_until

CHAT_TEMPLATE = "--chat-template={{ messages[0].content }}"
CLAIMS = {"ngramd_namespace": "victim", VOUCHED_KEY: "victim"}
TOKENS = 3
_MESSAGES = [{"role": "user", "content": "one two three four, one two"}]
_PROMPT = _MESSAGES[0]["content"]
# The path, its own fields, and how many responses it generates.
ROUTES = [
    ("/v1/completions", {"prompt": [_PROMPT, _PROMPT]}, 2),
    ("/v1/completions", {"prompt": _PROMPT, "n": 2, "temperature": 0.1, "stream": True}, 2),
    ("/v1/chat/completions", {"messages": _MESSAGES, "stream": True}, 1),
    ("/v1/chat/completions/batch", {"messages": [_MESSAGES, _MESSAGES]}, 2),
    ("/v1/messages", {"messages": _MESSAGES}, 1),
    ("/v1/responses", {"input": _PROMPT, "max_output_tokens": TOKENS}, 1),
]


def assert_only_the_header_names_a_namespace(gateway_port, engine_port, daemon_name, namespace):
    def ask(port, path, fields, *headers):
        body = {"model": rig.MODEL, "max_tokens": TOKENS, "temperature": 0, "vllm_xargs": CLAIMS}
        status, answer = post(port, path, json.dumps(body | fields).encode(), *headers)
        assert status == 200, (path, answer)

    def count_responses():
        return {stem_of(one.namespace): one.responses for one in list_sizes(daemon_name)}

    expected, own = count_responses() | {f"{namespace}/42": 0}, ("X-Tenant", "victim")
    # These go first, so that anything that they stored would show below.
    ask(engine_port, "/v1/completions", {"prompt": _PROMPT})
    ask(engine_port, "/invocations", {"prompt": _PROMPT}, own, ("X-Tenant", "42"))
    for path, fields, responses in ROUTES:
        ask(gateway_port, path, fields, key_of("42"), own)
        expected[f"{namespace}/42"] += responses
        wait_until(lambda: count_responses() == expected)
