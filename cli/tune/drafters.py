"""The drafters that are compared, and the flags that select each in an engine."""

import dataclasses
from typing import Any, Final, Literal, NamedTuple, TypeAlias

from ngramd.integration.sglang import flags as sglang_flags
from ngramd.integration.vllm.flags import engine_arguments
from ngramd.integration.vllm.generations import (
    Generation,
    UnsupportedVllmError,
    installed_generation,
)
from ngramd.integration.vllm.options import TIES
from ngramd.shm import DraftOptions

VLLM_DEFAULT_LOOKUP: Final = (5, 5)
_SURVEY_NAMESPACE: Final = "survey"  # It exists only on the private daemon, and is never printed.
_LOOKUPS: Final = (VLLM_DEFAULT_LOOKUP, (5, 15), (4, 8), (3, 8), (2, 8), (1, 8))

SGLANG: Final = "SGLang"
Target: TypeAlias = Generation | Literal["SGLang"]
Configuration: TypeAlias = tuple[dict[str, str], dict[str, Any]]  # (environment, arguments)


class Drafter(NamedTuple):
    label: str
    options: DraftOptions
    is_vllms: bool = False

    @property
    def is_vllms_ngram(self) -> bool:
        """ngramd's `ngram` drafter gives the same drafts as vLLM's, so it stands in for it."""
        return self.is_vllms and self.options.drafter == "ngram"

    @property
    def is_vllms_suffix(self) -> bool:
        """No daemon gives the drafts of vLLM's `suffix`, so `vllm_suffix/` stands in for it."""
        return self.is_vllms and self.options.drafter == "suffix"

    @property
    def is_governed(self) -> bool:
        """The flags for ngramd's drafters leave `min_confidence` to the governor."""
        return not self.is_vllms

    @property
    def lookup(self) -> tuple[int, int]:
        return self.options.prompt_lookup_min, self.options.prompt_lookup_max

    @property
    def has_corpus(self) -> bool:
        return self.options.namespace is not None

    def runs_on(self, target: Target) -> bool:
        if target == SGLANG:
            return not self.is_vllms
        if self.is_vllms_suffix:
            return target is Generation.V2
        return self.options.tie == TIES[target] if self.is_vllms else not self.options.tree

    def configuration(self, target: Target, k: int, namespace: str | None) -> Configuration:
        """Return the engine's settings. They name `namespace` if this drafter has a corpus."""
        options: dict[str, Any] = {"namespace": namespace} if self.has_corpus and namespace else {}
        if target == SGLANG:
            options |= {} if self.options.tree else {"tree": False}
            return sglang_flags.environment(options), sglang_flags.engine_arguments(k)
        if not self.is_vllms:
            return {}, engine_arguments(target, k, {"drafter": self.options.drafter} | options)
        config = {"method": self.options.drafter, "num_speculative_tokens": k}
        if self.is_vllms_ngram:
            config["prompt_lookup_min"], config["prompt_lookup_max"] = self.lookup
        elif not self.has_corpus:
            config["suffix_decoding_corpus_tokens"] = 0
        return {}, {"speculative_config": config}


def likely_targets() -> list[Target]:
    try:
        return [installed_generation()]
    except UnsupportedVllmError:
        return [Generation.V1, Generation.V2]


def drafters_for(
    targets: list[Target], with_corpus: bool, has_tenants: bool = False, with_tree: bool = True
) -> list[Drafter]:
    """Return the drafters to compare. `with_tree` adds a tree even if no target can verify it.

    vLLM's own corpus is left out if there are tenants, because it would pool them.
    """
    drafters = [
        Drafter(
            f"vLLM ngram, lookup {low} to {high}",
            DraftOptions(prompt_lookup_min=low, prompt_lookup_max=high, tie=TIES[target]),
            is_vllms=True,
        )
        for target in targets
        if target != SGLANG
        for low, high in _LOOKUPS
    ]
    alone = DraftOptions(drafter="suffix", min_confidence=0)
    sharing = DraftOptions(drafter="suffix", min_confidence=0, namespace=_SURVEY_NAMESPACE)
    for label, is_vllms in (("vLLM suffix", True), ("ngramd suffix", False)):
        drafters.append(Drafter(label, alone, is_vllms))
        if with_corpus and not (is_vllms and has_tenants):
            drafters.append(Drafter(f"{label} with a corpus", sharing, is_vllms))
    drafters = [drafter for drafter in drafters if any(map(drafter.runs_on, targets))]
    chains = drafters if SGLANG in targets else drafters[-1:] if with_tree else []
    return [*map(_as_tree, chains), *drafters]


def _as_tree(chain: Drafter) -> Drafter:
    """Return the tree drafter, in its own namespace so that no pass drafts from another's."""
    namespace = chain.options.namespace and f"{chain.options.namespace} trees"
    options = dataclasses.replace(chain.options, tree=True, namespace=namespace)
    return Drafter(chain.label.replace("suffix", "tree"), options)
