"""Mimic SGLang's scheduler without a model. A test says what each response is."""

import array
from types import SimpleNamespace

import numpy as np

from ngramd.integration.core.engine import Engine, Model
from ngramd.integration.core.options import parse_adapter_options
from ngramd.integration.sglang.proposer import ON_DEVICE, SglangProposer
from ngramd.shm.client.governor.verifier import Verifier
from ngramd.shm.log import logger

NODES = 7
EOS = 2
VOCABULARY = {"a": 0, "b": 1}


class Req:
    def __init__(self, rid, prompt, response, custom_params=None, **sampling):
        self.rid, self.response = rid, response
        self.origin_input_ids_unpadded, self.output_ids = array.array("q", prompt), array.array("q")
        self.retraction_count, self.eos_token_ids, self.tokenizer = 0, {EOS}, None
        self.pending, self.is_aborted, self.steps = [], False, 0
        self._user_cache_salt = self.extra_key = self.lora_id = None
        defaults = {"stop_token_ids": None, "ignore_eos": False, "max_new_tokens": len(response)}
        self.sampling_params = SimpleNamespace(custom_params=custom_params, **defaults | sampling)

    def finished(self):
        return self.is_aborted or len(self.output_ids) >= len(self.response)

    @property
    def output_ids_through_stop(self):
        return self.output_ids[: len(self.response)]

    @property
    def sampled(self):
        return [*self.output_ids, *self.pending]

    @property
    def still_to_come(self):
        """The model samples on past the response's end."""
        return [*self.response, *range(900, 900 + 3 * NODES)][len(self.sampled) :]


class Scheduler:
    """With `overlap`, a step's tokens reach its requests only once the next has been drafted.

    Without a `verifier` there is no governor, and every tree has `NODES` nodes.
    """

    def __init__(self, overlap=False, group=None, verifier=None, **options):
        tokenizer = SimpleNamespace(get_vocab=lambda: VOCABULARY)
        model = Model(1 << 30, 4096, None, "stand-in", lambda: tokenizer)
        if verifier is None:
            verifier, options = Verifier({NODES - 1: 0}), {"min_confidence": 0} | options
        engine = Engine(
            logger, model, verifier, None, batch_max=8, cpus=1, server=None, name="sglang"
        )
        options = parse_adapter_options({"deadline_ms": None} | options, {"tree": True})
        self.proposer = SglangProposer(engine, options, group)
        self.overlap, self.running = overlap, []

    def prefill(self, *requests):
        if requests:
            self.proposer.note_prefill(
                requests, sum(len(one.origin_input_ids_unpadded) for one in requests)
            )
        self.running += requests
        self._sample(requests, [request.still_to_come[:1] for request in requests])

    def decode(self):
        """Return the step's tokens and masks."""
        batch = self.running
        pending = [request.pending for request in batch]
        if self.proposer.is_resting(len(batch)):
            tokens, masks = self.proposer.rest(batch, list(map(bool, pending)), any(pending))
            for row in np.flatnonzero(tokens[:, 0] == ON_DEVICE):
                tokens[row] = pending[row][-1]
        else:
            tokens, masks = self.proposer.propose(batch, pending)
        self._sample(batch, list(map(verify, batch, tokens, masks)))
        return tokens, masks

    def retract(self, request):
        self.running.remove(request)
        request.retraction_count, request.pending = request.retraction_count + 1, []

    def run(self, *requests):
        self.prefill(*requests)
        while self.running:
            self.decode()

    def _sample(self, batch, new_tokens):
        for request, tokens in zip(batch, new_tokens, strict=True):
            request.output_ids.extend(request.pending if self.overlap else tokens)
            request.pending = tokens if self.overlap else []
            if request.finished() and request.steps:  # SGLang reports no end in a prefill.
                self.proposer.note_finish(request.rid)
        self.running = [request for request in self.running if not request.finished()]


def verify(request, tokens, mask):
    assert tokens[0] == request.sampled[-1]
    paths = [tuple(tokens[np.flatnonzero(row)][1:]) for row in mask]
    assert len(set(paths)) == len(tokens)
    assert (np.tril(mask) == mask).all()
    request.steps += 1
    right = max(len(path) for path in paths if list(path) == request.still_to_come[: len(path)])
    return request.still_to_come[: right + 1]
