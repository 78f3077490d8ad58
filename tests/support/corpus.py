"""Fill a corpus, and see what it holds."""

import collections
import contextlib
import io
import time
from pathlib import Path

import numpy as np
import psutil

from ngramd.daemon.corpus.persistence.snapshot import decode, encode, open_snapshot
from ngramd.daemon.corpus.store.batch import identify
from ngramd.shm import Client
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.corpus import export_corpus, import_snapshot, list_namespace_info
from tests.support.suffix_traffic import novel_text, respond

SECRET_TOKENS = range(0x5EC00000, 0x5EC00000 + 1_000_000)  # Far from any count or position.
SECRET = novel_text(600, lowest=SECRET_TOKENS.start)
Size = collections.namedtuple("Size", ["namespace", "responses", "tokens"])


def add(name, *responses):
    with Client.connect(name, None) as client:
        for namespace, tokens in responses:
            respond(client, namespace, tokens)


def snapshot_of(responses, age_s=0):
    began_ms = int((time.time() - age_s) * 1000)
    return b"".join(encode(identify(((name, [], text) for name, text in responses), began_ms)))


def load(name, responses, age_s=0, **flags):
    return import_snapshot(name, [snapshot_of(responses, age_s)], **flags)


def responses_in(batches):
    """Return each response of the batches as a namespace and a list of tokens."""
    responses = []
    for batch in batches:
        texts = np.split(batch.tokens, batch.records["length"].cumsum())
        for number, text in zip(batch.records["namespace"], texts, strict=False):
            responses.append((batch.namespaces[number], text.tolist()))
    return responses


def held(name):
    return responses_in(decode(io.BytesIO(b"".join(export_corpus(name))).read))


def saved(path):
    with open_snapshot(path) as snapshot:
        return responses_in(snapshot.batches())


def list_sizes(name):
    """Return each namespace with its numbers of responses and of tokens."""
    return [Size(*one[:3]) for one in list_namespace_info(name)]


def namespace_info(name, namespace):
    return next((one for one in list_namespace_info(name) if one.namespace == namespace), None)


def shared_memory_of(name):
    """Yield the daemon's shared mappings: its segment, its corpus and the corpus's header."""
    pid = read_status(name).pid
    with open(f"/proc/{pid}/mem", "rb") as memory:
        for mapping in psutil.Process(pid).memory_maps(grouped=False):
            if mapping.perms == "rw-s":
                start, stop = (int(address, 16) for address in mapping.addr.split("-"))
                memory.seek(start)
                yield memory.read(stop - start)


def files_of(folder):
    while True:
        with contextlib.suppress(FileNotFoundError):  # A save has just renamed its file.
            return [path.read_bytes() for path in Path(folder).iterdir()]


def count_traces(blobs, tokens):
    """Return how many of the tokens occur, as int32s at any offset."""
    wanted, found = np.array(tokens, np.int32), set()
    for blob in blobs:
        for offset in range(min(4, len(blob))):
            words = np.frombuffer(blob, np.int32, (len(blob) - offset) // 4, offset)
            near = words[(words >= wanted.min()) & (words <= wanted.max())]
            found.update(near[np.isin(near, wanted)].tolist())
    return len(found)
