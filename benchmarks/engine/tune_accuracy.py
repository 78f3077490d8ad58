"""What `ngramd tune --server` predicts, over the gain that real vLLM then shows.

Run it in vLLM's environment. The cases and the method are those of `engine_speed`. `tune` is given
the responses of the engine with no speculation, and measures a `vllm serve` of the same model.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import click

from benchmarks.engine.engine_speed import (
    HEADLINE_CASES,
    MODEL,
    OURS,
    PLAIN,
    Case,
    add_up,
    choose_engines,
    shuffled_prompts,
)
from benchmarks.engine.engines import STAY_ON_THIS_HOST, Progress, Workload, running_engines
from benchmarks.support.common import Figure, print_heading, print_row, report, traces_argument
from benchmarks.support.fleet_servers import free_port
from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.cli.logs.traces import Log

K, PROMPT_LEN_MAX, RESPONSE_LEN_MAX = 8, 1792, 128
CASES = [case for case in HEADLINE_CASES if not case.is_steady]
ENGINE = {"dtype": "float32", "max_model_len": 2048, "max_num_seqs": 64}


def race(traces: Path, folder: Path) -> dict[Case, dict[str, Progress]]:
    """Write each case's log into the folder."""
    tokenizer, results = Tokenizer(MODEL), {}
    logs = {case.trace: Log([traces / f"{case.trace}.jsonl"], tokenizer) for case in CASES}
    sources = {trace: shuffled_prompts(log, PROMPT_LEN_MAX, 0) for trace, log in logs.items()}
    common = ENGINE | {"model": MODEL, "enforce_eager": True}
    contenders = {name: common | choose_engines(K, K, [], {})[name] for name in (PLAIN, OURS)}
    with running_engines(contenders) as engines:
        engines.race(Workload([tokenizer.encode("one two three four five " * 3)], 1, 8))
        for case in CASES:
            rounds = [list(islice(sources[case.trace], case.requests)) for _ in range(case.rounds)]
            workloads = (Workload(prompts, case.in_flight, RESPONSE_LEN_MAX) for prompts in rounds)
            results[case] = add_up(list(map(engines.race, workloads)))
            with (folder / str(case)).open("w") as log:
                for number, prompt in enumerate(one for prompts in rounds for one in prompts):
                    response = results[case][PLAIN].responses[number]
                    print(json.dumps({"prompt": prompt, "response": response}), file=log)
    return results


@contextlib.contextmanager
def serving() -> Iterator[str]:
    port, opener = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items()]
    # `vllm serve` looks up a distribution called "vllm", which the CPU build is not.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", MODEL, *flags]
    command += ["--enforce-eager", "--host=127.0.0.1", f"--port={port}"]
    variables = os.environ | STAY_ON_THIS_HOST | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with subprocess.Popen(command, env=variables, stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                time.sleep(1)
                with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
                    break
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def tune(log: Path, url: str, concurrency: int) -> Any:
    flags = [f"--server={url}", f"--concurrency={concurrency}", f"--k-max={K}", "--json"]
    command = [sys.executable, "-m", "ngramd.cli", "tune", str(log), *flags]
    return json.loads(subprocess.check_output(command, env=os.environ | {"no_proxy": "127.0.0.1"}))


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        results = race(traces, Path(folder))
        with serving() as url:
            tuned = {case: tune(Path(folder, str(case)), url, case.in_flight) for case in results}
    print_heading("", "verify cost", "tokens per second", "predicted", "gain", "predicted")
    for case, result in results.items():
        ours = tuned[case]["advice"][0]["drafters"][-1]
        gain = result[OURS].tokens_per_s / result[PLAIN].tokens_per_s
        speeds = f"{result[OURS].tokens_per_s:.1f}", f"{ours['estimated_tokens_per_second']:.1f}"
        gains = f"{gain:.2f}", f"{ours['estimated_speedup']:.2f}"
        print_row(
            f"{case.trace}, {case.in_flight}", f"{tuned[case]['verify_cost']:.3f}", *speeds, *gains
        )
        errors.append(abs(ours["estimated_speedup"] / gain - 1))
    report([Figure("the largest error of a predicted gain", max(errors), 0.15)])


if __name__ == "__main__":
    main()
