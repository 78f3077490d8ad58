"""A stand-in for a draft head: a small model's recorded guesses at some of a trace's responses."""

import json
from pathlib import Path
from typing import Final, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.support.workloads import load_workloads
from ngramd.cli.logs.recorded import RecordedRequest

_UNRELATED_TOKEN: Final = 49_150  # No recorded response has it.
_UNRELATED_CONFIDENCE: Final = 0.5


class Guesses(NamedTuple):
    """Each token of a response has a guess, made from the true text before it."""

    token_ids: list[int]
    confidences: list[float]


class HeadTrace(NamedTuple):
    requests: list[RecordedRequest]
    guesses: dict[int, Guesses]  # By the request's index.


def load_head_traces(traces: Path) -> dict[str, HeadTrace]:
    """Return each trace that has a file of guesses in the folder's `heads`."""
    found = {}
    for name, requests in load_workloads(traces).items():
        if (path := traces / "heads" / f"{name}.jsonl").exists():
            lines = map(json.loads, path.read_bytes().splitlines())
            guesses = {
                one["request"]: Guesses(one["token_ids"], one["confidences"]) for one in lines
            }
            for index, own in guesses.items():
                if index >= len(requests) or len(own.token_ids) != len(requests[index].response):
                    raise click.ClickException(
                        f"{path} does not match request {index} of its trace"
                    )
            found[name] = HeadTrace(requests, guesses)
    if not found:
        raise click.UsageError(f"{traces / 'heads'} holds no guesses for any trace")
    return found


def as_drafted(
    truth: NDArray[np.int32], tokens: NDArray[np.int32], confidences: NDArray[np.float32]
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Turn rows of guesses into drafts. Those after a wrong one have seen the truth, so they go."""
    is_wrong = tokens != truth
    is_void = np.cumsum(is_wrong, axis=1) > is_wrong
    drafted = np.where(is_void, _UNRELATED_TOKEN, tokens).astype(np.int64)
    return drafted, np.where(is_void, _UNRELATED_CONFIDENCE, confidences).astype(np.float32)
