"""Tokens per second in real vLLM: with no speculation, with its own drafters, and with ngramd.

Run it in vLLM's environment. The engines stay up together and take turns at the same greedy
requests. ngramd has the flags of `ngramd vllm-config`, with a namespace. Times include the
prefills. It has run on a CPU alone.
"""

import json
import random
import statistics
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Final, NamedTuple

import click
import numpy as np
import torch

from benchmarks.engine.engines import Progress, Workload, running_engines
from benchmarks.support.common import Figure, print_heading, print_row, report, traces_argument
from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.cli.logs.traces import Log
from ngramd.integration.vllm.flags import engine_arguments
from ngramd.integration.vllm.generations import Generation, installed_generation
from ngramd.shm.limits import ENGINE_K

MODEL: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS: Final = "ngramd"
PLAIN: Final = "no speculation"
LOOKUPS: Final = ((5, 5), (2, 8))  # vLLM's default, and one that drafts more.
_PROMPT_LEN_MAX: Final = 1792
_RESPONSE_LEN_MAX: Final = 128
_ON_A_CPU: Final = {"dtype": "float32", "enforce_eager": True}
_GPU_SHARE: Final = 0.88  # Of its memory, for all the engines together.


class Case(NamedTuple):
    trace: str
    in_flight: int
    requests: int
    rounds: int = 1  # Each has new prompts. One alone is uncertain by about 3%.
    is_steady: bool = False

    def __str__(self) -> str:
        return f"{self.trace}, {self.in_flight}{', steady arrivals' * self.is_steady}"


HEADLINE_CASES: Final = (
    Case("codeedit", 1, 4, 2),
    Case("codeedit", 16, 16, 3),
    Case("chat", 1, 4, 2),
    Case("chat", 32, 32, 3),
    Case("chat", 32, 96, is_steady=True),
)
OTHER_CASES: Final = (
    Case("codeedit", 4, 8),
    Case("chat", 4, 8),
    Case("chat", 64, 64, 2),
    Case("rag", 1, 3),
    Case("rag", 4, 8),
    Case("agent_tau", 1, 4),
    Case("agent_tau", 4, 12),
)


def choose_engines(
    k: int, ceiling: int, lookups: list[tuple[int, int]], options: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    generation = installed_generation()
    rivals: dict[str, dict[str, Any]] = {
        f"`ngram` {low} to {high}": {
            "method": "ngram",
            "prompt_lookup_min": low,
            "prompt_lookup_max": high,
        }
        for low, high in lookups
    }
    if generation is Generation.V2:
        rivals["`suffix`"] = {"method": "suffix"}
    return {
        PLAIN: {},
        **{n: {"speculative_config": {"num_speculative_tokens": k} | r} for n, r in rivals.items()},
        OURS: engine_arguments(generation, ceiling, {"namespace": "benchmark"} | options),
    }


def shuffled_prompts(log: Log, len_max: int, seed: int) -> Iterator[list[int]]:
    """Each is used once, so that no engine meets a response that it has stored."""
    unique = {tuple(one.prompt.tolist()): None for one in log if len(one.prompt) <= len_max}
    yield from map(list, random.Random(seed).sample(list(unique), len(unique)))
    raise click.UsageError(f"{log.name} has only {len(unique)} prompts of up to {len_max} tokens")


def plan_workloads(
    traces: Path,
    tokenizer: Tokenizer,
    cases: Sequence[Case],
    lens_max: tuple[int, int] = (_PROMPT_LEN_MAX, _RESPONSE_LEN_MAX),
    chat_template: bool = False,
    seed: int = 0,
) -> dict[Case, list[Workload]]:
    """Return each case's rounds. `lens_max` is for a prompt and for a response."""
    sources = {
        trace: shuffled_prompts(
            Log([traces / f"{trace}.jsonl"], tokenizer, chat_template), lens_max[0], seed
        )
        for trace in {case.trace for case in cases}
    }

    def plan_round(case: Case) -> Workload:
        prompts = list(islice(sources[case.trace], case.requests))
        return Workload(prompts, case.in_flight, lens_max[1], case.is_steady)

    return {case: [plan_round(case) for _ in range(case.rounds)] for case in cases}


def common_arguments(
    model: str,
    cases: Sequence[Case],
    engines: int,
    max_model_len: int = _PROMPT_LEN_MAX + _RESPONSE_LEN_MAX + ENGINE_K,
) -> dict[str, Any]:
    on_a_gpu = {"gpu_memory_utilization": _GPU_SHARE / engines}
    return {
        "model": model,
        "max_model_len": max_model_len,
        "max_num_seqs": max(case.in_flight for case in cases),
        **(on_a_gpu if torch.cuda.is_available() else _ON_A_CPU),
    }


def add_up(rounds: list[dict[str, Progress]]) -> dict[str, Progress]:
    totals = {name: Progress() for name in rounds[0]}
    for results in rounds:
        for name, progress in results.items():
            total = totals[name]
            total.seconds += progress.seconds
            total.steps += progress.steps
            total.tokens += progress.tokens
            first = len(total.responses)
            total.responses |= {first + n: one for n, one in progress.responses.items()}
            total.first_tokens_s += progress.first_tokens_s
            total.gaps_s += progress.gaps_s
    return totals


def gain(results: dict[str, Progress]) -> float:
    best = max(progress.tokens_per_s for name, progress in results.items() if name != OURS)
    return results[OURS].tokens_per_s / best


def count_changed(results: dict[str, Progress]) -> int:
    plain, ours = results[PLAIN].responses, results[OURS].responses
    return sum(ours[number] != plain[number] for number in ours.keys() & plain.keys())


def print_latencies(results: dict[Case, dict[str, Progress]]) -> None:
    names = list(next(iter(results.values())))
    print_heading("median ms to the first token; median / p99 ms between outputs", *names)
    for case, result in results.items():
        cells = (
            f"{1000 * statistics.median(one.first_tokens_s):.0f}; "
            + "{:.0f} / {:.0f}".format(*1000 * np.percentile(one.gaps_s, [50, 99]))
            for one in result.values()
        )
        print_row(case, *cells)


def judge(results: dict[Case, dict[str, Progress]], changes: int, is_exact: bool) -> list[Figure]:
    gains = {case: gain(result) for case, result in results.items()}
    figures = [Figure("the least gain over the best rival", min(gains.values()), lowest=0.97)]
    if gains.keys() >= set(HEADLINE_CASES):
        mean = statistics.geometric_mean(gains[case] for case in HEADLINE_CASES)
        figures.append(Figure("the geometric mean of the first five", mean, lowest=1.06))
    figures.append(Figure("the geometric mean of all", statistics.geometric_mean(gains.values())))
    changed = Figure("responses that ngramd changed", changes)
    # In 16 bits, a batch's shape alone changes some responses.
    return [*figures, changed._replace(highest=0) if is_exact else changed]


@click.command(help=__doc__, context_settings={"show_default": True})
@traces_argument
@click.option("--model", default=MODEL)
@click.option("--chat-template", is_flag=True, help="Frame prompts by the model's, not in ChatML.")
@click.option("-k", default=8, help="The rivals' k.")
@click.option("--ceiling", default=ENGINE_K, help="ngramd's k.")
@click.option("--headline", is_flag=True, help="Run only the first five cases.")
@click.option("--case", "cases", type=(str, int, int), multiple=True, help="TRACE IN_FLIGHT TOTAL")
@click.option("--lookup", "lookups", type=(int, int), multiple=True, default=LOOKUPS)
@click.option("--prompt-len-max", default=_PROMPT_LEN_MAX)
@click.option("--response-len-max", default=_RESPONSE_LEN_MAX)
@click.option("--seed", default=0, help="It chooses the prompts.")
@click.option("--engine", type=json.loads, default="{}", help="More arguments of vllm.LLM.")
@click.option("--options", type=json.loads, default="{}", help="More options of ngramd.")
def main(
    traces: Path,
    model: str,
    chat_template: bool,
    k: int,
    ceiling: int,
    headline: bool,
    cases: list[tuple[str, int, int]],
    lookups: list[tuple[int, int]],
    prompt_len_max: int,
    response_len_max: int,
    seed: int,
    engine: dict[str, Any],
    options: dict[str, Any],
) -> None:
    chosen = [Case(*case) for case in cases or HEADLINE_CASES + OTHER_CASES * (not headline)]
    tokenizer = Tokenizer(model)
    lens = prompt_len_max, response_len_max
    workloads = plan_workloads(traces, tokenizer, chosen, lens, chat_template, seed)
    contenders = choose_engines(k, ceiling, lookups, options)
    common = common_arguments(model, chosen, len(contenders), sum(lens) + max(k, ceiling)) | engine
    results, changes = {}, 0
    with running_engines({name: common | own for name, own in contenders.items()}) as engines:
        # vLLM compiles some of its drafting in the first steps.
        engines.race(Workload([tokenizer.encode("one two three four five " * 3)], 1, 8))
        print_heading(
            "tokens per second", *contenders, "over the best rival", "steps, in times fewer"
        )
        for case in chosen:
            rounds = list(map(engines.race, workloads[case]))
            result = results[case] = add_up(rounds)
            changes += sum(map(count_changed, rounds))
            speeds = (f"{progress.tokens_per_s:.1f}" for progress in result.values())
            saving = f"{result[PLAIN].steps / result[OURS].steps:.2f}"
            print_row(case, *speeds, f"{gain(result):.2f}", saving)
    click.echo()
    print_latencies(results)
    click.echo()
    report(judge(results, changes, is_exact=common.get("dtype") == "float32"))


if __name__ == "__main__":
    main()
