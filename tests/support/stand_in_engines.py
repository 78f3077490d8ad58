"""Wrap each vLLM adapter in an engine that has no model. A test says what it samples."""

import functools
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.engine.gpu_runner import StandInV2Runner
from benchmarks.support.stand_in_runner import (
    RequestState,
    StandInRunner,
    new_sampling_params,
    new_vllm_config,
)
from ngramd.integration.distributed.transfers import HOST
from ngramd.integration.vllm.hybrid_proposer import HybridProposer
from ngramd.integration.vllm.v2_proposer import V2Proposer

K = 5
HEAD_LEN = 2
ROWS = 6
MAX_MODEL_LEN = 200
LOOKUP = {"prompt_lookup_min": 1, "prompt_lookup_max": 6}
UNSENT = object()


def new_config(**options):
    return new_vllm_config({"deadline_ms": None, **options}, K, ROWS, MAX_MODEL_LEN)


def with_salt(new_req_data, salt):
    """Set the salt as the plug-in does. `UNSENT` leaves it out, as vLLM alone does."""
    new_req_data.ngramd_cache_salt = salt
    if salt is UNSENT:
        del new_req_data.ngramd_cache_salt
    return new_req_data


def has_drafts(k, sampled):
    """Return whether vLLM would use what a V2 step returns."""
    return k != 0 and any(sampled.values())


class V1Engine(StandInRunner):
    def __init__(self, config):
        super().__init__(config)
        self.histories, self._drafts = {}, {}

    def add(self, request_id, prompt, extra_args=None, sampling=None, salt=None, **state):
        self.histories[request_id] = list(prompt)
        state = {"prompt_token_ids": prompt, "num_prompt_tokens": len(prompt)} | state
        sampling_params = new_sampling_params(extra_args, **sampling or {})
        state = RequestState(**state, sampling_params=sampling_params)
        vars(state).pop("ngramd_cache_salt", None)
        data = with_salt(SimpleNamespace(req_id=request_id, state=state), salt)
        self._update_states(SimpleNamespace(scheduled_new_reqs=[data], num_scheduled_tokens={}))

    def _update_states(self, scheduler_output):
        for data in scheduler_output.scheduled_new_reqs:
            self.requests[data.req_id] = data.state
        if scheduler_output.scheduled_new_reqs:
            self.input_batch.req_ids = []

    def sample(self, **sampled):
        """Run a step in which vLLM calls no proposer."""
        drafts = {name: self._drafts.pop(name, []) for name in sampled}
        scheduled = {name: 1 + len(draft) for name, draft in drafts.items()}
        self._update_states(
            SimpleNamespace(
                scheduled_new_reqs=[],
                num_scheduled_tokens=scheduled,
                total_num_scheduled_tokens=sum(scheduled.values()),
                scheduled_spec_decode_tokens=drafts,
            )
        )
        for request_id, new_tokens in sampled.items():
            self.histories[request_id] += new_tokens
            self.requests[request_id].output_token_ids += new_tokens

    def step(self, **sampled):
        if self.input_batch.req_ids != list(sampled):
            self.input_batch.req_ids = list(sampled)
        self.sample(**sampled)
        tokens = np.full((ROWS, MAX_MODEL_LEN), 1, np.int32)
        lengths = np.zeros(ROWS, np.int32)
        for row, request_id in enumerate(sampled):
            history = self.histories[request_id]
            tokens[row, : len(history)] = history
            lengths[row] = len(history)
        drafts = self.drafter.propose(list(sampled.values()), lengths, tokens, slot_mappings=None)
        self._drafts = dict(zip(sampled, drafts, strict=True))
        return drafts

    def finish(self, request_id):
        del self.requests[request_id]

    def close(self):
        self.drafter._core.close()


class V2Engine(StandInV2Runner):
    def __init__(self, config, device=HOST, proposer=V2Proposer, group=None, **options):
        super().__init__(config, device, functools.partial(proposer, group=group, **options))

    def add(self, *arguments, salt=None, **options):
        add_request = self.speculator.add_request
        self.speculator.add_request = lambda slot, data: add_request(slot, with_salt(data, salt))
        try:
            super().add(*arguments, **options)
        finally:
            self.speculator.add_request = add_request

    def step(self, k=None, **sampled):
        planned = self.plan_step(sampled)
        self.sample(planned)
        drafts = self.propose(planned, num_speculative_tokens=k)
        assert drafts.dtype == torch.int64
        self.output = SimpleNamespace(req_ids=planned.input_batch.req_ids)
        self.speculator.attach_plan(self.output)
        return drafts.tolist() if has_drafts(k, sampled) else None

    def close(self):
        self.speculator.shutdown()


class HybridEngine(V2Engine):
    """A test also says what the head drafts: HEAD_LEN tokens for each row."""

    def __init__(self, config, device=HOST, **options):
        config.speculative_config.ngramd_head_len = HEAD_LEN
        super().__init__(config, device, HybridProposer, **options)

    def propose_beside(self, planned, run_head):
        batch, counts = planned.input_batch, planned.num_sampled
        return self.speculator.propose_beside(run_head, HEAD_LEN, batch, counts, None, K)

    def step(self, head, **sampled):
        planned = self.plan_step(sampled)
        self.sample(planned)
        tokens = torch.tensor(head, device=self._device)
        drafts = self.propose_beside(planned, lambda: (tokens, None))
        self.output = SimpleNamespace(req_ids=planned.input_batch.req_ids)
        self.speculator.attach_plan(self.output)
        return drafts.tolist()
