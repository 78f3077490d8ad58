"""Real vLLM engines, each in a process of its own, which run only when it is their turn."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Final

import click

# Without these vLLM reports usage, and probes a public address to learn its own.
STAY_ON_THIS_HOST: Final = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# A shared host's speed changes by a third within seconds, so whole runs cannot be compared.
_TURN_S: Final = 0.5


@dataclass
class Workload:
    prompts: list[list[int]]
    in_flight: int
    response_len_max: int


@dataclass
class Progress:
    """Of one engine, on one workload."""

    seconds: float = 0.0
    steps: int = 0
    tokens: int = 0
    responses: dict[int, list[int]] = field(default_factory=dict)  # Those that are finished.

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


class Engines:
    def __init__(self, pipes: dict[str, Connection]) -> None:
        self._pipes = pipes

    def race(self, workload: Workload) -> dict[str, Progress]:
        """The one that is furthest behind goes next, so all do each part at about the same time."""
        progress = {name: self.ask(name, workload) for name in self._pipes}
        while busy := [n for n, p in progress.items() if len(p.responses) < len(workload.prompts)]:
            name = min(busy, key=lambda one: (progress[one].tokens, progress[one].seconds))
            progress[name] = self.ask(name, _TURN_S)
        return progress

    def ask(self, name: str, order: Workload | float | dict[str, Any]) -> Progress:
        try:
            self._pipes[name].send(order)
            progress: Progress = self._pipes[name].recv()
        except (EOFError, ConnectionError):
            raise click.ClickException(f"the engine {name!r} has failed: see above") from None
        return progress


@contextlib.contextmanager
def running_engines(arguments: dict[str, dict[str, Any]]) -> Iterator[Engines]:
    """`arguments` are those of `vllm.LLM`, under each engine's name."""
    os.environ.update(STAY_ON_THIS_HOST, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    pipes = {}
    with contextlib.ExitStack() as stack:
        for name in arguments:
            pipes[name], theirs = multiprocessing.Pipe()
            # Not a spawn, which imports all that we have: vLLM 0.32 on a CPU fails after numba.
            program = f"from {__name__} import serve; serve({theirs.fileno()})"
            with theirs:
                command = [sys.executable, "-c", program]
                stack.enter_context(subprocess.Popen(command, pass_fds=[theirs.fileno()]))
            stack.callback(pipes[name].close)
        engines = Engines(pipes)
        for name, own in arguments.items():  # One by one: each measures the GPU's free memory.
            engines.ask(name, own)
        yield engines


def serve(fd: int) -> None:
    pipe = Connection(fd)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs where the table goes.
    import vllm

    with contextlib.suppress(EOFError):
        engine = vllm.LLM(**pipe.recv()).llm_engine
        try:
            pipe.send(progress := Progress())
            steps: Iterator[None] = iter(())
            while True:
                order = pipe.recv()
                if isinstance(order, Workload):
                    steps = _generate(engine, order, progress := Progress())
                else:
                    _take_turn(steps, order, progress)
                pipe.send(progress)
        finally:
            engine.engine_core.shutdown()


def _take_turn(steps: Iterator[None], turn_s: float, progress: Progress) -> None:
    began_s = time.perf_counter()
    for _ in steps:
        if time.perf_counter() - began_s >= turn_s:
            break
    progress.seconds += time.perf_counter() - began_s


def _generate(engine: Any, workload: Workload, progress: Progress) -> Iterator[None]:
    """Yield after each step. A request that ends is replaced, while there are prompts."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=workload.response_len_max)
    responses: list[Sequence[int]] = []
    while len(progress.responses) < len(workload.prompts):
        while len(responses) < min(
            len(workload.prompts), len(progress.responses) + workload.in_flight
        ):
            prompt = {"prompt_token_ids": workload.prompts[len(responses)]}
            engine.add_request(str(len(responses)), prompt, sampling)
            responses.append(())
        for result in engine.step():
            number, tokens = int(result.request_id), list(result.outputs[0].token_ids)
            progress.tokens += len(tokens) - len(responses[number])
            responses[number] = tokens
            if result.finished:
                progress.responses[number] = tokens
        progress.steps += 1
        yield
