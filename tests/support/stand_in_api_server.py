"""An ASGI app in the place of `vllm serve`. It answers with the namespace that a request gets."""

import asyncio
import json
import logging
from types import SimpleNamespace

from benchmarks.support.stand_in_runner import new_sampling_params
from ngramd.integration import NamespaceMiddleware
from ngramd.integration.core.engine import Engine, Model
from ngramd.integration.core.options import parse_adapter_options
from ngramd.integration.core.request_options import RequestOptions
from ngramd.integration.vllm.engine import describe_sampling
from ngramd.shm.namespaces import stem_of


class StandInApiServer:
    def __init__(self, has_middleware=True, **options):
        model = Model(3, 64, None, "any", lambda: None)
        engine = Engine(logging.getLogger("engine"), model, True, 64, 1, 1, None, "any")
        self._request_options = RequestOptions(parse_adapter_options(options, {}), engine)
        self._core = SimpleNamespace(add_request_async=self._schedule)
        speculative = SimpleNamespace(speculator_options=options)
        self.state = SimpleNamespace(
            engine_client=SimpleNamespace(engine_core=self._core),
            vllm_config=SimpleNamespace(speculative_config=speculative),
        )
        self._app = NamespaceMiddleware(self._serve) if has_middleware else self._serve

    async def __call__(self, scope, receive, send):
        await self._app(scope | {"app": self}, receive, send)

    async def _serve(self, scope, receive, send):
        if scope["type"] == "lifespan":
            return
        parts = [await receive()]
        while parts[-1].get("more_body"):
            parts.append(await receive())
        extras = json.loads(b"".join(part["body"] for part in parts)).get("vllm_xargs")
        request = SimpleNamespace(sampling_params=new_sampling_params(extras))
        request.ngramd_cache_salt = None
        await asyncio.sleep(0)  # Other requests get their turn, as while vLLM tokenizes.
        namespace = await asyncio.create_task(self._core.add_request_async(request))
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": json.dumps(namespace).encode()})

    async def _schedule(self, request):
        namespace = self._request_options.choose(describe_sampling(request), 1).namespace
        return namespace and stem_of(namespace)
