"""Calls are queued for one owner, so neither an exception nor a thread can wedge a client."""

import collections
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from ngramd.shm.client.state import CALLS_MAX
from tests.support.processes import SCRIPT, freeze, run, thaw, wait_until, worker_pids


class Interrupt(BaseException):
    pass


def interrupted_at(count, call):
    """Raise before the `count`-th bytecode of ngramd. Return False if `call` has fewer."""

    def trace(frame, event, _argument):
        nonlocal count
        if not frame.f_globals["__name__"].startswith("ngramd."):
            return None
        frame.f_trace_opcodes = True
        count -= event == "opcode"
        if count < 0:
            raise Interrupt
        return trace

    sys._getframe().f_trace_opcodes = True  # Python 3.12 wants this before `settrace`.
    sys.settrace(trace)
    try:
        call()
    except Interrupt:
        return True
    finally:
        sys.settrace(None)
    return False


CALLS = {
    "propose": lambda client, request, _: client.propose([request], [[1, 2]], 2),
    "propose, converting": lambda client, request, _: client.propose((request,), ((1, 2),), 2),
    "submit": lambda client, request, _: client.submit([request], [[1, 2]], 2),
    "open": lambda client, _, options: client.open((5, 6), options),
    "finish": lambda client, request, _: client.finish(request),
}


@pytest.mark.parametrize("call", CALLS)
def test_after_an_exception_at_any_bytecode_the_next_step_works(client, options, call):
    count, refusals = 0, 0
    while True:
        request, bystander = (client.open([1, 2] * 3, options) for _ in range(2))
        if not interrupted_at(count, lambda: CALLS[call](client, request, options)):  # noqa: B023
            break
        batch = [bystander] if call == "finish" else [bystander, request]
        try:
            drafts = client.propose(batch, [[1]] * len(batch), 1)
        except RuntimeError:  # The submit had done all of its work.
            refusals += 1
            drafts = client.propose(batch, [[1]] * len(batch), 1)
        assert drafts.tolist() == [[2]] * len(batch), count
        count += 1
    assert count > 20
    assert refusals <= (2 if call == "submit" else 0)


@pytest.mark.parametrize("deadline_ms", [10, None])
def test_five_hundred_interrupts_inside_propose_cost_no_later_call(daemon, options, deadline_ms):
    """Run in a separate process, because pytest uses this one's timer."""
    program = f"""
import random, signal
from ngramd.shm import Client, DraftOptions
signal.signal(signal.SIGALRM, signal.default_int_handler)
client, rng = Client.connect({daemon.name!r}, {deadline_ms}), random.Random(0)
requests, rows = [client.open([1, 2] * 3, {options!r}) for _ in range(4)], [[1, 2]] * 4
inside = 0
while inside < 500:
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.00001, 0.0005))
        while True:
            client.propose(requests, rows, 2)
    except KeyboardInterrupt as error:
        inside += error.__traceback__.tb_next is not None
    print(client.propose(requests, rows, 2).tolist()[0])
"""
    drafts = collections.Counter(run(*SCRIPT, program).stdout.splitlines())
    assert drafts.keys() <= {"[1, 2]", "[]" if deadline_ms else "[1, 2]"}
    assert drafts["[1, 2]"] > 100


def test_a_step_that_was_never_collected_is_refused_once_and_then_dropped(client, options):
    request = client.open([31, 32, 33] * 2, options)  # The corpus knows what follows 1 and 2.
    client.submit([request], [[31]], 1)
    with pytest.raises(RuntimeError, match="call collect"):
        client.propose([request], [[32]], 1)
    assert client.propose([request], [[32]], 1).tolist() == [[33]]


def test_calls_wait_for_room_in_the_queue(client, options):
    owner = client._attachment.state.owner
    owner.is_taken = 1
    threading.Timer(0.2, setattr, (owner, "is_taken", 0)).start()
    requests = [client.open([n, 5, n], options) for n in range(10, 10 + 2 * CALLS_MAX)]
    assert client.propose(requests, [[]] * len(requests), 1).tolist() == [[5]] * len(requests)


def test_closing_ends_a_step_that_another_thread_waits_for(name, start_daemon):
    start_daemon(1)
    client = Client.connect(name, None)
    request = client.open([1])
    freeze(worker_pids(name)[0])
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(client.propose, [request], [[1]], 1)
        wait_until(lambda: client._attachment.state.owner.is_stepping)
        client.close()
        with pytest.raises(RuntimeError, match="closed"):
            step.result()
    thaw(worker_pids(name)[0])
    assert read_status(name).clients == []


def test_a_history_that_finds_no_memory_costs_only_its_own_drafts(daemon):
    program = f"""
import numpy, psutil, resource
from ngramd.shm import Client, DraftOptions
client = Client.connect({daemon.name!r}, None)
options = DraftOptions(prompt_lookup_min=1)
requests = [client.open(numpy.ones(size, "i4"), options) for size in (3_500_000, 9)]
rows = numpy.ones((2, 100_000), "i4")
rows[1, 1:] = -1
client.propose(requests, rows, 1)
limit = psutil.Process().memory_info().vms + (1 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print([client.propose(requests, rows, 1).tolist() for _ in range(5)][-1])
"""
    result = run(*SCRIPT, program)
    assert result.stdout == "[[], [1]]\n"
    assert result.stderr == "no memory for the histories of 1 request(s)\n"
