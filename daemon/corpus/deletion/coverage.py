"""Work out what a forget covers, and record it."""

import difflib
import heapq
from collections.abc import Iterable
from typing import Final

import numpy as np

from ngramd.daemon.corpus.deletion.ledger import Forgetting, Ledger
from ngramd.daemon.corpus.persistence.audit import AuditLog
from ngramd.daemon.corpus.store.batch import Batch, now_ms
from ngramd.shm.namespaces import NESTING, Forgotten, check_namespace, stem_of

_NEAREST_MAX: Final = 5
_COMPARED_MAX: Final = 10_000  # Of the names that are most alike in length.


def record_forget(
    ledger: Ledger,
    audit_log: AuditLog,
    held: Iterable[Batch],
    name: str,
    is_recursive: bool,
    by: object,
) -> Forgotten:
    """Add a forget to the ledger and the audit log, and return what it covers of `held`."""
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
    audit_log.add("forget", by, name=name, recursive=is_recursive, **counts)
    part = f"{NESTING}{stem_of(name).strip(NESTING)}{NESTING}"
    related = sorted(one for one in others if part in f"{NESTING}{stem_of(one)}{NESTING}")
    return Forgotten(sorted(covered), related, [] if covered else nearest_names(name, others), [])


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
