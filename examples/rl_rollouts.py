"""RL rollouts in vLLM on a Ray cluster, with a daemon on each node and one corpus among them.

    python examples/rl_rollouts.py --model HuggingFaceTB/SmolLM2-135M-Instruct

Run it on a node of a running cluster. Each group's samples are dealt out among the nodes, and
help each other while they are being written. Between epochs the engines sleep and take new weights,
and the daemons keep what they have learnt. There is no trainer here: the weights are read again.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ngramd.integration.vllm.flags import engine_arguments
from ngramd.integration.vllm.generations import installed_generation
from ngramd.shm import PrivateDaemon

PROMPTS = [
    "Question: A train goes 60 km in 45 minutes. What is its speed? Think step by step.\nAnswer:",
    "Question: What is the sum of the numbers from 1 to 20? Think step by step.\nAnswer:",
]


class NodeDaemon:
    """An actor of its own, so that the corpus outlasts any engine."""

    def __init__(self, fleet: str) -> None:
        self._daemon = PrivateDaemon(fleet=fleet)

    def name(self) -> str:
        return self._daemon.name


class Engine:
    def __init__(self, daemon_name: str, seed: int, arguments: argparse.Namespace) -> None:
        from vllm import LLM
        from vllm.platforms import current_platform

        options = {"name": daemon_name, "namespace": "rollouts"} | arguments.ngramd_options
        self._llm = LLM(
            arguments.model,
            seed=seed,
            disable_log_stats=False,
            enable_sleep_mode=current_platform.is_sleep_mode_available(),
            **engine_arguments(installed_generation(), arguments.k, options),
            **arguments.engine_options,
        )

    def generate(self, prompts: list[str], **sampling: Any) -> tuple[int, int]:
        """Return the tokens written, and how many of them came from drafts."""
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
    parser.add_argument("--samples", type=int, default=4, help="of each prompt, on each node")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("-k", type=int, default=8, help="the longest draft")
    parser.add_argument("--engine-options", type=json.loads, default={}, help="JSON, for LLM()")
    parser.add_argument("--ngramd-options", type=json.loads, default={}, help="JSON, for the shim")
    return parser.parse_args()


def start_engines(arguments: argparse.Namespace) -> tuple[list[Any], list[Any]]:
    """One on each node that has a GPU, or else on every node. Keep the daemons' handles."""
    context = ray.get_runtime_context()
    fleet = f"ray://{context.gcs_address}#job-{context.get_job_id()}"
    nodes = [node for node in ray.nodes() if node["Alive"]]
    with_gpus = [node for node in nodes if node["Resources"].get("GPU")]
    daemons, engines = [], []
    for seed, node in enumerate(with_gpus or nodes):
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        daemon = ray.remote(num_cpus=0, scheduling_strategy=there)(NodeDaemon).remote(fleet)
        engine_class = ray.remote(num_gpus=int(bool(with_gpus)), scheduling_strategy=there)(Engine)
        engines.append(engine_class.remote(daemon.name.remote(), seed, arguments))
        daemons.append(daemon)
    return daemons, engines


def main() -> None:
    arguments = parse_arguments()
    prompts = json.loads(arguments.prompts.read_bytes()) if arguments.prompts else PROMPTS
    sampling = {"temperature": arguments.temperature, "max_tokens": arguments.max_tokens}
    ray.init("auto")
    _daemons, engines = start_engines(arguments)
    for epoch in range(arguments.epochs):
        if epoch:
            ray.get([engine.sleep.remote() for engine in engines])
            ray.get([engine.wake_with_new_weights.remote() for engine in engines])
        calls = [one.generate.remote(prompts, n=arguments.samples, **sampling) for one in engines]
        tokens, accepted = map(sum, zip(*ray.get(calls), strict=True))
        print(f"epoch {epoch + 1}: {tokens} tokens, {accepted / tokens:.0%} of them from drafts")


if __name__ == "__main__":
    main()
