"""Real vLLM engines, each in a process of its own, which run only when it is their turn."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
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
    """A request that ends is replaced at once, while there are prompts.

    If it `is_steady`, the first requests are cut to staggered lengths, so that the others arrive at
    an even rate. Only the time from their prefills' end to the last arrival is then measured.
    """

    prompts: list[list[int]]
    in_flight: int
    response_len_max: int
    is_steady: bool = False

    def max_tokens(self, number: int) -> int:
        share = min((number + 1) / self.in_flight, 1) if self.is_steady else 1
        return max(round(share * self.response_len_max), 2)


@dataclass
class Progress:
    """One engine's results on one workload. Its clock runs only during its own steps."""

    seconds: float = 0.0
    steps: int = 0
    tokens: int = 0
    is_measured: bool = False
    is_done: bool = False
    responses: dict[int, list[int]] = field(default_factory=dict)  # Those that are finished.
    first_tokens_s: list[float] = field(default_factory=list)  # Each request's time to first token.
    gaps_s: list[float] = field(default_factory=list)  # The time between two outputs of a request.

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


class Engines:
    def __init__(self, pipes: dict[str, Connection]) -> None:
        self._pipes = pipes

    def race(
        self, workload: Workload, mark: Callable[[str, bool], object] = lambda *_: None
    ) -> dict[str, Progress]:
        """The one that is furthest behind goes next, so all do each part at about the same time.

        `mark` is called with an engine's name when its measured time begins, and when that ends.
        """
        progress = {name: self.ask(name, workload) for name in self._pipes}
        while busy := [name for name, own in progress.items() if not own.is_done]:
            name = min(busy, key=lambda one: (progress[one].tokens, progress[one].seconds))
            before, progress[name] = progress[name], self.ask(name, _TURN_S)
            if progress[name].is_done or progress[name].is_measured != before.is_measured:
                mark(name, progress[name].is_done)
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
            steps: Iterator[bool] = iter(())
            while True:
                order = pipe.recv()
                if isinstance(order, Workload):
                    steps = _generate(engine, order, progress := Progress())
                else:
                    _take_turn(steps, order)
                pipe.send(progress)
        finally:
            engine.engine_core.shutdown()


def _take_turn(steps: Iterator[bool], turn_s: float) -> None:
    began_s = time.perf_counter()
    for has_begun in steps:
        if has_begun or time.perf_counter() - began_s >= turn_s:
            break


def _generate(engine: Any, workload: Workload, progress: Progress) -> Iterator[bool]:
    """Run the workload. Yield False after each step, and True when the measured time begins."""
    from vllm import SamplingParams

    lens: list[int] = []
    heard_s: list[float] = []  # When each request arrived, or last had an output.
    now_s, count, is_measured = 0.0, len(workload.prompts), not workload.is_steady
    while not progress.is_done:
        if is_measured and not progress.is_measured:
            progress.is_measured = True
            yield True
        began_s = time.perf_counter()
        for number in range(len(lens), min(count, len(progress.responses) + workload.in_flight)):
            sampling = SamplingParams(temperature=0, max_tokens=workload.max_tokens(number))
            engine.add_request(
                str(number), {"prompt_token_ids": workload.prompts[number]}, sampling
            )
            lens.append(0)
            heard_s.append(now_s)
        results = engine.step()
        now_s += (step_s := time.perf_counter() - began_s)
        progress.seconds += step_s * is_measured
        progress.steps += is_measured
        for result in results:
            number, tokens = int(result.request_id), list(result.outputs[0].token_ids)
            if is_measured:
                progress.tokens += len(tokens) - lens[number]
                waits_s = progress.gaps_s if lens[number] else progress.first_tokens_s
                waits_s.append(now_s - heard_s[number])
            lens[number], heard_s[number] = len(tokens), now_s
            if result.finished:
                progress.responses[number] = tokens
        is_measured = is_measured or all(lens[: workload.in_flight])
        has_all_arrived = workload.is_steady and len(lens) == count and all(lens)
        progress.is_done = has_all_arrived or len(progress.responses) == count
        if progress.is_done:
            engine.abort_request(
                [str(one) for one in range(count) if one not in progress.responses]
            )
            if not workload.is_steady:
                engine.step()  # The engine tells its ranks of finished requests in one more step.
        yield False
