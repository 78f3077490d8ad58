"""A private daemon fits its engine."""

import contextlib
import logging
import re

import pytest

from benchmarks.support.stand_in_runner import new_vllm_config
from ngramd.integration.core import attaching
from ngramd.shm.admin.control import read_status
from ngramd.shm.admin.sizing import size_private_daemon
from ngramd.shm.limits import LOAD_PER_WORKER, REQUESTS_MAX, WORKERS_MAX
from ngramd.shm.options import DRAFTERS
from tests.support.stand_in_engines import V1Engine, V2Engine


def batch_for(workers, drafter="suffix"):
    return workers * LOAD_PER_WORKER // DRAFTERS[drafter].load


@pytest.mark.parametrize("full_workers", [1, 8])
def test_one_request_more_than_the_workers_serve_wants_another(drafter, full_workers):
    full = batch_for(full_workers, drafter)
    sizes = [size_private_daemon(batch, drafter, 100, 2).workers for batch in (1, full, full + 1)]
    assert sizes == [1, full_workers, full_workers + 1]


def test_no_batch_gets_more_workers_than_a_daemon_can_have():
    assert size_private_daemon(4 * REQUESTS_MAX, "suffix", 1000, 2).workers == WORKERS_MAX


@pytest.mark.parametrize(
    ("new_engine", "cpus", "parallel", "options", "workers", "reason"),
    [
        (V1Engine, 64, {}, {}, 3, "suffix requests wants 3$"),
        (V2Engine, 64, {}, {"drafter": "ngram", "workers": None}, 1, "ngram requests wants 1$"),
        (V2Engine, 4, {}, {}, 2, "wants 3, but the engine needs 2 CPU.* has 4"),
        (V2Engine, 8, {"local_world_size": 4}, {}, 2, "needs 6 CPU"),
        (V2Engine, 2, {"local_world_size": 8}, {}, 1, "needs 10 CPU"),
        (V2Engine, 8, {"data_parallel_size_local": 2}, {}, 4, "wants 6, but .* needs 4 CPU"),
        (V1Engine, 64, {"_api_process_count": 2}, {}, 6, "wants 6$"),
        (V1Engine, 1, {}, {"workers": 4}, 4, "the workers option"),
    ],
)
def test_it_fits_the_batch_and_the_free_cpus_and_the_log_says_why(
    name, monkeypatch, caplog, new_engine, cpus, parallel, options, workers, reason
):
    monkeypatch.setattr(attaching, "DEFAULT_NAME", name)
    monkeypatch.setattr(attaching, "usable_cpus", lambda: cpus)
    caplog.set_level(logging.INFO)
    config = new_vllm_config(options, k=2, max_num_seqs=batch_for(3), max_model_len=16)
    vars(config.parallel_config).update(parallel)
    with contextlib.closing(new_engine(config)):
        (line,) = (message for message in caplog.messages if "started a private" in message)
        said = re.search(rf"daemon '(.+)' with {workers} worker.*{reason}", line)
        assert said, line
        assert len(read_status(said[1]).workers) == workers
