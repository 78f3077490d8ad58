"""Run a replay for a command: the daemon that it uses, and its progress."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ngramd.cli.terminal import note, progress_bar
from ngramd.shm.admin.private_daemon import PrivateDaemon

if TYPE_CHECKING:
    from ngramd.integration.replay.figures import Outcome
    from ngramd.integration.replay.settings import ReplaySettings
    from ngramd.integration.replay.spool import Spool


@contextlib.contextmanager
def private_daemon(workers: int = 1) -> Iterator[str]:
    """Yield its name."""
    note("starting a private daemon (the first start compiles it)")
    with PrivateDaemon(workers) as daemon:
        yield daemon.name


def replay_with_progress(
    daemon_name: str,
    requests: "Spool",
    settings: "ReplaySettings",
    *,
    ranks: int = 1,
    fresh_corpus: bool = False,
) -> "Outcome":
    from ngramd.integration.replay import engine
    from ngramd.integration.replay.corpus_use import fresh_namespace

    with contextlib.ExitStack() as resources:
        if fresh_corpus:
            settings = settings.with_namespace(
                resources.enter_context(fresh_namespace(daemon_name))
            )
        label = f"replaying {requests.requests} requests"
        bar = resources.enter_context(progress_bar(label, requests.requests))
        # Imported late: only the first needs torch, and other commands need no numba.
        if ranks > 1:
            from ngramd.integration.replay.ranks import replay_in_ranks

            return replay_in_ranks(daemon_name, ranks, requests, settings, bar.update)
        from ngramd.shm import Client

        with Client.connect(daemon_name, deadline_ms=None) as client:
            return engine.replay(client, requests, settings, bar.update)
