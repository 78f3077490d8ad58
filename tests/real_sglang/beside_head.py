"""One real SGLang engine with a draft head, which runs a job's workloads in SGLang's own venv."""

import json
import random
import sys
import tempfile
from pathlib import Path

from ngramd.shm.admin.control import read_status
from tests.real_sglang import plans
from tests.support.processes import kill

HEAD_LEN, TOKENS = 3, 48
PROMPTS = [random.Random(length).choices(range(512), k=length) for length in (5, 9, 70, 20)]
NARROW, WIDE = [[HEAD_LEN, 0]], [[15, 0]]
CHANGING = [[7, 0], [0, 0], [32, 0], [3, 0], [15, 0]]
HEAD_ALONE = {"ngramd_max_draft_tokens": 0}
ATTEMPTS_MAX = 30


class Workloads:
    def __init__(self, engine, model, job):
        self._engine, self._model, self._job = engine, model, job

    def alone(self):
        """One request runs at a time, so none is retracted and its steps can be compared."""
        return [self._generate([prompt], NARROW, HEAD_ALONE)[0] for prompt in PROMPTS]

    def repeated(self):
        extras = {"ngramd_namespace": "repeated"}
        return [self._generate(PROMPTS, CHANGING, extras) for _ in range(2)]

    def staggered(self):
        """Some requests wait for others to end, so that prefills come between their steps."""
        lengths = [TOKENS, 7, 20, 13, 30, TOKENS]
        extras = {"ngramd_namespace": "staggered"}
        return self._generate([*PROMPTS, *PROMPTS[2:]], CHANGING, extras, lengths)

    def shared(self):
        def answer(**extras):
            return self._generate(PROMPTS[:1], WIDE, extras)[0]

        first = answer(ngramd_namespace="ada")
        return {
            "first": first,
            "again": answer(ngramd_namespace="ada"),
            "another tenant": answer(ngramd_namespace="bob"),
            "predicted": answer(ngramd_prediction=first["tokens"]),
            "limited": answer(ngramd_namespace="ada", **HEAD_ALONE),
        }

    def governed(self):
        """Repeat a request until the governor has widened its steps."""
        answers = []
        while len(answers) < ATTEMPTS_MAX and not (answers and is_drafted(answers[-1])):
            answers += self._generate(PROMPTS[1:2], plans.GOVERNED, {"ngramd_namespace": "auto"})
        return answers

    def sampled(self):
        extras, sampling = {"ngramd_namespace": "sampled"}, {"temperature": 1, "sampling_seed": 1}
        return [self._generate(PROMPTS[:2], plan, extras, **sampling) for plan in (NARROW, WIDE)]

    def at_the_contexts_end(self):
        """The request is the longest that SGLang takes with the head alone."""
        length = self._model.config.max_position_embeddings - TOKENS - (HEAD_LEN + 1)
        return self._generate([(PROMPTS[2] * 4)[:length]], WIDE, {})

    def recapture(self):
        self._engine.flush_cache()  # See `replayed_graphs`.

    def killed(self):
        """Kill the daemon while it drafts for a response, and then go on without one."""
        pids = [read_status(self._job["daemon"]).pid]
        plans.dictate(plans.GOVERNED)
        length = 4 * TOKENS
        sampling = {"temperature": 0, "max_new_tokens": length}
        sampling["custom_params"] = {"ngramd_namespace": "repeated"}
        for part in self._engine.generate(None, sampling, PROMPTS[0], stream=True):
            if pids and part["meta_info"]["completion_tokens"] > 1:
                kill(pids.pop())
        during = self._describe(PROMPTS[0], part)
        extras = sampling["custom_params"]
        after = [self._generate([prompt], plans.GOVERNED, extras)[0] for prompt in PROMPTS]
        return {"during": during, "after": after}

    def counters(self):
        (counters,) = read_status(self._job["daemon"]).by_engine.values()
        return {"accepted": counters.accepted_tokens, "by the head": counters.head_accepted_tokens}

    def _generate(self, prompts, plan, extras, lengths=None, **sampling):
        plans.dictate(plan)
        sampling = {"temperature": 0, "custom_params": extras} | sampling
        samplings = [sampling | {"max_new_tokens": n} for n in lengths or [TOKENS] * len(prompts)]
        answers = self._engine.generate(None, samplings, prompts, return_logprob=True)
        return list(map(self._describe, prompts, answers))

    def _describe(self, prompt, answer):
        """Compare the answer with what transformers gives for each of its positions."""
        import torch

        tokens, info = answer["output_ids"], answer["meta_info"]
        logits = self._model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        expected = logits.log_softmax(1)[range(len(tokens)), tokens].tolist()
        logprobs = [chosen[0] for chosen in info.get("output_token_logprobs", ())]
        errors = [abs(one - other) for one, other in zip(logprobs, expected, strict=False)]
        return {
            "tokens": tokens,
            "greedy tokens": logits.argmax(1).tolist(),
            "logprob error": max(errors, default=None),
            "steps": info["spec_verify_ct"],
            "retractions": info.get("num_retractions"),
            "widths": plans.read_widths(),
        }


def is_drafted(answer):
    """Return whether it took fewer steps than even a perfect head would."""
    return answer["steps"] < (TOKENS - 1) / (HEAD_LEN + 1)


def main(job):
    import sglang

    from tests.real_sglang.small_head import build_head, build_model

    with tempfile.TemporaryDirectory() as name:
        model = build_model(name, has_experts="attn_dp_size" in job["engine"])
        build_head(head := Path(name, "head"), model, job["engine"]["speculative_algorithm"])
        engine = sglang.Engine(
            model_path=name, speculative_draft_model_path=str(head), **job["engine"]
        )
        try:
            workloads = Workloads(engine, model, job)
            found = {workload: getattr(workloads, workload)() for workload in job["workloads"]}
        finally:
            engine.shutdown()
    Path(job["out"]).write_text(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
