"""OpenAI's `prediction` field. tests/real_vllm sends it to a real server."""

import asyncio
import json

import pytest

from ngramd.integration import PredictionMiddleware
from ngramd.integration.vllm import middleware

TEXT = {"type": "content", "content": "é\n"}
PARTS = {"type": "content", "content": [{"type": "text", "text": text} for text in "é\n"]}
GONE = {"type": "http.disconnect"}


def post(body, path="/v1/chat/completions", ending=()):
    """Return the body that reached the application, and what was answered in its place."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    chunks = [body[at : at + 7] for at in range(0, len(body), 7)]
    messages = [{"type": "http.request", "body": chunk, "more_body": True} for chunk in chunks]
    messages += ending or [{"type": "http.request"}, GONE]
    received, answered = [], []

    async def receive():
        return messages.pop(0)

    async def send(message):
        answered.append(message)

    async def application(scope, receive, send):
        while (message := await receive()) != GONE:
            received.append(message.get("body", b""))
        if answered:
            await send({"type": "http.response.start", "status": 499})  # Must not get out.
        else:
            assert scope["headers"] == [(b"content-length", b"%d" % sum(map(len, received)))]

    headers = [(b"content-length", b"%d" % len(body))]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
    asyncio.run(PredictionMiddleware(application)(scope, receive, send))
    return b"".join(received), answered


@pytest.mark.parametrize("prediction", [TEXT, PARTS])
@pytest.mark.parametrize("extras", [None, {"ngramd_namespace": "ada"}])
def test_it_becomes_ngramd_prediction_and_the_rest_stays(prediction, extras):
    body, answered = post({"seed": 2**63 - 1, "prediction": prediction, "vllm_xargs": extras})
    expected = {"seed": 2**63 - 1, "vllm_xargs": (extras or {}) | {"ngramd_prediction": "é\n"}}
    assert (json.loads(body), answered) == (expected, [])


@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt":  "a prediction"}',
        b'{"prediction": null}',
        b'{"prediction": ',
        b'["prediction"]',
        b'{"prediction": "\xff"}',
        b'{"prediction": {}, "vllm_xargs": 7}',
        b'{"prediction": ' + b"[" * 5000,
    ],
    ids=lambda body: repr(body[:40]),
)
def test_any_other_body_reaches_vllm_byte_for_byte(body):
    assert post(body) == (body, [])


def test_so_does_one_that_is_too_large_cut_short_or_for_another_route(monkeypatch, caplog):
    body = json.dumps({"prediction": TEXT}).encode()
    assert post(body, "/v1/embeddings") == post(body, ending=[GONE]) == (body, [])
    monkeypatch.setattr(middleware, "BODY_BYTES_MAX", 10)
    assert post(body) == (body, [])
    assert "no prediction in a body of over 10 bytes" in caplog.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prediction": "text"}, "prediction must be"),
        ({"prediction": {"content": "text"}}, "prediction must be"),
        ({"prediction": {"type": "content", "content": [{"type": "image"}]}}, "text parts"),
        ({"prediction": {"type": "content", "content": "\ud800"}}, "surrogate"),
        ({"prediction": TEXT, "vllm_xargs": {"ngramd_prediction": "a"}}, "not both"),
    ],
)
def test_a_bad_one_is_refused_with_the_cause(fields, cause):
    body, (start, answer) = post(fields)
    assert (body, start["status"]) == (b"", 400)
    assert cause in json.loads(answer["body"])["error"]["message"]


def test_nothing_is_read_of_a_request_that_vllm_refuses_unread():
    answered = []

    async def receive():
        pytest.fail("the body was read")

    async def send(message):
        answered.append(message)

    async def check_api_key(_scope, _receive, send):
        await send({"status": 401})

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
    asyncio.run(PredictionMiddleware(check_api_key)(scope, receive, send))
    assert answered == [{"status": 401}]
