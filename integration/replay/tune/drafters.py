"""The drafters that are compared, and the flags that select each in vLLM."""

from typing import Any, Final, NamedTuple

from ngramd.integration.vllm.flags import engine_arguments
from ngramd.integration.vllm.generations import Generation
from ngramd.shm import DraftOptions

VLLM_DEFAULT_LOOKUP: Final = (5, 5)
NAMESPACE: Final = "default"
_LOOKUPS: Final = (VLLM_DEFAULT_LOOKUP, (5, 15), (4, 8), (3, 8), (2, 8), (1, 8))
_TIES: Final = {Generation.V1: "earliest", Generation.V2: "latest"}


class Drafter(NamedTuple):
    label: str
    options: DraftOptions

    @property
    def is_vllms(self) -> bool:
        """Our `ngram` drafter gives vLLM's drafts, so it stands in for vLLM's own."""
        return self.options.drafter == "ngram"

    @property
    def lookup(self) -> tuple[int, int]:
        return self.options.prompt_lookup_min, self.options.prompt_lookup_max

    @property
    def has_corpus(self) -> bool:
        return self.options.namespace is not None

    def runs_on(self, generation: Generation) -> bool:
        return not self.is_vllms or self.options.tie == _TIES[generation]

    def engine_arguments(
        self, generation: Generation, k: int, min_confidence: float | None
    ) -> dict[str, Any]:
        if self.is_vllms:
            lookup = dict(zip(("prompt_lookup_min", "prompt_lookup_max"), self.lookup, strict=True))
            return {
                "speculative_config": {"method": "ngram", "num_speculative_tokens": k, **lookup}
            }
        options = {
            "drafter": self.options.drafter,
            "min_confidence": min_confidence,
            "namespace": self.options.namespace,
        }
        given = {name: value for name, value in options.items() if value is not None}
        return engine_arguments(generation, k, given)


def drafters_for(generations: list[Generation], with_corpus: bool) -> list[Drafter]:
    drafters = [
        Drafter(
            f"vLLM ngram, lookup {low} to {high}",
            DraftOptions(prompt_lookup_min=low, prompt_lookup_max=high, tie=_TIES[generation]),
        )
        for generation in generations
        for low, high in _LOOKUPS
    ]
    drafters.append(Drafter("ngramd suffix", DraftOptions(drafter="suffix", min_confidence=0)))
    if with_corpus:
        options = DraftOptions(drafter="suffix", min_confidence=0, namespace=NAMESPACE)
        drafters.append(Drafter("ngramd suffix with a corpus", options))
    return drafters
