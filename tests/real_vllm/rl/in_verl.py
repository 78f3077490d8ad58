"""Runs inside vLLM's environment: give overrides to verl's own config code and rollout server."""

import asyncio
import json
import sys
from pathlib import Path
from unittest import mock

import hydra
import torch
import verl
from transformers import AutoModelForCausalLM
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer
from vllm.engine.arg_utils import AsyncEngineArgs


def build_server(overrides):
    with hydra.initialize_config_dir(f"{verl.__path__[0]}/trainer/config", version_base=None):
        config = hydra.compose("ppo_trainer", overrides).actor_rollout_ref
    # The server is a Ray actor, and Ray would probe a public address to learn this node's own.
    with mock.patch(f"{vLLMHttpServer.__module__}.ray") as ray:
        ray.util.get_node_ip_address.return_value = "127.0.0.1"
        ray.get_runtime_context().get_job_id.return_value = "1"
        return vLLMHttpServer(config.rollout, config.model, RolloutMode.HYBRID, [], 0, 0, 1, 1, "")


async def configure(server):
    """Return the engine's config, in place of starting the engine."""
    with mock.patch.object(server, "run_server") as run_server:
        await server.launch_server()
    config = AsyncEngineArgs.from_cli_args(*run_server.call_args.args).create_engine_config()
    fields = ("method", "model", "num_speculative_tokens")
    return {
        "speculative_config": {name: getattr(config.speculative_config, name) for name in fields},
        "additional_config": config.additional_config,
    }


def largest_error(model, prompt, sample, temperature):
    """Compare a sample's logprobs with those that a trainer would compute."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + sample.token_ids])).logits[0, len(prompt) - 1 : -1]
    expected = (logits / temperature).log_softmax(1)[range(len(logits)), sample.token_ids]
    return float((expected - torch.tensor(sample.log_probs)).abs().max())


async def roll_out(server, text, epochs):
    """Sample a group per epoch as verl's agent loop does, and return each sample's error."""
    config, prompt = server.config, server.model_config.tokenizer.encode(text)
    sampling = {name: config[name] for name in ("temperature", "top_p", "top_k")}
    sampling |= {"repetition_penalty": 1.0, "logprobs": config.calculate_log_probs}
    await server.launch_server()
    samples = []
    try:
        for epoch in range(epochs):
            group = (server.generate(prompt, {**sampling}, f"{epoch}-{i}") for i in range(config.n))
            samples += await asyncio.gather(*group)
            # verl does the same around each weight update.
            await server.abort_all_requests()
            await server.clear_kv_cache()
            await server.set_global_steps(epoch + 1)
            await server.resume_generation()
    finally:
        server.engine.shutdown()
    model = AutoModelForCausalLM.from_pretrained(server.model_config.path, dtype=torch.float32)
    return [largest_error(model, prompt, sample, config.temperature) for sample in samples]


async def main(job):
    server = build_server(job["arguments"])
    work = roll_out(server, job["prompt"], job["epochs"]) if "prompt" in job else configure(server)
    Path(job["out"]).write_text(json.dumps(await work))


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1])))
