"""Choose an engine's daemon, attach to it, and say in the log what was chosen and why."""

import contextlib
import hashlib
import logging
import os
import re
from typing import Any, Final

from ngramd.integration.vllm.guard import logger
from ngramd.integration.vllm.options import ShimOptions
from ngramd.shm.admin.control import find_obstacle
from ngramd.shm.admin.host import usable_cpus
from ngramd.shm.admin.private_daemon import PrivateDaemon
from ngramd.shm.admin.sizing import Sizing, size_private_daemon
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.client.state import CALIBRATES, TRIMS, UNGOVERNED
from ngramd.shm.errors import DaemonError, NotRunningError
from ngramd.shm.segment.mapping import DEFAULT_NAME

_REPLICA_SUFFIX: Final = re.compile(r"_dp\d+$")


def attach(
    vllm_config: Any, options: ShimOptions, can_trim: bool, resources: contextlib.ExitStack
) -> EngineClient:
    name = options.name or DEFAULT_NAME
    obstacle = None if options.name or options.require_daemon else find_obstacle(name)
    if obstacle:
        name = _start_private_daemon(vllm_config, options, obstacle, resources)
    governing = (TRIMS if can_trim else CALIBRATES) if options.is_governed else UNGOVERNED
    client = EngineClient.start(
        name, options.deadline_ms, logger, governing, options.require_daemon
    )
    resources.enter_context(client)
    if not client.has_daemon:
        message = "ngramd drafts nothing until its daemon runs: `ngramd start --name %s`"
        logger.warning(message, name)
    elif not obstacle:
        logger.info("ngramd attached to the running daemon %r", name)
    return client


def _start_private_daemon(
    vllm_config: Any, options: ShimOptions, obstacle: DaemonError, resources: contextlib.ExitStack
) -> str:
    is_usual = isinstance(obstacle, NotRunningError)
    logger.log(
        logging.INFO if is_usual else logging.WARNING,
        "ngramd falls back to a daemon of this engine's own, whose corpus ends with it: %s",
        f"no daemon named {DEFAULT_NAME!r} is running" if is_usual else obstacle,
    )
    sizing = _size_daemon(vllm_config, options)
    daemon = resources.enter_context(PrivateDaemon(sizing.workers, _find_key(vllm_config)))
    if daemon.is_ours:
        logger.info(
            "ngramd started a private daemon %r with %d worker(s): %s", daemon.name, *sizing
        )
    else:
        logger.info("ngramd shares the private daemon %r with another replica", daemon.name)
    return daemon.name


def _find_key(vllm_config: Any) -> str | None:
    """The same in the data-parallel replicas of one server, and in no other engine."""
    if not (instance := getattr(vllm_config, "instance_id", None)):
        return None
    server = f"{os.geteuid()} {_REPLICA_SUFFIX.sub('', instance)}"
    return f"vllm-{hashlib.sha256(server.encode()).hexdigest()[:12]}"


def _size_daemon(vllm_config: Any, options: ShimOptions) -> Sizing:
    if options.workers is not None:
        return Sizing(options.workers, "the workers option says so")
    parallel = vllm_config.parallel_config
    ranks = getattr(parallel, "local_world_size", parallel.tensor_parallel_size)
    # A dense model's replica is told that it is alone, but the API servers are one for each.
    replicas = max(
        getattr(parallel, "data_parallel_size_local", 1) or 1,
        getattr(parallel, "_api_process_count", 1),
    )
    # The API server is a process too. So is the scheduler, unless it shares a lone rank's.
    engine_cpus = replicas * (ranks + (1 if ranks == 1 else 2))
    batch_max = replicas * vllm_config.scheduler_config.max_num_seqs
    return size_private_daemon(batch_max, options.draft.drafter, usable_cpus(), engine_cpus)
