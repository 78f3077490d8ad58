"""Runs inside vLLM's environment: give flags to TRL's own parser and trainer."""

import json
import sys
from pathlib import Path
from unittest import mock

from trl.scripts import grpo, vllm_serve


def configure(config, model):
    """Return where the trainer generates, and the server that TRL would start for it."""
    with mock.patch("os.execve") as execve:
        vllm_serve.main(vllm_serve.ScriptArguments(model))
    _, command, variables = execve.call_args.args
    fields = ("use_vllm", "vllm_mode", "vllm_server_host")
    return {
        "trainer": {name: getattr(config, name) for name in fields},
        "command": command,
        "dev_mode": variables["VLLM_SERVER_DEV_MODE"],
    }


def train(config, model, prompt):
    """Train on one prompt, and return the metrics of each step."""
    import pyarrow
    from datasets import Dataset
    from trl import GRPOTrainer
    from trl.generation.vllm_client import VLLMClient
    from trl.generation.vllm_generation import VLLMGeneration

    def reward(completions, **_):
        return [float(len(completion)) for completion in completions]

    def reset_cache(generation):
        generation.vllm_client.reset_prefix_cache()

    # The fingerprint is given because datasets cannot compute one with this pyarrow.
    dataset = Dataset(pyarrow.table({"prompt": [prompt]}), fingerprint="one-prompt")
    # NCCL needs GPUs, so the server keeps the weights that it started with.
    with (
        mock.patch.object(VLLMClient, "_check_weight_transfer"),
        mock.patch.object(VLLMGeneration, "sync_weights", reset_cache),
    ):
        trainer = GRPOTrainer(model, reward, config, dataset)
        trainer.train()
    return {
        "has_masks": trainer.vllm_generation.return_sampling_mask,
        "steps": trainer.state.log_history[:-1],
    }


def main(job):
    _, config, model, _ = grpo.make_parser().parse_args_and_config(job["arguments"])
    path = model.model_name_or_path
    result = train(config, path, job["prompt"]) if "prompt" in job else configure(config, path)
    Path(job["out"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
