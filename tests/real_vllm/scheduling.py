"""Runs inside vLLM's environment: drive its real asynchronous scheduler, and print what it did.

python -m tests.real_vllm.scheduling DAEMON
"""

import contextlib
import functools
import json
import random
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
from vllm import EngineArgs
from vllm.config import CUDAGraphMode
from vllm.config.compilation import decode_cudagraph_capture_shapes
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from benchmarks.engine import scheduled
from benchmarks.engine.devices import DEVICES
from ngramd.cli.logs.recorded import RecordedRequest
from tests.real_vllm import rig

K = 32
RESPONSE_LEN = 150


class OwnScheduler(AsyncScheduler):
    steps = 0

    def schedule(self, *arguments):
        OwnScheduler.steps += 1
        return super().schedule(*arguments)


def traffic(*kinds):
    """Return requests whose responses copy their prompts, or only use the same few tokens."""
    rng, requests = random.Random(0), []
    for kind, count in kinds:
        for _ in range(count):
            prompt = rng.choices(range(100, 300), k=RESPONSE_LEN)
            response = prompt if kind == "copies" else rng.sample(prompt, RESPONSE_LEN)
            requests.append(RecordedRequest([np.array(prompt, np.int32)], response))
    return requests


def new_config(options=None, **speculative):
    options = {"name": sys.argv[1], "deadline_ms": None, **(options or {})}
    ours = {"method": "ngramd", "num_speculative_tokens": K, "speculator_options": options}
    return scheduled.new_config(ours | speculative)


def serve(config, device, trace, in_flight, **sampling):
    """Return each step's requests with the positions that they had verified."""
    histories, steps = scheduled.Histories(), []
    speculator = scheduled.Ngramd(config, histories, DEVICES[device], seed=0)
    runner = scheduled.Runner(config, histories, speculator)
    execute = runner.execute

    def note_and_execute(output):
        drafts = output.scheduled_spec_decode_tokens
        steps.append({one: len(drafts.get(one, ())) for one in output.num_scheduled_tokens})
        return execute(output)

    runner.execute = note_and_execute
    sampling = functools.partial(scheduled.SamplingParams, **sampling)
    with contextlib.closing(speculator), mock.patch.object(scheduled, "SamplingParams", sampling):
        scheduled.serve(config, runner, trace, in_flight, len(trace) * RESPONSE_LEN)
    return steps


def changing_traffic():
    trace = traffic(("copies", 32), ("novel", 64), ("copies", 48))
    return serve(new_config(), "in between", trace, 16)


def mixed_traffic():
    return serve(new_config(), "in between", traffic(*[("copies", 1), ("novel", 1)] * 24), 16)


def own_class_and_table():
    config = new_config(num_speculative_tokens_per_batch_size=[(1, 2, 16), (3, 8, 5)])
    config.scheduler_config.scheduler_cls = OwnScheduler
    steps = serve(config, "memory-bound", traffic(("copies", 12)), 4)
    query_lens = config.get_decode_cudagraph_query_lens(K + 1)
    return {"steps": steps, "own steps": OwnScheduler.steps, "query lens": query_lens}


def foreign_class():
    ours = {"method": "ngramd", "num_speculative_tokens": K}
    try:
        EngineArgs(rig.MODEL, speculative_config=ours, scheduler_cls=dict).create_engine_config()
    except RuntimeError as error:
        return str(error)
    return ""


def limited():
    trace, extra_args = traffic(("copies", 3)), {"ngramd_max_draft_tokens": 0}
    configs = new_config(), new_config({"min_confidence": 0})
    return [serve(config, "memory-bound", trace, 1, extra_args=extra_args) for config in configs]


def ungoverned():
    config = new_config({"min_confidence": 0}, num_speculative_tokens=5)
    steps = serve(config, "compute-bound", traffic(("novel", 4)), 2)
    return {"steps": steps, "query lens": config.get_decode_cudagraph_query_lens(6)}


def adaptive():
    config = new_config()
    config.speculative_config.enable_adaptive_verification = True  # A CPU would be refused.
    scheduler = scheduled.new_scheduler(config)
    return [shorten(scheduler, batch) for batch in (8, 512)]


def shorten(scheduler, batch):
    requests = [SimpleNamespace(request_id=n, spec_token_ids=[-1] * K) for n in range(batch)]
    scheduler.draft_lengths.shorten(requests, is_mixed=True)
    return len(requests[-1].spec_token_ids)


def lockstep():
    """Return the widths that this replica gives after each exchange with two others."""
    config = new_config()
    config.parallel_config.data_parallel_size = 3
    with mock.patch.object(type(config.model_config), "is_moe", True):
        scheduler = scheduled.new_scheduler(config)
    widths = []
    for others in ([[7], [3]], [[0], [0]], [[-1], [-1]]):
        scheduler.update_dp_state([scheduler.collect_dp_state(), *others], False)
        widths.append(shorten(scheduler, 1))
    return widths


def count_graphs(method, k, batch_max):
    """Return the full decode graphs that vLLM's config lists for an H100, by their query length."""
    speculative = method and {"method": method, "num_speculative_tokens": k}
    sizes = {"max_num_seqs": batch_max, "max_num_batched_tokens": 8192}
    config = EngineArgs(rig.MODEL, speculative_config=speculative, **sizes).create_engine_config()
    compilation = config.compilation_config
    compilation.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    compilation.cudagraph_capture_sizes = compilation.max_cudagraph_capture_size = None
    config.model_config.enforce_eager = False
    config._set_cudagraph_sizes()
    shapes = decode_cudagraph_capture_shapes(
        compilation.decode_cudagraph_capture_request_sizes,
        config.get_decode_cudagraph_query_lens(k + 1),
        compilation.max_cudagraph_capture_size,
    )
    return {length: [rows for rows, own in shapes if own == length] for _, length in shapes}


def graphs():
    contenders = [(None, 0), ("suffix", 8), ("ngramd", 8), ("ngramd", K)]
    return [count_graphs(method, k, 1024) for method, k in contenders]


def recurrent():
    config = new_config()
    with mock.patch.object(type(config.model_config), "is_attention_free", True):
        ours = {"method": "ngramd", "num_speculative_tokens": K}
        arguments = EngineArgs(rig.MODEL, speculative_config=ours)
        speculative = arguments.create_speculative_config(
            config.model_config, config.parallel_config
        )
        config.speculative_config = speculative
        return config.get_decode_cudagraph_query_lens(speculative.num_speculative_tokens + 1)


if __name__ == "__main__":
    scenarios = [changing_traffic, mixed_traffic, own_class_and_table, foreign_class, limited]
    scenarios += [ungoverned, adaptive, lockstep, graphs, recurrent]
    results = {one.__name__: one() for one in scenarios}
    print(json.dumps(results))
