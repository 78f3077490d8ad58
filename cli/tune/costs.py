"""Model what an engine's steps cost, and measure those costs on a running server."""

import json
import os
import random
import statistics
import time
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, Final
from urllib.error import HTTPError

from ngramd.cli.logs.errors import ReplayError
from ngramd.cli.output import note

ASSUMED_STEP_MS: Final = 20.0
_STEPS: Final = 24
_ROUNDS: Final = 3
_SHORT_LEN: Final = 2
_EXTRA_ROWS_MIN: Final = 7
_TIMEOUT_S: Final = 1800


@dataclass(frozen=True)
class Costs:
    concurrency: int
    verify_cost: float  # What one more token per request adds to a step, as a share of `step_ms`.
    step_ms: float = ASSUMED_STEP_MS  # The time of a step with no drafts.
    prefill_ms: float = 0.0  # The prefill time for 1,000 tokens.
    prompt_ratio: float = 0.0  # The log's uncached prompt tokens per response token.

    def steps_of(self, batch: int, drafted: int) -> float:
        """Return a step's time in units of `step_ms`. A row costs as much as a drafted token."""
        row_cost = min(self.verify_cost, 1)
        return 1 - row_cost + (row_cost * batch + self.verify_cost * drafted) / self.concurrency

    def tokens_per_second(self, tokens_per_step: float = 1, verified: float = 0) -> float:
        step_ms = self.step_ms * (1 + self.verify_cost * verified)
        token_ms = step_ms / self.concurrency / tokens_per_step
        return 1000 / (token_ms + self.prefill_ms / 1000 * self.prompt_ratio)

    def speedup(self, tokens_per_step: float, verified: float) -> float:
        return self.tokens_per_second(tokens_per_step, verified) / self.tokens_per_second()

    def flags(self) -> str:
        times = f"--step-ms {self.step_ms:.3g} --prefill-ms {self.prefill_ms:.4g}"
        return f"--concurrency {self.concurrency} --verify-cost {self.verify_cost:.3g} {times}"


def measure_costs(url: str, concurrency: int, prompt_len: int) -> Costs:
    """Measure a running server through OpenAI's completions API, with random token ids.

    A step's time is what more tokens add to the same prompts. A verified token costs about as much
    as a request with a very short context: both go through the model, and read little KV cache.
    """
    extra = max(concurrency, _EXTRA_ROWS_MIN)
    most = concurrency + extra
    note(f"timing the server with up to {most} requests at once, which it must run together")
    server = _Server(url)
    prompt_len = max(min(prompt_len, server.context_len - 2 * _STEPS), _SHORT_LEN)
    usual = _random_prompts(concurrency, prompt_len)
    few, many = (_random_prompts(n, _SHORT_LEN) for n in (concurrency, most))
    for prompts in (many, _random_prompts(1, prompt_len)):  # The first calls are slow.
        server.time_ms(prompts, 2)
    prefill_ms = server.time_ms(usual, 1)
    rounds = [[server.step_ms(prompts) for prompts in (usual, few, many)] for _ in range(_ROUNDS)]
    step_ms, few_ms, many_ms = map(statistics.median, zip(*rounds, strict=True))
    if min(step_ms, few_ms, many_ms) <= 0:
        raise ReplayError("the server's times vary too much: measure it while it is idle")
    verify_cost = max(many_ms - few_ms, 0) / extra * concurrency / step_ms
    prefill_ms = max(prefill_ms - step_ms, 0) * 1000 / (concurrency * prompt_len)
    return Costs(concurrency, verify_cost, step_ms, prefill_ms)


def _random_prompts(count: int, length: int) -> list[list[int]]:
    return [random.choices(range(100, 1000), k=length) for _ in range(count)]


class _Server:
    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")) or "@" in url:
            raise ReplayError("give --server as http://HOST:PORT, and any key in VLLM_API_KEY")
        self._url = url.rstrip("/").removesuffix("/v1")
        match self._call("models"):
            case {"data": [{"id": str(name)} as model, *_]}:
                self._model, self.context_len = name, int(model.get("max_model_len") or 1 << 30)
            case _:
                raise ReplayError(f"{self._url} lists no model")

    def step_ms(self, prompts: list[list[int]]) -> float:
        return (self.time_ms(prompts, 2 + _STEPS) - self.time_ms(prompts, 2)) / _STEPS

    def time_ms(self, prompts: list[list[int]], tokens: int) -> float:
        body = {"model": self._model, "prompt": prompts, "max_tokens": tokens, "temperature": 0}
        # A server that already uses ngramd must draft and store nothing for these requests.
        own = {"ngramd_max_draft_tokens": 0, "ngramd_namespace": ""}
        body |= {"ignore_eos": True, "vllm_xargs": own, "custom_params": own}
        began_s = time.perf_counter()
        match self._call("completions", body):
            case {"usage": {"completion_tokens": count}} if count == tokens * len(prompts):
                return (time.perf_counter() - began_s) * 1000
        raise ReplayError(f"{self._url} did not give the tokens asked for: it must take ignore_eos")

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        data = json.dumps(body).encode() if body else None
        url = f"{self._url}/v1/{route}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
                return json.load(response)
        except HTTPError as error:
            said = error.read(300).decode(errors="replace")
            advice = " Give its key in VLLM_API_KEY." * (error.code == 401)
            raise ReplayError(f"{url} answers {error.code}: {said}{advice}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise ReplayError(f"cannot measure {url}: {error}") from None
