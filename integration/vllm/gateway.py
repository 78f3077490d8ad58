"""Take each request's namespace from a gateway's header. Use `vllm serve --middleware`.

The namespace goes to the engine as bytes, which JSON cannot express. So a caller cannot forge one,
even on a server that lacks the middleware.
"""

import copy
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, Final

from ngramd.integration.core.engine import VOUCHED_KEY
from ngramd.integration.core.gateway import Headers, vouch_for_namespace
from ngramd.integration.vllm.engine import logger
from ngramd.integration.vllm.generations import METHOD, V1_CLASS
from ngramd.integration.vllm.middleware import Message, Receive, Send

# A task inherits these from the one that started it, so streams and background responses have them.
_headers: Final[ContextVar[Headers]] = ContextVar("ngramd_headers", default=())


class NamespaceMiddleware:
    """This reads no body and refuses no request, so health checks and metrics need no header."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            try:
                _vouch_for_requests(scope["app"].state)
            except (AttributeError, ValueError) as error:
                # Uvicorn would take an exception for a lack of lifespan support, and serve anyway.
                message = f"ngramd's NamespaceMiddleware cannot start: {error}"
                await receive()
                return await send({"type": "lifespan.startup.failed", "message": message})
        token = _headers.set(tuple(scope.get("headers", ())))
        try:
            await self._app(scope, receive, send)
        finally:
            _headers.reset(token)


def _vouch_for_requests(state: Any) -> None:
    """Wrap the one call through which this API server sends requests to the engine."""
    name = _find_header_name(state.vllm_config)
    core_client = state.engine_client.engine_core
    add_request = core_client.add_request_async

    async def add_with_namespace(request: Any) -> Any:
        if request.sampling_params is not None:
            params = copy.copy(request.sampling_params)  # Requests may share theirs.
            namespace = vouch_for_namespace(_headers.get(), name, logger)
            params.extra_args = {**(params.extra_args or {}), VOUCHED_KEY: namespace.encode()}
            request.sampling_params = params
        return await add_request(request)

    core_client.add_request_async = add_with_namespace


def _find_header_name(vllm_config: Any) -> str:
    speculative = vllm_config.speculative_config
    if getattr(speculative, "model", None) == V1_CLASS:
        options = vllm_config.additional_config.get(METHOD)
    else:
        options = getattr(speculative, "speculator_options", None)
    if not (name := (options or {}).get("namespace_header")):
        raise ValueError(
            "the engine lacks ngramd's option namespace_header. Use the flags that "
            "`ngramd vllm-config --namespace-header NAME` prints."
        )
    return str(name)
