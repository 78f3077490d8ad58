"""Four daemons in a fleet beside one daemon, on Valkey and on Ray. It needs root."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import click

from benchmarks.support.common import Figure, report, traces_argument
from benchmarks.support.decoding import FULL, decode, tokens_per_step
from benchmarks.support.fleet_servers import Valkey, leave_the_network, running_ray
from benchmarks.support.workloads import load_workloads
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.shm import Client, DraftOptions, PrivateDaemon
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.corpus import forget_namespace, list_namespace_info

HOSTS: Final = 4
PAUSE_S: Final = 0.02
GROUP_LEN: Final = 16  # In `rl_groups`.
_SETTLING_S: Final = 10.0

Requests = Sequence[RecordedRequest]


class _Drafts(NamedTuple):
    rows: list[list[int]]

    def tolist(self) -> list[list[int]]:
        return self.rows


class Engines:
    """They take new requests in turn, and step together."""

    def __init__(self, clients: Sequence[Client], pause_s: float) -> None:
        self._clients, self._turns, self._pause_s = clients, itertools.cycle(clients), pause_s
        self._owners: dict[int, Client] = {}

    def open(self, prompt_tokens: Any, options: DraftOptions | None = None) -> int:
        client = next(self._turns)
        self._owners[request := client.open(prompt_tokens, options)] = client
        return request

    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> _Drafts:
        time.sleep(self._pause_s if k else 0)
        drafts, rows = dict[int, list[int]](), dict(zip(requests, new_tokens, strict=True))
        for client in self._clients:
            own = [request for request in requests if self._owners[request] is client]
            answer = client.propose(own, [rows[request] for request in own], k)
            drafts.update(zip(own, answer.tolist(), strict=True))
        return _Drafts([drafts[request] for request in requests])

    def finish(self, request: int) -> None:
        self._owners.pop(request).finish(request)


def read_sizes(name: str) -> list[tuple[str, int, int]]:
    return [(one.namespace, one.responses, one.tokens) for one in list_namespace_info(name)]


@contextlib.contextmanager
def daemons(count: int, fleet: str | None = None) -> Iterator[list[str]]:
    with contextlib.ExitStack() as running:
        yield [running.enter_context(PrivateDaemon(1, fleet=fleet)).name for _ in range(count)]


def rate_of(names: list[str], requests: Requests, concurrency: int, pause_s: float = 0) -> float:
    with contextlib.ExitStack() as attached:
        shared_out = itertools.islice(itertools.cycle(names), HOSTS)
        clients = [attached.enter_context(Client.connect(name, None)) for name in shared_out]
        return tokens_per_step(decode(Engines(clients, pause_s), requests, FULL, concurrency))


def seconds_until(condition: Callable[[], bool], began_s: float) -> float:
    while not condition() and time.monotonic() < began_s + _SETTLING_S:
        time.sleep(0.01)
    return time.monotonic() - began_s


def compare(title: str, fleet: str, requests: Requests, concurrency: int) -> Iterator[Figure]:
    """With no log between them, the pauses would change nothing."""
    with daemons(1) as names:
        together = rate_of(names, requests, concurrency)
        listing = read_sizes(names[0])
    with daemons(HOSTS) as names:
        yield Figure(f"{title}: tokens per step, apart", rate_of(names, requests, concurrency))
    with daemons(HOSTS, fleet) as names:
        rate = rate_of(names, requests, concurrency, PAUSE_S)
        ratio_title = f"in a fleet over one daemon, {rate:.3f} over {together:.3f}"
        yield Figure(ratio_title, rate / together, lowest=0.96)
        agree_s = seconds_until(
            lambda: all(read_sizes(name) == listing for name in names), time.monotonic()
        )
        yield Figure("s until each is seen to have one daemon's listing", agree_s, 3)
        began_s = time.monotonic()
        forget_namespace(names[0], listing[0][0])
        forget_s = seconds_until(
            lambda: not any(read_status(name).corpus.held_bytes for name in names), began_s
        )
        yield Figure("s until all have erased what one forgot", forget_s, 3)


def compare_epochs(title: str, requests: Requests, group_len: int) -> Iterator[Figure]:
    """Half of each group's samples stand for the first epoch, and the others for the second."""
    half = group_len // 2
    epochs = [[one for n, one in enumerate(requests) if n // half % 2 == odd] for odd in (0, 1)]
    for corpus, run in (("cold", epochs[1:]), ("warm", epochs)):
        with daemons(1) as names:
            rates = [rate_of(names, epoch, half) for epoch in run]
        yield Figure(f"{title}: tokens per step in a second epoch, {corpus}", rates[-1])


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    workloads = load_workloads(traces, more=True)
    leave_the_network()
    with contextlib.closing(Valkey()) as valkey:
        figures = [*compare("`agent_tau` on Valkey", valkey.url, workloads["agent_tau"], HOSTS)]
    with running_ray(nodes=1) as ray:
        figures += compare("`rl_groups` on Ray", f"ray://{ray}", workloads["rl_groups"], GROUP_LEN)
    figures += compare_epochs("`rl_groups`", workloads["rl_groups"], GROUP_LEN)
    figures += compare_epochs("`rollouts`", workloads["rollouts"], 8)
    report(figures)


if __name__ == "__main__":
    main()
