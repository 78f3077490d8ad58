"""Run RL rollouts in vLLM on a Ray cluster, with a daemon on each node and one shared corpus.

    python examples/rl_rollouts.py --model HuggingFaceTB/SmolLM2-135M-Instruct

Run it on a node of a running cluster. Each prompt's samples are spread over the nodes, and draft
from each other while they are generated. Between epochs the engines sleep and load new weights,
and the daemons keep their corpus. There is no trainer here, so the same weights are loaded again.
"""

import argparse
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ngramd.daemon.fleet.ray_log import start_log_actor
from ngramd.integration.vllm.flags import engine_arguments
from ngramd.integration.vllm.generations import installed_generation
from ngramd.shm import PrivateDaemon

PROMPTS = [
    "Question: A train goes 60 km in 45 minutes. What is its speed? Think step by step.\nAnswer:",
    "Question: What is the sum of the numbers from 1 to 20? Think step by step.\nAnswer:",
]


class NodeDaemon:
    """Run the daemon in an actor of its own, so that the corpus outlasts any engine."""

    def __init__(self, fleet: str) -> None:
        self._daemon = PrivateDaemon(fleet=fleet)

    def name(self) -> str:
        return self._daemon.name

    def close(self) -> None:
        """Call this before the actor ends, or Ray kills the daemon before its last save."""
        self._daemon.close()


class Engine:
    def __init__(
        self, daemon_name: str, namespace: str, seed: int, arguments: argparse.Namespace
    ) -> None:
        from vllm import LLM
        from vllm.platforms import current_platform

        options = {"name": daemon_name, "namespace": namespace} | arguments.ngramd_options
        self._llm = LLM(
            arguments.model,
            seed=seed,
            disable_log_stats=False,
            enable_sleep_mode=current_platform.is_sleep_mode_available(),
            **engine_arguments(installed_generation(), arguments.k, options),
            **arguments.engine_options,
        )

    def generate(self, prompts: list[str], **sampling: Any) -> tuple[int, int]:
        """Return how many tokens were generated, and how many of them came from drafts."""
        from vllm import SamplingParams

        before = self._count_accepted()
        results = self._llm.generate(prompts, SamplingParams(**sampling), use_tqdm=False)
        tokens = sum(len(sample.token_ids) for result in results for sample in result.outputs)
        return tokens, self._count_accepted() - before

    def sleep(self) -> None:
        self._llm.sleep(level=1)

    def wake_with_new_weights(self) -> None:
        self._llm.wake_up()
        self._llm.collective_rpc("reload_weights")

    def _count_accepted(self) -> int:
        name = "vllm:spec_decode_num_accepted_tokens"
        return sum(metric.value for metric in self._llm.get_metrics() if metric.name == name)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompts", type=Path, help="a JSON list of strings")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--samples", type=int, default=4, help="per prompt, on each node")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("-k", type=int, default=8, help="the longest draft")
    parser.add_argument("--engine-options", type=json.loads, default={}, help="JSON, for LLM()")
    parser.add_argument(
        "--ngramd-options", type=json.loads, default={}, help="JSON, for the adapter"
    )
    return parser.parse_args()


def choose_nodes(engine_options: dict[str, Any]) -> tuple[list[str], int]:
    """Return the ids of the nodes that can run an engine, and the GPUs that one engine needs."""
    gpus = {
        node["NodeID"]: node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]
    }
    if not (most := max(gpus.values())):
        return list(gpus), 0
    needed = engine_options.get("tensor_parallel_size", 1)
    needed *= engine_options.get("pipeline_parallel_size", 1)
    if needed > most:
        raise SystemExit(f"an engine needs {needed} GPUs, and no node has more than {most:g}")
    return [node for node, count in gpus.items() if count >= needed], needed


@contextlib.contextmanager
def running_engines(arguments: argparse.Namespace) -> Iterator[list[Any]]:
    """Yield an engine for each node, beside a daemon of its own."""
    nodes, gpus = choose_nodes(arguments.engine_options)
    context = ray.get_runtime_context()
    job = f"job-{context.get_job_id()}"  # This job gets its own fleet and namespace.
    fleet = f"ray://{context.gcs_address}#{job}"
    _log = start_log_actor(job)  # Started here, it ends with this job, however that ends.
    daemons, engines = [], []
    try:
        for seed, node in enumerate(nodes):
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            daemon = ray.remote(num_cpus=0, scheduling_strategy=there)(NodeDaemon).remote(fleet)
            daemons.append(daemon)
            engine_class = ray.remote(num_gpus=gpus, scheduling_strategy=there)(Engine)
            engines.append(engine_class.remote(daemon.name.remote(), job, seed, arguments))
        yield engines
    finally:  # Unlike ray.get, ray.wait waits for the others if one has died.
        ray.wait([daemon.close.remote() for daemon in daemons], num_returns=len(daemons))


def main() -> None:
    arguments = parse_arguments()
    prompts = json.loads(arguments.prompts.read_bytes()) if arguments.prompts else PROMPTS
    sampling = {
        "n": arguments.samples,
        "temperature": arguments.temperature,
        "max_tokens": arguments.max_tokens,
    }
    ray.init("auto")
    with running_engines(arguments) as engines:
        for epoch in range(arguments.epochs):
            if epoch:
                ray.get([engine.sleep.remote() for engine in engines])
                ray.get([engine.wake_with_new_weights.remote() for engine in engines])
            calls = [one.generate.remote(prompts, **sampling) for one in engines]
            tokens, accepted = map(sum, zip(*ray.get(calls), strict=True))
            share = accepted / tokens
            print(f"epoch {epoch + 1}: {tokens} tokens, {share:.0%} of them from drafts")


if __name__ == "__main__":
    main()
