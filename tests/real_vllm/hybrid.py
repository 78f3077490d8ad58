"""Runs inside vLLM's environment: serve with a draft head, and write down what happened.

python -m tests.real_vllm.hybrid '{"head": "eagle", "tp": 1, "daemon": ..., "folder": ..., ...}'

Plain decoding, which the results are compared with, is that of transformers.
"""

import dataclasses
import json
import os
import random
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers

from ngramd.integration.vllm.flags import hybrid_arguments
from ngramd.integration.vllm.generations import Generation
from ngramd.shm.admin.control import read_status
from tests.real_vllm import rig
from tests.real_vllm.engine import NOVEL_PROMPTS, PROMPTS, generate, greedy, read_counters
from tests.support.processes import kill

HEAD_LEN = 2
SAMPLES = 150
SAMPLED_TOKENS = 4
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 48,
    "block_size": 32,
    "num_gpu_blocks_override": 6,
    "enable_prefix_caching": False,
    "disable_log_stats": False,
}
ALONE = {"ngramd_namespace": ""}


def tiny_llama_and_eagle(folder):
    """Triton's interpreter is quick only with a small vocabulary. The head has dummy weights."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    sizes |= {"num_attention_heads": 2, "num_hidden_layers": 1, "initializer_range": 0.35}
    config = transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"])
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    config.save_pretrained(folder / "head")
    head = {"model": str(folder / "head"), "draft_load_config": {"load_format": "dummy"}}
    rng = random.Random(0)
    prompts = [rng.choices(range(64), k=26) for _ in range(6)]
    return {"model": str(folder / "model"), "skip_tokenizer_init": True}, head, prompts


def gpt2_and_distilgpt2(_folder):
    encode = transformers.AutoTokenizer.from_pretrained(rig.MODEL).encode
    # Shuffled words are slow to decode, so these requests outgrow their blocks together.
    rng, words = random.Random(0), encode(" ".join(PROMPTS))
    prompts = [*map(encode, NOVEL_PROMPTS), *(rng.sample(words, 26) for _ in range(3))]
    return {"model": rig.MODEL}, {"model": "distilbert/distilgpt2"}, prompts


MODELS = {"eagle": tiny_llama_and_eagle, "draft_model": gpt2_and_distilgpt2}


class Run:
    def __init__(self, llm, prompts):
        self.llm, self.prompts = llm, prompts
        name = llm.llm_engine.model_config.model
        self._plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self._scheduler = llm.llm_engine.engine_core.engine_core.scheduler

    def rank_next(self, tokens):
        """Return the two likeliest next tokens, each with its probability."""
        with torch.no_grad():
            best = self._plain(torch.tensor([tokens])).logits[0, -1].softmax(0).topk(2)
        return list(zip(best.indices.tolist(), best.values.tolist(), strict=True))

    def rank_greedily(self, prompt, count):
        ranked = []
        for _ in range(count):
            ranked.append(self.rank_next(prompt + [one[0][0] for one in ranked]))
        return ranked

    def serve(self, prompts, sampling, on_step=lambda _step: None):
        """Return the outputs, vLLM's counts, and each step's verified positions by request."""
        steps, update, before = [], self._scheduler.update_from_output, read_counters(self.llm)

        def note_and_update(scheduled, output):
            if drafts := scheduled.scheduled_spec_decode_tokens:
                steps.append(list(map(len, drafts.values())))
                on_step(len(steps))
            return update(scheduled, output)

        with mock.patch.object(self._scheduler, "update_from_output", note_and_update):
            outputs = generate(self.llm, [{"prompt_token_ids": one} for one in prompts], sampling)
        counts = {name: value - before[name] for name, value in read_counters(self.llm).items()}
        return {"outputs": outputs, "counts": counts, "steps": steps}

    def decode(self, prompts, count, on_step=lambda _step: None, **extra_args):
        result = self.serve(prompts, greedy(count, extra_args=extra_args), on_step)
        plain = [[one[0][0] for one in self.rank_greedily(prompt, count)] for prompt in prompts]
        return result | {"plain": plain}

    def sample(self):
        """The likeliest response is predicted, so that we draft it and overrule the head."""
        ranked = self.rank_greedily(self.prompts[1], SAMPLED_TOKENS)
        extra_args = ALONE | {"ngramd_prediction": self.prompts[1] + [one[0][0] for one in ranked]}
        sampling = [
            greedy(SAMPLED_TOKENS, temperature=1, seed=seed, extra_args=extra_args)
            for seed in range(SAMPLES)
        ]
        return self.serve([self.prompts[1]] * SAMPLES, sampling) | {"ranked": ranked}


def main(job):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm

    from ngramd.integration.vllm import hybrid_speculator

    if job["head"] == "eagle":  # It then gives its confidences, as it would beside a large model.
        hybrid_speculator.CONFIDENCES_HIDDEN_SIZE_MIN = 0
    folder, daemon = Path(job["folder"]), job["daemon"]
    model, head, prompts = MODELS[job["head"]](folder)
    head |= {"method": job["head"], "num_speculative_tokens": HEAD_LEN}
    arguments = {"speculative_config": head}
    if daemon:
        options = {"name": daemon, "namespace": "team", "deadline_ms": None, "engine_name": "e"}
        arguments = hybrid_arguments(Generation.V2, head, None, options)
    run = Run(vllm.LLM(**ENGINE, **model, **arguments, tensor_parallel_size=job["tp"]), prompts)
    results = {name: run.decode(prompts[:1], 24) for name in ("novel", "repeated")}
    if daemon:
        results["usage"] = dataclasses.asdict(read_status(daemon).by_engine["e"])
        results["limited"] = run.decode(prompts[:1], 12, ngramd_max_draft_tokens=0)
        results["crowded"] = run.decode(prompts[2:5], 16)
        results["sampled"] = job["samples"] and run.sample()
        pid = read_status(daemon).pid
        results["killed"] = run.decode(prompts[:2], 16, lambda step: step == 2 and kill(pid))
    results["last"] = run.decode(prompts[:1], 12)
    (folder / "results.json").write_text(json.dumps(results))
    run.llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
