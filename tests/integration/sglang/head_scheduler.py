"""Mimic SGLang's scheduler and EAGLE worker without a model. A test says what each response is."""

import collections
import contextlib
from types import SimpleNamespace

import torch

from ngramd.integration.core.engine import Engine, Model
from ngramd.integration.core.options import parse_adapter_options
from ngramd.integration.sglang.hybrid_proposer import HybridProposer
from ngramd.shm.client.governor.verifier import Verifier
from ngramd.shm.log import logger
from tests.support import stand_in_scheduler

HEAD_LEN, CEILING, SLOTS, CONTEXT_LEN = 3, 7, 8, 4096
WRONG = 7  # No response has this token.
VERIFIER = Verifier(
    {HEAD_LEN: 0, CEILING: 0},
    is_ragged=False,
    has_scheduler=True,
    runs_ahead=True,
    mixes_prefills=False,
)


class Req(stand_in_scheduler.Req):
    def __init__(self, rid, prompt, response, custom_params=None, padding=0, **sampling):
        super().__init__(rid, prompt, response, custom_params, **sampling)
        self.origin_input_ids = [-5] * padding + prompt
        self.kv, self.inflight_steps = SimpleNamespace(req_pool_idx=None), 0

    @property
    def seqlen(self):
        return len(self.origin_input_ids) + len(self.output_ids)


class Scheduler:
    """Its head has only its first token right. With no `min_confidence` it has the governor.

    With `overlap`, a step's tokens reach its requests only once the next has been launched.
    """

    def __init__(self, overlap, group=None, verifier=VERIFIER, **options):
        tokenizer = SimpleNamespace(get_vocab=lambda: stand_in_scheduler.VOCABULARY)
        model = Model(1 << 30, CONTEXT_LEN, None, "stand-in", lambda: tokenizer)
        engine = Engine(logger, model, verifier, None, SLOTS, cpus=1, server=None, name="sglang")
        defaults = {"deadline_ms": None, "min_confidence": 0}
        options = parse_adapter_options(defaults | options, {"tree": False})
        self.proposer = HybridProposer(engine, options, SLOTS, torch.device("cpu"), group)
        self.running, self.widths = [], []
        self._overlap, self._in_flight = overlap, collections.deque()
        self._free_slots = list(range(SLOTS))

    def prefill(self, *requests, is_mixed=False):
        """If it `is_mixed`, the running requests get one token each in the same pass."""
        batch = [*requests, *(self.running if is_mixed else ())]
        self.admit(*requests)
        with self._step(batch):
            self.proposer.note_prefill(batch, len(batch))
            self._sample(batch, [request.still_to_come[:1] for request in batch], None)

    def admit(self, *requests):
        for request in requests:
            request.kv.req_pool_idx = self._free_slots.pop()
        self.running = [*requests, *self.running]

    def decode(self):
        batch = self.running
        with self._step(batch):
            drafts = self.draft(batch).tolist()
            self.widths.append(len(drafts[0]))
            counts = list(map(count_accepted, batch, drafts))
            nodes = len(drafts[0]) + 1
            rows = [
                request.still_to_come[:count] + [WRONG] * (nodes - count)
                for request, count in zip(batch, counts, strict=True)
            ]
            self._sample(batch, rows, counts)
        return drafts

    def draft(self, batch):
        lens = [len(request.origin_input_ids) + len(request.sampled) - 1 for request in batch]
        self.proposer.look_up(batch, slots_of(batch), torch.tensor(lens), HEAD_LEN)
        return self.proposer.merge(batch, torch.tensor(list(map(draft_by_head, batch))))

    def retract(self, request):
        self._leave(request)
        request.retraction_count, request.pending = request.retraction_count + 1, []
        for step in self._in_flight:
            step[request] = []

    def run(self, *requests):
        if requests:
            self.prefill(*requests)
        while self.running:
            self.decode()
        while self._in_flight:
            self._process()

    @contextlib.contextmanager
    def _step(self, batch):
        for request in batch:
            request.inflight_steps += 1
        self._in_flight.append(dict.fromkeys(batch, ()))
        yield
        while len(self._in_flight) > self._overlap:
            self._process()

    def _sample(self, batch, rows, counts):
        for request, row, count in zip(batch, rows, counts or [1] * len(batch), strict=True):
            self._in_flight[-1][request] = row[:count]
            request.pending = request.pending + row[:count]
        tokens = torch.tensor(rows, dtype=torch.int32).view(-1)
        counts = counts and torch.tensor(counts, dtype=torch.int32)
        self.proposer.note_tokens(batch, slots_of(batch), tokens, counts)

    def _process(self):
        for request, tokens in self._in_flight.popleft().items():
            if tokens and request in self.running:
                request.output_ids.extend(tokens)
                request.pending = request.pending[len(tokens) :]
                if request.finished():
                    self.proposer.note_finish(request.rid)
                    self._leave(request)
            request.inflight_steps -= 1

    def _leave(self, request):
        self.running = [one for one in self.running if one is not request]
        self._free_slots.append(request.kv.req_pool_idx)


def slots_of(batch):
    return torch.tensor([request.kv.req_pool_idx for request in batch])


def draft_by_head(request):
    return [request.still_to_come[0], *[WRONG] * (HEAD_LEN - 1)]


def count_accepted(request, draft):
    """Count the step's tokens, the model's own among them."""
    request.steps += 1
    truth = request.still_to_come
    return 1 + max(length for length in range(len(draft) + 1) if draft[:length] == truth[:length])
