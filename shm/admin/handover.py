"""Move a private daemon's corpus to another daemon, and stop the private one."""

import contextlib

from ngramd.shm.admin.corpus import Imported, export_corpus, import_snapshot
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.segment.mapping import Segment
from ngramd.shm.wire.layout import MAILBOX_LOCK_BYTE


def count_erasures(segment: Segment) -> int:
    """Return a counter that every forget command increments before it is answered."""
    return int(segment.control.workers[0].wipes_asked)


def try_hand_over(source: PrivateDaemon, target_name: str) -> Imported | None:
    """Import all that `source` holds into the target, and then stop `source`.

    Return None, with `source` still running, if it is in use. Responses keep their ids and ages,
    so a second try stores nothing twice, and the target's forgets and retention apply to them.
    """
    with contextlib.closing(Segment.attach(source.name, timeout_s=0)) as segment:
        if _has_clients(segment):
            return None
        erasures = count_erasures(segment)
        snapshot = list(export_corpus(source.name))
        # No forget may succeed at the source from here on, as it would miss this copy.
        if not segment.locks.try_lock(MAILBOX_LOCK_BYTE) or count_erasures(segment) != erasures:
            return None
        imported = import_snapshot(target_name, snapshot)
        if _has_clients(segment):
            return None
        source.close()
        return imported


def _has_clients(segment: Segment) -> bool:
    return any(client_slot.pid for client_slot in segment.control.clients)
