"""A client's queue, drained by compiled code on another thread."""

from concurrent.futures import ThreadPoolExecutor

from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from ngramd.shm.client.call_queue import drain
from ngramd.shm.client.state import ClientState
from ngramd.shm.client.step import SLEEP
from ngramd.shm.native.compiler import compile_entry
from ngramd.shm.native.memory import struct_at


def drain_as_a_stream_would(address):
    state = struct_at(ClientState, address)
    while state.queue.done < state.queue.pushed or state.owner.is_stepping:
        drain(state.owner, state.queue, SLEEP)


def test_another_thread_can_drain_late_and_a_finish_follows_its_last_step(
    name, start_daemon, options
):
    start_daemon(1)
    with Client.connect(name, None) as client, ThreadPoolExecutor(1) as pool:
        owner = client._attachment.state.owner
        owner.is_taken = 1  # So each call is only queued.
        request = client.open([1, 2, 3, 1, 2, 3], options)
        client.submit([request], [[1]], 2)
        client.finish(request)
        successor = client.open([7, 8, 9, 7, 8, 9], options)  # In the same slot.
        assert read_status(name).workers[0].requests == 0
        owner.is_taken = 0
        pool.submit(compile_entry(drain_as_a_stream_would, nogil=True), client._address).result()
        assert client.collect().tolist() == [[2, 3]]
        assert client.propose([successor], [[7]], 2).tolist() == [[8, 9]]
