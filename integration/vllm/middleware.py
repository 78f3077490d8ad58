"""Pass OpenAI's `prediction`, which vLLM drops, to the drafter. Use `vllm serve --middleware`."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeAlias

from ngramd.integration.core.request_options import PREDICTION_CHARACTERS_MAX, PREDICTION_KEY
from ngramd.integration.vllm.engine import logger

Message: TypeAlias = dict[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]

BODY_BYTES_MAX: Final = 32 << 20
_FORM: Final = (
    'prediction must be {"type": "content", "content": TEXT}, or have a list of text parts'
)


class PredictionMiddleware:
    """This is plain ASGI, so that streamed responses and disconnections pass through untouched."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not scope["path"].endswith("/completions"):
            return await self._app(scope, receive, send)
        exchange = _Exchange(scope, receive, send)
        return await self._app(scope, exchange.receive, exchange.send)


class _Exchange:
    """Rewrite one request's body, but only when vLLM asks for it.

    vLLM runs every `--middleware` before it checks the API key, and reads the body afterwards.
    """

    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._unread: list[Message] | None = None
        self._is_refused = False

    async def receive(self) -> Message:
        if self._unread is None:
            self._unread = await self._rewrite_body()
        if self._is_refused:
            return {"type": "http.disconnect"}  # This makes vLLM drop the request.
        return self._unread.pop(0) if self._unread else await self._receive()

    async def send(self, message: Message) -> None:
        if not self._is_refused:
            await self._send(message)

    async def _rewrite_body(self) -> list[Message]:
        read = await _read_body(self._receive)
        if read[-1].get("more_body"):
            logger.warning("ngramd reads no prediction in a body of over %d bytes", BODY_BYTES_MAX)
        elif read[-1]["type"] == "http.request":
            try:
                body = _move_prediction(b"".join(part.get("body", b"") for part in read))
            except ValueError as error:
                self._is_refused = True
                await _refuse(self._send, str(error))
                return []
            if body:
                self._scope["headers"] = _with_length(self._scope["headers"], body)
                return [{"type": "http.request", "body": body}]
        return read


async def _read_body(receive: Receive) -> list[Message]:
    parts, size_bytes = [await receive()], 0
    while parts[-1].get("more_body"):
        size_bytes += len(parts[-1].get("body", b""))
        if size_bytes > BODY_BYTES_MAX:
            break
        parts.append(await receive())
    return parts


def _move_prediction(body: bytes) -> bytes | None:
    """Move `prediction` into `vllm_xargs`. Return None to leave the body, valid or not, to vLLM."""
    try:
        request = json.loads(body) if b"prediction" in body else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(request, dict) or request.get("prediction") is None:
        return None
    extras = {} if request.get("vllm_xargs") is None else request["vllm_xargs"]
    if not isinstance(extras, dict):
        return None
    if PREDICTION_KEY in extras:
        raise ValueError(f"give prediction or {PREDICTION_KEY}, not both")
    text = _read_text(request.pop("prediction"))[:PREDICTION_CHARACTERS_MAX]
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("prediction holds half of a surrogate pair") from None
    return json.dumps(request | {"vllm_xargs": extras | {PREDICTION_KEY: text}}).encode()


def _read_text(prediction: Any) -> str:
    match prediction:
        case {"type": "content", "content": str(text)}:
            return text
        case {"type": "content", "content": list(parts)}:
            return "".join(map(_read_part, parts))
    raise ValueError(_FORM)


def _read_part(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError(_FORM)


def _with_length(headers: Any, body: bytes) -> list[tuple[bytes, bytes]]:
    kept = [one for one in headers if one[0] not in (b"content-length", b"transfer-encoding")]
    return [*kept, (b"content-length", b"%d" % len(body))]


async def _refuse(send: Send, reason: str) -> None:
    error = {"message": reason, "type": "BadRequestError", "param": "prediction", "code": 400}
    body = json.dumps({"error": error}).encode()
    headers = _with_length([(b"content-type", b"application/json")], body)
    await send({"type": "http.response.start", "status": 400, "headers": headers})
    await send({"type": "http.response.body", "body": body})
