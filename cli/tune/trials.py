"""Put a log through the drafters, on a private daemon whose corpus starts empty."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.spool import Spool
from ngramd.cli.output import progress_bar
from ngramd.cli.replay.engine import replay
from ngramd.cli.replay.figures import Counts, Outcome
from ngramd.cli.replay.settings import ReplaySettings, choose_samples, options_for
from ngramd.cli.tune.advice import Advice, Estimate
from ngramd.cli.tune.costs import Costs
from ngramd.cli.tune.drafters import Drafter, Target, drafters_for
from ngramd.cli.tune.survey import Survey, run_survey
from ngramd.shm import Client, DraftOptions
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.client.governor.verifier import Verifier
from ngramd.shm.log import logger

_BASE_PARTS: Final = 4  # The log's first quarter stands in for a base namespace.


class TenantGain(NamedTuple):
    tenant: str | None
    requests: int
    tokens_per_step: float
    speedup: float
    base_gain: float | None  # The speed-up from a base. It is None with no requests after the base.


class _TimedClient:
    """A client whose governor is told how long the engine would have taken for each step."""

    def __init__(self, client: EngineClient, costs: Costs) -> None:
        self._client, self._costs, self._last_step = client, costs, (0, 0)
        self.open, self.finish = client.open, client.finish

    def propose(self, requests: Sequence[int], new_tokens: Any, k: int) -> Any:
        if not k:
            return self._client.propose(requests, new_tokens, k)
        self._client.describe_step(*self._last_step)
        self._client.assume_times(self._costs.steps_of(*self._last_step))
        drafts = self._client.propose(requests, new_tokens, k)
        self._last_step = len(requests), int(drafts.lengths.sum())
        return drafts


class Trials:
    def __init__(self, daemon_name: str, requests: Spool) -> None:
        self._daemon_name, self._requests = daemon_name, requests
        self._namespaces = map("trial {}".format, itertools.count())

    def survey(
        self, targets: list[Target], k_max: int, concurrency: int, with_corpus: bool
    ) -> list[Survey]:
        requests, surveys = self._requests, []
        drafters = drafters_for(targets, with_corpus, requests.has_tenants)
        with Client.connect(self._daemon_name, deadline_ms=None) as client:
            for number, drafter in enumerate(drafters, start=1):
                label = f"[{number}/{len(drafters)}] {drafter.label}"
                label += f" ({drafter.options.tie})" if drafter.is_vllms_ngram else ""
                proposer = _proposer_for(drafter, client)
                with progress_bar(label, requests.requests) as bar:
                    survey = run_survey(proposer, requests, drafter, k_max, concurrency, bar.update)
                surveys.append(survey)
        return surveys

    def advise(self, surveys: list[Survey], target: Target, costs: Costs) -> Advice:
        """Return the advice for an engine, after a replay of each drafter that has a governor."""
        advice, governed = Advice(surveys, target, costs), {}
        for estimate in advice.best_of_each():
            if estimate.is_governed:
                figures = self.replay(estimate).figures()
                rates = {name: figures[name] for name in ("tokens_per_step", "drafted_per_step")}
                governed[estimate.point.drafter] = estimate.point._replace(**rates)
        return dataclasses.replace(advice, governed=governed)

    def replay(self, estimate: Estimate, earlier: int = 0, has_base: bool = False) -> Outcome:
        """Replay with an estimate's settings. The first `earlier` requests are only stored."""
        drafter, costs, namespace = estimate.point.drafter, estimate.costs, next(self._namespaces)
        options = dataclasses.replace(
            drafter.options,
            namespace=namespace if drafter.has_corpus else None,
            base_namespace=f"{namespace} base" if has_base else None,
        )
        sampled = choose_samples(self._requests.requests - earlier)
        settings = ReplaySettings(options, estimate.point.k, costs.concurrency, sampled)
        verifier = Verifier() if estimate.is_governed else None
        label = f"replaying with {drafter.label}"
        with (
            EngineClient.start(self._daemon_name, None, logger, verifier, True) as client,
            progress_bar(label, self._requests.requests - earlier) as bar,
        ):
            requests = iter(self._requests)
            _store(client, itertools.islice(requests, earlier), options)
            proposer = _proposer_for(drafter, _TimedClient(client, costs))
            return replay(proposer, requests, settings, bar.update)

    def compare_tenants(self, advice: Advice) -> list[TenantGain]:
        """Return what each tenant gains from the best drafter with a corpus, largest first."""
        estimate = advice.best_among(lambda drafter: drafter.has_corpus)

        def speedup(counts: Counts) -> float:
            steps = max(counts.steps, 1)
            verified = counts.drafted_tokens / steps if estimate.is_governed else estimate.point.k
            return estimate.costs.speedup(max(counts.tokens / steps, 1), verified)

        earlier = self._requests.requests // _BASE_PARTS
        bare, based = (
            self.replay(estimate, earlier=earlier, has_base=one).tenants for one in (False, True)
        )
        tenants = sorted(self.replay(estimate).tenants.items(), key=lambda one: -one[1].tokens)
        return [
            TenantGain(
                name,
                counts.requests,
                counts.tokens / max(counts.steps, 1),
                speedup(counts),
                speedup(based[name]) / speedup(bare[name]) if name in bare else None,
            )
            for name, counts in tenants
        ]


def _proposer_for(drafter: Drafter, client: Client | _TimedClient) -> Any:
    """Return the client, or a model of vLLM's `suffix`, whose import compiles for seconds."""
    if not drafter.is_vllms_suffix:
        return client
    from ngramd.cli.tune.vllm_suffix.proposer import VllmSuffixProposer

    return VllmSuffixProposer() if drafter.has_corpus else VllmSuffixProposer(corpus_tokens=0)


def _store(client: Client, requests: Iterable[RecordedRequest], options: DraftOptions) -> None:
    for request in requests:
        for namespace in options_for(options, request.tenant).namespace, options.base_namespace:
            handle = client.open([], DraftOptions(drafter="suffix", namespace=namespace))
            client.propose([handle], [request.response], 0)
            client.finish(handle)
