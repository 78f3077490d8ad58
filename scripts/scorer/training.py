"""Fit the scorer's network to examples."""

from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import torch

from ngramd.daemon.drafters.suffix.scorer import (
    EVIDENCE_LEN,
    HIDDEN_LEN,
    SITUATION_LEN,
    Evidence,
    Situation,
    name_inputs,
)
from scripts.scorer.simulation import Examples

_BATCH_CHOICES: Final = 512
_LEARNING_RATE: Final = 0.04
_WEIGHT_DECAY: Final = 0.002
_DECIMALS: Final = 3


class _Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.evidence = torch.nn.Linear(EVIDENCE_LEN, HIDDEN_LEN, bias=False)
        self.situation = torch.nn.Linear(SITUATION_LEN, HIDDEN_LEN)
        self.output = torch.nn.Linear(HIDDEN_LEN, 1, bias=False)

    def forward(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        """The mean surprise at what came next: one of the candidates, or none."""
        situations, evidence, choices, is_right = batch
        sums = self.evidence(evidence) + self.situation(situations).index_select(0, choices)
        scores = self.output(sums.relu()).squeeze(1).clamp(max=30)
        total_odds = torch.ones(len(situations)).index_add(0, choices, scores.exp())
        return (total_odds.log().sum() - (scores * is_right).sum()) / len(situations)  # type: ignore[no-any-return]

    def export(self) -> dict[str, Any]:
        def rounded(values: torch.Tensor) -> list[Any]:
            return values.double().round(decimals=_DECIMALS).tolist()

        def by_name(layout: type, layer: torch.nn.Linear) -> dict[str, Any]:
            return dict(zip(name_inputs(layout), rounded(layer.weight.T), strict=True))

        return {
            "evidence": by_name(Evidence, self.evidence),
            "situation": by_name(Situation, self.situation),
            "hidden_bias": rounded(self.situation.bias),
            "output_weights": rounded(self.output.weight[0]),
        }


def train(example_sets: Sequence[Examples], epochs: int) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    batches = _shuffle_into_batches(example_sets, rng)
    network = _Network()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _LEARNING_RATE, total_steps=epochs * len(batches), pct_start=0.1
    )
    for _ in range(epochs):
        for number in rng.permutation(len(batches)):
            optimizer.zero_grad()
            network(batches[number]).backward()
            optimizer.step()
            schedule.step()
    return network.export()


def _shuffle_into_batches(
    example_sets: Sequence[Examples], rng: np.random.Generator
) -> list[list[torch.Tensor]]:
    situations, evidence, _, is_right = map(np.concatenate, zip(*example_sets, strict=True))
    sizes = np.concatenate([np.bincount(examples.choices) for examples in example_sets])
    first_rows = np.cumsum(sizes) - sizes
    batches = []
    for chosen in np.array_split(rng.permutation(len(sizes)), len(sizes) // _BATCH_CHOICES + 1):
        choices = np.repeat(np.arange(len(chosen)), sizes[chosen])
        offsets = np.arange(len(choices)) - (np.cumsum(sizes[chosen]) - sizes[chosen])[choices]
        rows = first_rows[chosen][choices] + offsets
        arrays = (situations[chosen], evidence[rows], choices, is_right[rows])
        batches.append([torch.from_numpy(array) for array in arrays])
    return batches
