"""Decide what a forget covers, and carry one out in the folder of a stopped daemon."""

import difflib
import heapq
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Final

import numpy as np

from ngramd.daemon.corpus.audit import audit
from ngramd.daemon.corpus.batch import Batch
from ngramd.daemon.corpus.ledger import Forgetting, Ledger
from ngramd.daemon.corpus.state_dir import LEDGER_NAME, SNAPSHOT_NAME, StateDir, unforgotten
from ngramd.shm.errors import DaemonError
from ngramd.shm.namespaces import NESTING, Forgotten, check_namespace, stem_of

_NEAREST_MAX: Final = 5
_COMPARED_MAX: Final = 10_000  # Of the names that are most alike in length.


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def record_forget(
    ledger: Ledger,
    audit_log: Path | None,
    held: Iterable[Batch],
    name: str,
    is_recursive: bool,
    by: object,
) -> Forgotten:
    """Into the ledger and the audit log. What is `held` is yet to be erased."""
    check_namespace(name)
    forgetting = Forgetting(name, is_recursive, 0)
    covered, others = set[str](), set[str]()
    newest_ms = responses = tokens = 0
    for batch in held:
        for namespace in set(batch.namespaces) - covered - others:
            (covered if forgetting.covers(namespace) else others).add(namespace)
        records = batch.records[batch.by_namespace(covered.__contains__).astype(np.bool_)]
        newest_ms = max(newest_ms, int(records["began_ms"].max(initial=0)))  # A clock may go back.
        responses, tokens = responses + len(records), tokens + int(records["length"].sum())
    ledger.add([forgetting._replace(until_ms=max(now_ms(), newest_ms))])
    counts = {"namespaces": len(covered), "responses": responses, "tokens": tokens}
    audit(audit_log, "forget", by, name=name, recursive=is_recursive, **counts)
    part = f"{NESTING}{stem_of(name).strip(NESTING)}{NESTING}"
    related = sorted(one for one in others if part in f"{NESTING}{stem_of(one)}{NESTING}")
    return Forgotten(sorted(covered), related, [] if covered else nearest_names(name, others), [])


def forget_in_folder(folder: Path, name: str, is_recursive: bool) -> Forgotten:
    state_dir = StateDir(folder) if folder.is_dir() else None
    if not (state_dir and [*folder.glob(f"{SNAPSHOT_NAME}*"), *folder.glob(LEDGER_NAME)]):
        raise DaemonError(f"{str(folder)!a} is not a folder in which a daemon has saved a corpus")
    ledger = Ledger(state_dir.ledger)
    ledger.read_on()
    try:
        with state_dir.opened() as snapshot:
            held, by = unforgotten(snapshot, ledger) if snapshot else (), f"uid {os.getuid()}"
            outcome = record_forget(ledger, state_dir.audit_log, held, name, is_recursive, by)
            if snapshot:
                state_dir.save(unforgotten(snapshot, ledger))
        state_dir.purge_set_aside(ledger, ledger.forgettings[-1:], bool(outcome.namespaces), -1)
    finally:
        if os.geteuid() == 0:  # Or the daemon's own user could not read what root has written.
            owner = folder.stat()
            ours = (
                state_dir.ledger,
                state_dir.audit_log,
                *folder.glob(f"{state_dir.snapshot.name}*"),
            )
            for path in filter(os.path.lexists, ours):
                os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
    return outcome._replace(warnings=state_dir.warnings)


def nearest_names(name: str, namespaces: Iterable[str]) -> list[str]:
    by_spelling: dict[str, str] = {}
    stems = sorted(set(map(stem_of, namespaces)), reverse=True)
    for stem in stems:
        parts = stem.strip(NESTING).casefold().split(NESTING)
        by_spelling |= dict.fromkeys((parts[0], parts[-1]), stem)
    by_spelling |= {stem.casefold(): stem for stem in stems}  # A whole name goes before a part.
    spellings = heapq.nsmallest(_COMPARED_MAX, by_spelling, lambda one: abs(len(one) - len(name)))
    matches = difflib.get_close_matches(stem_of(name).casefold(), spellings, _NEAREST_MAX)
    return list(dict.fromkeys(by_spelling[match] for match in matches))
