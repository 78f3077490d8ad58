"""Runs inside vLLM's environment: drive its real asynchronous scheduler, and print what it did.

python -m tests.real_vllm.scheduling DAEMON
"""

import contextlib
import functools
import json
import random
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from vllm import EngineArgs
from vllm.config import CUDAGraphMode
from vllm.config.compilation import decode_cudagraph_capture_shapes
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from benchmarks.engine import scheduled
from benchmarks.engine.devices import DEVICES
from benchmarks.engine.scheduled_head import Head, Hybrid, write_eagle_head
from benchmarks.support.heads import Guesses
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.integration.vllm import heads
from ngramd.integration.vllm.flags import hybrid_arguments
from ngramd.integration.vllm.generations import Generation
from ngramd.integration.vllm.heads import read_head_len
from ngramd.shm.admin.switches import Switch, set_switch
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


def serve(config, device, trace, in_flight, on_step=lambda _steps: None, **sampling):
    """Return each step's requests with the positions that they had verified."""
    histories, steps = scheduled.Histories(), []
    if read_head_len(config.speculative_config):  # Its head is right at every other token.
        guessed = ([token * (n % 2) for n, token in enumerate(one.response)] for one in trace)
        head = Head(histories, [Guesses(one, []) for one in guessed])
        speculator = Hybrid(config, histories, DEVICES[device], 0, head)
    else:
        speculator = scheduled.Ngramd(config, histories, DEVICES[device], seed=0)
    runner = scheduled.Runner(config, histories, speculator)
    execute = runner.execute

    def note_and_execute(output):
        drafts = output.scheduled_spec_decode_tokens
        steps.append({one: len(drafts.get(one, ())) for one in output.num_scheduled_tokens})
        on_step(len(steps))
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


def switched():
    """Return the lengths in each 200 steps, after which the engine's switch changes."""
    settings = [Switch("on"), Switch("off"), Switch("on", 3), Switch("shadow"), Switch("on")]
    results = []
    for name, options in (("governed", {}), ("fixed", {"min_confidence": 0})):

        def on_step(steps, name=name):
            if steps % 200 == 0 and steps < 1000:
                set_switch(sys.argv[1], name, settings[steps // 200 - 1])

        config = new_config(options | {"engine_name": name, "mode": "off"})
        steps = serve(config, "memory-bound", traffic(("copies", 130)), 2, on_step)
        results.append([steps[start + 140 : start + 200] for start in range(0, 1000, 200)])
    return results


def new_hybrid(**own):
    with tempfile.TemporaryDirectory() as folder:
        head = write_eagle_head(Path(folder), 3) | own
        options = {"name": sys.argv[1], "deadline_ms": None}
        return scheduled.new_config(*hybrid_arguments(Generation.V2, head, None, options).values())


def hybrid():
    config = new_hybrid()
    trace = traffic(("copies", 32), ("novel", 64))
    tabled = new_hybrid(num_speculative_tokens_per_batch_size=[(1, 2, 3), (3, 8, 1), (9, 99, 0)])
    with mock.patch.object(type(config.model_config), "is_attention_free", True):
        recurrent_k = heads._find_costly_length(config)
    return {
        "steps": serve(config, "in between", trace, 8),
        "query lens": [one.get_decode_cudagraph_query_lens(K + 1) for one in (config, tabled)],
        "lookahead": config.num_lookahead_tokens,
        "refusal": _refusal(new_hybrid, prefill_skip_draft_verification=True),
        "recurrent": recurrent_k,
    }


def _refusal(build, **options):
    try:
        build(**options)
    except RuntimeError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    scenarios = [changing_traffic, mixed_traffic, own_class_and_table, foreign_class, limited]
    scenarios += [ungoverned, adaptive, lockstep, graphs, recurrent, switched, hybrid]
    results = {one.__name__: one() for one in scenarios}
    print(json.dumps(results))
