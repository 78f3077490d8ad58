"""Tokens per second in a model of SGLang's scheduler, with simulated devices and steady arrivals.

The rivals are no speculation, and SGLang's own trees at the fixed size that proves best for each
figure, with no limit on their requests or memory. ngramd has its default ceiling and a namespace,
and its governor starts each run with no knowledge.
"""

import array
import bisect
import collections
import contextlib
import itertools
import json
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Final, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.engine.devices import DEVICES, Device, Step, ngramd_wait_ms, noise
from benchmarks.peers.sglang_peer import SglangCorpus, count_nodes
from benchmarks.support.common import (
    Figure,
    print_heading,
    print_row,
    report,
    running_daemon,
    traces_argument,
)
from benchmarks.support.workloads import load_workloads
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.integration.core.engine import Engine, Model
from ngramd.integration.core.options import parse_adapter_options
from ngramd.integration.sglang.proposer import SglangProposer
from ngramd.integration.sglang.sizes import DEFAULT_NODES, GRAPH_TOKENS_MAX, thin_out_graphs
from ngramd.shm.client.governor.verifier import Verifier, choose_widths
from ngramd.shm.log import logger

# By the requests in flight, this is how many response tokens arrive after the first requests.
TOKENS: Final = {1: 5000, 8: 12_000, 64: 40_000, 256: 100_000}
# SGLang's corpus takes about 15 ms to insert a prompt, so the larger loads try fewer widths.
_FINE: Final = (1, 2, 3, 5, 7, 11, 15, 32)
_COARSE: Final = (1, 3, 7, 15, 32)
FIXED_WIDTHS: Final[dict[int, Sequence[int]]] = {1: _FINE, 8: _FINE, 64: _COARSE, 256: _COARSE}
_CONTEXT_LEN: Final = 32_768
_RESPONSE_LEN_MAX: Final = 512
_VOCAB_SIZE: Final = 1 << 16
_END_TOKEN: Final = _VOCAB_SIZE - 1  # No recorded response has it.
_BLOCK_SIZE: Final = 64
# These are SGLang's defaults on an H100, and the nodes whose logits fit in 8 GB.
_CHUNK_TOKENS: Final = 8192
_GRAPH_BATCHES: Final = (*range(1, 9), *range(10, 33, 2), *range(40, 65, 4), *range(72, 257, 8))
_TOKENS_MAX: Final = 4096

Trees = tuple[NDArray[Any], NDArray[np.uint8]]


class Arrival(NamedTuple):
    prompt: NDArray[np.int32]
    response: list[int]
    uncached_len: int  # This many of the prompt's tokens are not in the prefix cache.
    salt: int
    former: int | None  # The arrival that is the turn before it in its conversation.


class Request:
    """This has as much of SGLang's `Req` as the adapter reads."""

    retraction_count, eos_token_ids, tokenizer, extra_key, lora_id = 0, None, None, None, None

    def __init__(self, number: int, arrival: Arrival) -> None:
        self.rid, self.arrival, self._user_cache_salt = str(number), arrival, str(arrival.salt)
        self.origin_input_ids_unpadded = arrival.prompt
        self.output_ids = self.output_ids_through_stop = array.array("q")
        self.sampling_params = SimpleNamespace(
            stop_token_ids=[_END_TOKEN], custom_params=None, ignore_eos=False, max_new_tokens=4096
        )
        self.pending = arrival.response[:1]  # Under overlap, the last pass's tokens come late.
        self.newest, self.length = self.pending, 1

    def finished(self) -> bool:
        return len(self.output_ids) >= len(self.arrival.response)


class Plain:
    """This is no speculation, and the base of the drafters."""

    def graph_batches(self, width: int) -> Sequence[int]:
        return _GRAPH_BATCHES

    def prefill(self, requests: list[Request], tokens: int) -> None:
        pass

    def draft(self, requests: list[Request], steps: list[Step]) -> Trees | None:
        """Return the trees, or None for a step that has none and does not wait on the host."""
        return None

    def finish(self, request: Request) -> None:
        pass


class Stock(Plain):
    """This is SGLang's corpus. It knows no salts, so each salt gets token ids of its own."""

    def __init__(self, corpus: SglangCorpus, width: int) -> None:
        self._corpus, self._width = corpus, width
        self._handles: dict[Request, int] = {}

    def prefill(self, requests: list[Request], tokens: int) -> None:
        for request in requests:
            prompt = request.arrival.prompt + request.arrival.salt * _VOCAB_SIZE
            self._handles[request] = self._corpus.open(prompt)

    def draft(self, requests: list[Request], steps: list[Step]) -> Trees:
        new_tokens = [
            [token + one.arrival.salt * _VOCAB_SIZE for token in one.newest] for one in requests
        ]
        trees = self._corpus.propose(
            list(map(self._handles.__getitem__, requests)), new_tokens, self._width
        )
        assert trees
        return trees.nodes % _VOCAB_SIZE, trees.masks

    def finish(self, request: Request) -> None:
        self._corpus.finish(self._handles.pop(request))


class Ngramd(Plain):
    """This is the real adapter. Its governor sees the device's times, with noise."""

    def __init__(self, daemon: str, device: Device, run: int) -> None:
        self._graphs = {0: list(_GRAPH_BATCHES)}
        for width in choose_widths(DEFAULT_NODES - 1)[1:]:
            batches = [one for one in _GRAPH_BATCHES if one * (width + 1) <= GRAPH_TOKENS_MAX]
            self._graphs[width] = thin_out_graphs(batches)
        verifier = Verifier(
            {width: ones[-1] for width, ones in self._graphs.items()},
            is_ragged=False,
            mixes_prefills=False,
            loses_overlap=True,
            tokens_max=_TOKENS_MAX,
        )
        tokenizer = SimpleNamespace(get_vocab=lambda: {"a": 0})
        model = Model(_VOCAB_SIZE, _CONTEXT_LEN, None, "recorded", lambda: tokenizer)
        engine = Engine(logger, model, verifier, _CONTEXT_LEN, max(TOKENS), 1, None, "simulated")
        options = {"name": daemon, "namespace": f"run {run}", "deadline_ms": None}
        self._proposer = SglangProposer(
            engine, parse_adapter_options(options, {"tree": True}), None
        )
        self.close = self._proposer.close
        self._device, self._noise, self._timed = device, noise(run), 0
        self._times_s = 0.0, 0.0
        client: Any = self._proposer._core.client
        describe_step = client.describe_step

        def describe_with_times(*step: Any) -> None:
            client.assume_times(*self._times_s)
            describe_step(*step)

        client.describe_step = describe_with_times

    def graph_batches(self, width: int) -> Sequence[int]:
        return self._graphs[width]

    def prefill(self, requests: list[Request], tokens: int) -> None:
        self._proposer.note_prefill(requests, tokens)

    def draft(self, requests: list[Request], steps: list[Step]) -> Trees | None:
        is_resting = self._proposer.is_resting(len(requests))
        ended = len(steps) - is_resting  # In a rest, the host is a pass ahead of the device.
        passes, self._timed = steps[self._timed : ended], ended
        wait_ms = ngramd_wait_ms(len(requests))
        # The governor times its own wait apart from the step.
        step_ms = sum(
            self._device.step_ms(one._replace(drafting_ms=one.drafting_ms and _host_ms(one.batch)))
            for one in passes
        )
        self._times_s = max(step_ms, 1e-3) * next(self._noise) / 1000, wait_ms / 1000
        if is_resting:
            self._proposer.rest(requests, [bool(one.pending) for one in requests], is_ahead=True)
            return None
        return self._proposer.propose(requests, [one.pending for one in requests])

    def finish(self, request: Request) -> None:
        self._proposer.note_finish(request.rid)


def list_conversations(trace: Sequence[RecordedRequest]) -> list[list[RecordedRequest]]:
    """Group the requests whose prompts continue the one before."""
    conversations = [[trace[0]]]
    for former, request in itertools.pairwise(trace):
        start = request.prompt[:-1][: len(former.prompt)]
        if not np.array_equal(start, former.prompt):
            conversations.append([])
        conversations[-1].append(request)
    return conversations


def list_arrivals(trace: Sequence[RecordedRequest], in_flight: int) -> list[Arrival]:
    """Return a run's requests. A trace that runs out starts over under another cache salt.

    Conversations take turns, and there are enough of them for some to wait for an answer.
    """
    conversations = list_conversations(trace)
    unbegun = ((turns, salt, None) for salt in itertools.count() for turns in conversations)
    begun = collections.deque[Any](itertools.islice(unbegun, 2 * in_flight - 1))
    arrivals: list[Arrival] = []
    cached: set[int] = set()
    tokens = TOKENS[in_flight]
    while tokens > 0:
        (request, *later), salt, former = begun.popleft()
        begun.append((later, salt, len(arrivals)) if later else next(unbegun))
        prompt = request.prompt[2 * _RESPONSE_LEN_MAX - _CONTEXT_LEN :]
        response = request.response[:_RESPONSE_LEN_MAX]
        if len(arrivals) < in_flight:  # The first requests end in turn, as in a steady state.
            response = response[: -(-len(response) * (len(arrivals) + 1) // in_flight)]
        else:
            tokens -= len(response)
        blocks = prompt[: len(prompt) // _BLOCK_SIZE * _BLOCK_SIZE].reshape(-1, _BLOCK_SIZE)
        keys = list(itertools.accumulate(map(bytes, blocks), lambda *two: hash(two), initial=salt))
        cached_len = _BLOCK_SIZE * len(cached.intersection(keys[1:]))
        cached.update(keys[1:])
        arrivals.append(Arrival(prompt, response, max(len(prompt) - cached_len, 1), salt, former))
    return arrivals


def serve(drafter: Plain, arrivals: list[Arrival], in_flight: int) -> list[Step]:
    """Replace each request that ends, and return the passes since the first decode step.

    A turn waits for the answer to the one before, which its prompt holds. Otherwise SGLang's
    corpus, which shares prompts, would know responses before they are generated.
    """
    waiting = list(itertools.starmap(Request, enumerate(arrivals)))
    running: list[Request] = []
    answered: set[int | None] = {None}
    steps: list[Step] = []
    while True:
        ready = (one for one in waiting if one.arrival.former in answered)
        new = list(itertools.islice(ready, in_flight - len(running)))
        if len(running) + len(new) < in_flight:
            return list(itertools.dropwhile(lambda step: step.prefill_tokens, steps))
        if new:
            waiting = [one for one in waiting if one not in new]
            steps += _prefill(drafter, new)
            _take_pending(running)
            running += new
        else:
            steps.append(_decode(drafter, running, steps))
        ended = [one for one in running if one.length >= len(one.arrival.response)]
        _take_pending(ended)
        for request in ended:
            drafter.finish(request)
            running.remove(request)
            answered.add(int(request.rid))


def _prefill(drafter: Plain, requests: list[Request]) -> Iterator[Step]:
    tokens = sum(request.arrival.uncached_len for request in requests)
    while tokens:
        chunk = min(tokens, _CHUNK_TOKENS)
        tokens -= chunk
        ending = [] if tokens else requests
        drafter.prefill(ending, chunk)
        yield Step(len(ending), 0, len(ending), chunk, has_graph=False)


def _decode(drafter: Plain, running: list[Request], steps: list[Step]) -> Step:
    trees, batch = drafter.draft(running, steps), len(running)
    width = trees[0].shape[1] - 1 if trees else 0
    context = sum(len(one.arrival.prompt) + one.length for one in running)
    truths = [one.arrival.response[one.length : one.length + width + 1] for one in running]
    counts = _count_accepted(trees, truths) if trees and width else [0] * batch
    _take_pending(running)
    for request, truth, accepted in zip(running, truths, counts, strict=True):
        request.pending = request.newest = truth[: accepted + 1]
        request.length += len(request.pending)
    graphs = drafter.graph_batches(width)
    has_graph = bool(graphs) and batch <= graphs[-1]
    padded = graphs[bisect.bisect_left(graphs, batch)] if has_graph else batch
    # A step that waits for the last one's tokens leaves the device idle while the host works.
    idle_ms = _host_ms(batch) + ngramd_wait_ms(batch) if trees else 0
    gained = sum(len(one.pending) for one in running)
    return Step(padded, padded * width, gained, 0, context, has_graph, idle_ms)


def _count_accepted(trees: Trees, truths: list[list[int]]) -> list[int]:
    """Return the depth of each tree's deepest node whose whole path is right."""
    tokens, masks = trees
    nodes, depths = tokens.shape[1], masks.sum(axis=2, dtype=np.int64) - 1
    expected = np.array([[-1, *truth, *[-1] * (nodes - len(truth))] for truth in truths])
    is_wrong = (tokens != np.take_along_axis(expected, depths, axis=1)) & (depths > 0)
    is_reached = ~(masks & is_wrong[:, None, :]).any(axis=2)
    return list((depths * is_reached).max(axis=1).tolist())


def _take_pending(requests: list[Request]) -> None:
    for request in requests:
        request.output_ids.extend(request.pending)
        request.pending = []


def _host_ms(batch: int) -> float:
    """Return the host's time for a step, as `Device.step_ms` has it."""
    return 0.5 + 0.008 * batch


def run_rivals(arrivals: list[Arrival], in_flight: int) -> dict[int, list[Step]]:
    """Return the steps by the width. They are the same on every device.

    It tries no more widths once one has been slower than a narrower one on every device.
    """
    rivals, best = {0: serve(Plain(), arrivals, in_flight)}, np.zeros(len(DEVICES))
    capacity = count_nodes((len(one.prompt), len(one.response)) for one in arrivals)
    for width in FIXED_WIDTHS[in_flight]:
        with contextlib.closing(SglangCorpus(width, capacity)) as corpus:
            rivals[width] = serve(Stock(corpus, width), arrivals, in_flight)
        speeds = np.array([device.tokens_per_second(rivals[width]) for device in DEVICES.values()])
        if (speeds < best).all():
            break
        best = np.maximum(best, speeds)
    return rivals


def load_rivals(path: Path, arrivals: list[Arrival], in_flight: int) -> dict[int, list[Step]]:
    if not path.exists():
        path.write_text(json.dumps(list(run_rivals(arrivals, in_flight).items())))
    return {width: [Step(*one) for one in steps] for width, steps in json.loads(path.read_text())}


@click.command(help=__doc__, context_settings={"show_default": True})
@traces_argument
@click.option("--in-flight", "loads", type=click.Choice(TOKENS), multiple=True, default=TOKENS)
@click.option(
    "--rivals",
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Keep the rivals' steps in this folder, and reuse them. They take most of the time.",
)
def main(traces: Path, loads: list[int], folder: Path | None) -> None:
    over_plain: list[float] = []
    over_stock = []
    with running_daemon(1) as daemon, tempfile.TemporaryDirectory() as scratch:
        print_heading("over no speculation / over SGLang's trees (their width)", *DEVICES)
        for (name, trace), in_flight in itertools.product(load_workloads(traces).items(), loads):
            arrivals, cells = list_arrivals(trace, in_flight), []
            path = Path(folder or scratch, f"{name}-{in_flight}.json")
            rivals = load_rivals(path, arrivals, in_flight)
            for device in DEVICES.values():
                speeds = {one: device.tokens_per_second(steps) for one, steps in rivals.items()}
                best = max(filter(None, speeds), key=speeds.__getitem__)
                with contextlib.closing(Ngramd(daemon, device, len(over_plain))) as drafter:
                    ours = device.tokens_per_second(serve(drafter, arrivals, in_flight))
                over_plain.append(ours / speeds[0])
                over_stock.append(ours / speeds[best])
                cells.append(f"{over_plain[-1]:.2f} / {over_stock[-1]:.2f} ({best})")
            print_row(f"`{name}`, {in_flight}", *cells)
    click.echo()
    mean = statistics.geometric_mean(map(min, over_plain, over_stock))
    report(
        [
            Figure("the least over no speculation", min(over_plain), lowest=0.97),
            Figure(
                "the least over SGLang's trees at their best size", min(over_stock), lowest=0.97
            ),
            Figure("the geometric mean over the better of those", mean, lowest=1.05),
        ]
    )


if __name__ == "__main__":
    main()
