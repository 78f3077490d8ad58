"""Two programs that agree on the wire's version must agree on the wire."""

import ctypes
import dataclasses
import hashlib
import itertools

import numpy as np

from ngramd.shm import Client, DraftOptions, limits
from ngramd.shm.native.compiler import compile_entry
from ngramd.shm.native.memory import struct_at
from ngramd.shm.options import digest_drafters
from ngramd.shm.segment import mailbox
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire import layout, records
from ngramd.shm.wire.lane import Port, locate_port

# Never change a released entry: raise WIRE_VERSION, and add one. Version 1 is daa89de's.
DIGESTS = {3: "6acc1840f6e773f5", 4: "b1c6d89304bd0498", 5: "5c94087fb6c04a1a"}


def describe(kind):
    if issubclass(kind, ctypes.Array):
        return describe(kind._type_), kind._length_
    if issubclass(kind, ctypes.Structure):
        return [(name, getattr(kind, name).offset, describe(of)) for name, of in kind._fields_]
    return kind._type_


def constants(module, kind=int):
    public = ((name, value) for name, value in vars(module).items() if name[0].isupper())
    return sorted((name, value) for name, value in public if type(value) is kind)


def write_reply(port, reply):
    records.put_reply(struct_at(Port, port), struct_at(records.Reply, reply))


def write_each_record(name):
    """Return the rings, after the real writers have put a record of each shape into them."""
    segment = Segment.create(name, 1)
    segment.unlink()
    segment.control.header.drafters_digest = digest_drafters()
    segment.control.lanes[0].worker.epoch = 1
    rings = np.frombuffer(segment.memory, np.int32, offset=segment.geometry.token_ring_offset(0))
    with Client(segment, 1000) as client:
        options = DraftOptions(drafter="suffix", namespace="n", min_confidence=0.5, prediction=[9])
        client.finish(client.open([7, 8], options))
        request = client.open([7], dataclasses.replace(options, base_namespace="b"))
        client.propose([request], [[3]], 0)
        client.finish(request)
        client.submit([client.open([6], DraftOptions(tie="latest"))], [[5, 4]], 3)
    port = locate_port(segment.control, segment.geometry, 0, 0, as_worker=True)
    for kind in (records.DRAFT, records.SCORED_DRAFT, records.TREE_DRAFT):
        reply = records.Reply(kind, 11, 12, 3, (13, 14, 15), (16, 17, 18), (-1, -1, 1))
        compile_entry(write_reply)(ctypes.addressof(port), ctypes.addressof(reply))
    assert np.count_nonzero(rings) > 40
    return rings.tobytes()


def test_the_wire_changes_only_with_its_version(name, monkeypatch):
    monkeypatch.setattr("ngramd.shm.client.client._serials", itertools.count(1))
    monkeypatch.setattr("secrets.randbits", lambda bits: 1 << bits - 1)
    monkeypatch.setattr("time.time_ns", lambda: 1 << 60)
    wire = [
        describe(layout.Control),
        [layout.Geometry.for_workers(count + 1) for count in range(limits.WORKERS_MAX)],
        *map(constants, (layout, limits, records)),
        constants(mailbox, bytes),
        write_each_record(name),
    ]
    assert hashlib.sha256(repr(wire).encode()).hexdigest()[:16] == DIGESTS[layout.WIRE_VERSION]


def test_what_a_stop_needs_lies_where_it_did_in_version_1():
    fields = layout.Header.magic, layout.Header.wire_version, layout.Header.stop_requested
    assert [field.offset for field in fields] == [0, 8, 128]
    assert (layout.Control.header.offset, layout.SUPERVISOR_LOCK_BYTE) == (0, 0)
