"""Fit the scorer's networks to examples."""

from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import torch

from ngramd.daemon.drafters.suffix.scorer import (
    COPYING_HIDDEN_LEN,
    HIDDEN_LEN,
    Copying,
    Evidence,
    Situation,
    name_inputs,
)
from scripts.scorer.simulation import Examples, Outcome

_BATCH_CHOICES: Final = 2048
_LEARNING_RATE: Final = 0.04
_WEIGHT_DECAY: Final = 0.01
_COPY_EPOCHS_MAX: Final = 4  # The network for copies has few weights.
_DECIMALS: Final = 3


class _Network(torch.nn.Module):
    def __init__(self, situation_len: int, evidence_len: int, hidden_len: int) -> None:
        super().__init__()
        self.evidence = torch.nn.Linear(evidence_len, hidden_len, bias=False)
        self.situation = torch.nn.Parameter(torch.randn(situation_len, hidden_len) / 10)
        self.bias = torch.nn.Parameter(torch.full([hidden_len], 0.1))
        self.output = torch.nn.Linear(hidden_len, 1, bias=False)

    def forward(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the mean cross-entropy of the next token, which is a candidate or "none"."""
        situations, evidence, choices, is_right = batch
        situation_sums = situations @ self.situation + self.bias
        sums = self.evidence(evidence) + situation_sums.index_select(0, choices)
        scores = self.output(sums.relu()).squeeze(1).clamp(max=30)
        total_odds = torch.ones(len(situations)).index_add(0, choices, scores.exp())
        return (total_odds.log().sum() - (scores * is_right).sum()) / len(situations)  # type: ignore[no-any-return]


def train(outcomes: Sequence[Outcome], epochs: int) -> dict[str, Any]:
    """Train both networks, and return their weights in the form that `load_weights` takes."""
    look_ups = _train([one.look_ups for one in outcomes], HIDDEN_LEN, epochs)
    copy_epochs = min(epochs, _COPY_EPOCHS_MAX)
    copies = _train([one.copies for one in outcomes], COPYING_HIDDEN_LEN, copy_epochs)
    return {
        "evidence": _by_name(Evidence, look_ups.evidence.weight.T),
        "situation": _by_name(Situation, look_ups.situation),
        "hidden_bias": _rounded(look_ups.bias),
        "output_weights": _rounded(look_ups.output.weight[0]),
        "copying": _by_name(Copying, copies.evidence.weight.T),
        "copying_bias": _rounded(copies.bias),
        "copying_output_weights": _rounded(copies.output.weight[0]),
    }


def _rounded(values: torch.Tensor) -> list[Any]:
    return values.double().round(decimals=_DECIMALS).tolist()


def _by_name(layout: type, rows: torch.Tensor) -> dict[str, Any]:
    return dict(zip(name_inputs(layout), _rounded(rows), strict=True))


def _train(example_sets: Sequence[Examples], hidden_len: int, epochs: int) -> _Network:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    batches = _shuffle_into_batches(example_sets, rng)
    network = _Network(batches[0][0].shape[1], batches[0][1].shape[1], hidden_len)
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
    return network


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
