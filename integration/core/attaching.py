"""Choose an engine's daemon, attach to it, and say in the log what was chosen and why."""

import contextlib
import hashlib
import logging
import os
from typing import Final

from ngramd.integration.core.engine import Engine
from ngramd.integration.core.moving import moving_to
from ngramd.integration.core.options import AdapterOptions
from ngramd.integration.core.speed_log import logging_speed
from ngramd.shm.admin.control import find_attach_error
from ngramd.shm.admin.host import usable_cpus
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.admin.sizing import Sizing, size_private_daemon
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.errors import DaemonError, NotRunningError
from ngramd.shm.segment.mapping import DEFAULT_NAME

_NAME_BYTES_MAX: Final = 100  # A served model's name may be a long path.


def attach(
    engine: Engine, options: AdapterOptions, resources: contextlib.ExitStack
) -> EngineClient:
    """Return a client of the named daemon, or else of the default one or a private fallback."""
    logger = engine.logger
    name = options.name or DEFAULT_NAME
    obstacle = None if options.name or options.require_daemon else find_attach_error(name)
    fallback = _start_private_daemon(engine, options, obstacle, resources) if obstacle else None
    if fallback:
        name = fallback.name
    verifier = engine.verifier if options.is_governed else None
    engine_name = options.engine_name or engine.name.encode()[-_NAME_BYTES_MAX:].decode(
        errors="ignore"
    )
    client = EngineClient.start(
        name,
        options.deadline_ms,
        logger,
        verifier,
        options.require_daemon,
        engine_name,
        options.mode,
    )
    resources.enter_context(client)
    resources.enter_context(logging_speed(client, logger))
    if not client.has_daemon:
        message = "ngramd drafts nothing until its daemon runs: `ngramd start --name %s`"
        logger.warning(message, name)
    elif not obstacle:
        logger.info("ngramd attached to the running daemon %r", name)
    if fallback:
        resources.enter_context(moving_to(DEFAULT_NAME, client, fallback, logger))
    return client


def _start_private_daemon(
    engine: Engine, options: AdapterOptions, obstacle: DaemonError, resources: contextlib.ExitStack
) -> PrivateDaemon:
    logger, is_usual = engine.logger, isinstance(obstacle, NotRunningError)
    logger.log(
        logging.INFO if is_usual else logging.WARNING,
        "ngramd falls back to a daemon of this engine's own, whose corpus ends with it: %s",
        f"no daemon named {DEFAULT_NAME!r} is running" if is_usual else obstacle,
    )
    if options.workers is None:
        drafter, tree = options.draft.drafter, options.draft.tree
        sizing = size_private_daemon(engine.batch_max, drafter, usable_cpus(), engine.cpus, tree)
    else:
        sizing = Sizing(options.workers, "the workers option says so")
    daemon = resources.enter_context(PrivateDaemon(sizing.workers, _sharing_key(engine)))
    if daemon.is_ours:
        logger.info(
            "ngramd started a private daemon %r with %d worker(s): %s", daemon.name, *sizing
        )
    else:
        logger.info("ngramd shares the private daemon %r with another replica", daemon.name)
    return daemon


def _sharing_key(engine: Engine) -> str | None:
    """Return the key under which one server's replicas share a private daemon."""
    if engine.server is None:
        return None
    digest = hashlib.sha256(f"{os.geteuid()} {engine.server}".encode()).hexdigest()
    return f"{engine.server.split()[0]}-{digest[:12]}"
