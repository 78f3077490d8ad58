"""Put a log through the drafters, on a private daemon whose corpus starts empty."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.spool import Spool
from ngramd.cli.output import progress_bar
from ngramd.cli.replay.engine import replay
from ngramd.cli.replay.figures import Counts, Outcome
from ngramd.cli.replay.settings import ReplaySettings, choose_samples, options_for
from ngramd.cli.tune.advice import Advice, Estimate, estimate_fixed_settings, shortest_near_best
from ngramd.cli.tune.costs import Costs
from ngramd.cli.tune.drafters import Drafter, Target, drafters_for
from ngramd.cli.tune.engines import GovernedEngine
from ngramd.cli.tune.survey import Survey, run_survey
from ngramd.shm import Client, DraftOptions
from ngramd.shm.client.engine_client import EngineClient
from ngramd.shm.log import logger

_BASE_PARTS: Final = 4  # The log's first quarter stands in for a base namespace.


class TenantGain(NamedTuple):
    tenant: str | None
    requests: int
    tokens_per_step: float
    speedup: float
    base_gain: float | None  # The speed-up from a base. It is None with no requests after the base.


class Trials:
    def __init__(self, daemon_name: str, requests: Spool) -> None:
        self._daemon_name, self._requests = daemon_name, requests
        self._namespaces = map("trial {}".format, itertools.count())

    def survey(
        self,
        targets: list[Target],
        k_max: int,
        concurrency: int,
        with_corpus: bool,
        with_tree: bool = True,
    ) -> list[Survey]:
        requests = self._requests
        drafters = drafters_for(targets, with_corpus, requests.has_tenants, with_tree)
        label = f"trying {len(drafters)} drafters"
        with (
            Client.connect(self._daemon_name, deadline_ms=None) as client,
            progress_bar(label, len(drafters) * requests.requests) as bar,
        ):
            return [
                run_survey(
                    _proposer_for(one, client), requests, one, k_max, concurrency, bar.update
                )
                for one in drafters
            ]

    def advise(self, surveys: list[Survey], target: Target, costs: Costs) -> Advice:
        """Return the advice for an engine, after a replay of each drafter that has a governor."""
        estimates = []
        for survey in surveys:
            if survey.drafter.runs_on(target):
                choose = self._govern if survey.drafter.is_governed else shortest_near_best
                estimates.append(choose(estimate_fixed_settings(survey, target, costs)))
        return Advice(target, costs, estimates)

    def replay(self, estimate: Estimate, earlier: int = 0, has_base: bool = False) -> Outcome:
        """Replay with an estimate's settings. The first `earlier` requests are only stored."""
        drafter, costs, namespace = estimate.drafter, estimate.costs, next(self._namespaces)
        options = dataclasses.replace(
            drafter.options,
            namespace=namespace if drafter.has_corpus else None,
            base_namespace=f"{namespace} base" if has_base else None,
        )
        sampled = choose_samples(self._requests.requests - earlier)
        settings = ReplaySettings(options, estimate.k, costs.concurrency, sampled)
        label = f"replaying with {drafter.label}"
        with (
            EngineClient.start(self._daemon_name, None, logger, None, True) as client,
            progress_bar(label, self._requests.requests - earlier) as bar,
        ):
            requests = iter(self._requests)
            _store(client, itertools.islice(requests, earlier), options)
            proposer = _proposer_for(drafter, client)
            if drafter.is_governed:
                proposer = GovernedEngine(client, estimate.target, estimate.k, costs)
            return replay(proposer, requests, settings, bar.update)

    def compare_tenants(self, advice: Advice) -> list[TenantGain]:
        """Return what each tenant gains from the best drafter with a corpus, largest first."""
        estimate = advice.best_among(lambda drafter: drafter.has_corpus)

        def speedup(counts: Counts) -> float:
            steps = max(counts.steps, 1)
            verified = counts.drafted_tokens / steps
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

    def _govern(self, fixed: list[Estimate]) -> Estimate:
        """Replay at the largest k, which costs a governor nothing, and pays when the load falls."""
        ceiling = max(fixed, key=lambda estimate: estimate.k)
        figures = self.replay(ceiling).figures()
        return dataclasses.replace(
            ceiling,
            tokens_per_step=figures["tokens_per_step"],
            verified_per_step=figures["drafted_per_step"],
            # A governor adapts to the cost, so it gains for about as long as any setting does.
            break_even_cost=max(estimate.break_even_cost for estimate in fixed),
        )


def _proposer_for(drafter: Drafter, client: Client) -> Any:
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
