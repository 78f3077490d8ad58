"""Two programs that agree on the wire's version must agree on the wire."""

import ctypes
import hashlib

from ngramd.shm import limits
from ngramd.shm.wire import layout, records

# Never change an entry: raise WIRE_VERSION, and add one.
DIGESTS = {1: "2f54deef7e27b630", 2: "22c8aa2f124d5b44"}


def describe(kind):
    if issubclass(kind, ctypes.Array):
        return describe(kind._type_), kind._length_
    if issubclass(kind, ctypes.Structure):
        return [(name, getattr(kind, name).offset, describe(of)) for name, of in kind._fields_]
    return kind._type_


def constants(module):
    return sorted((k, v) for k, v in vars(module).items() if k.isupper() and type(v) is int)


def test_the_wire_changes_only_with_its_version():
    wire = [
        describe(layout.Control),
        [layout.Geometry.for_workers(count + 1) for count in range(limits.WORKERS_MAX)],
        constants(limits),
        constants(records),
    ]
    assert hashlib.sha256(repr(wire).encode()).hexdigest()[:16] == DIGESTS[layout.WIRE_VERSION]
