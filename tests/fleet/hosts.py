"""Helpers and checks that the tests of both back ends share."""

import contextlib
import threading

from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.corpus import forget_namespace
from tests.support.corpus import (
    SECRET_TOKENS,
    add,
    count_traces,
    held,
    list_sizes,
    load,
    shared_memory_of,
)
from tests.support.processes import wait_until
from tests.support.suffix_traffic import knows, novel_text, suffix

SECRET = novel_text(300, lowest=SECRET_TOKENS.start)


def entries(valkey, topic):
    return [fields[b"data"] for _, fields in valkey.client.xrange(f"ngramd:{{default}}:{topic}")]


def whole_log(valkey):
    return [entry for topic in ("pins", "responses", "pieces") for entry in entries(valkey, topic)]


def await_responses(names, responses, timeout_s=60):
    sizes = sum(len(tokens) for _, tokens in responses)
    for name in names:
        wait_until(lambda: sum(s.tokens for s in list_sizes(name)) == sizes, timeout_s)  # noqa: B023
        assert sorted(held(name)) == sorted(responses)


def await_problem(name):
    return wait_until(lambda: read_status(name).fleet.problem)


def check_sharing(host, url):
    """Check that open, finished and pinned responses reach all hosts, and that a forget does."""
    first, second = host(url), host(url)
    text = novel_text(200)
    with Client.connect(first, None) as writer, Client.connect(second, None) as reader:
        request = writer.open([], suffix("a"))
        for stop in (100, 200):
            writer.propose([request], [text[stop - 100 : stop]], 0)
            await_responses([second], [("a", text[:stop])])
        assert knows(reader, "a", text[90:])
        assert not knows(reader, "b", text)
    add(second, ("acme/ada", SECRET))
    load(second, [("base", [1, 2, 3])], pin=True)
    kept = [("a", text), ("base", [1, 2, 3])]
    names = [first, second, host(url)]
    await_responses(names, [*kept, ("acme/ada", SECRET)])
    assert all(read_status(name).corpus.pinned_bytes for name in names)
    assert forget_namespace(first, "acme", recursive=True).warnings == []
    await_responses(names, kept)
    for name in names:
        wait_until(lambda: count_traces(shared_memory_of(name), SECRET) == 0)  # noqa: B023


@contextlib.contextmanager
def steady_traffic(names):
    """Yield the responses so far. A step that waited for the log's timeout would be late."""
    responses, stop = [], threading.Event()

    def run():
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(Client.connect(name, 1500)) for name in names]
            while not stop.is_set():
                requests = [client.open([], suffix("a")) for client in clients]
                texts = [novel_text(40, len(responses) + n) for n in range(len(names))]
                for start in range(0, 40, 4):
                    stop.wait(0.01)
                    for client, request, text in zip(clients, requests, texts, strict=True):
                        client.propose([request], [text[start : start + 4]], 4)
                for client, request in zip(clients, requests, strict=True):
                    client.finish(request)
                responses.extend(("a", text) for text in texts)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield responses
    finally:
        stop.set()
        thread.join()
    assert [read_status(name).timeouts for name in names] == [0] * len(names)


def await_more(responses):
    count = len(responses)
    wait_until(lambda: len(responses) > count + 6)
