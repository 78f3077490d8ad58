"""Check the live speed-up in real vLLM, and what shadow mode and `off` cost an engine.

Run it in vLLM's environment. Four engines take turns at the cases of `engine_speed`: one with no
speculation, and one with ngramd in each mode. Estimates are read from the daemon's status.
"""

import collections
from pathlib import Path
from typing import Final

import click

from benchmarks.engine import engine_speed
from benchmarks.engine.engine_speed import HEADLINE_CASES, MODEL, OTHER_CASES, PLAIN, add_up
from benchmarks.engine.engines import Engines, Workload, running_engines
from benchmarks.support.common import (
    Figure,
    print_heading,
    print_row,
    report,
    running_daemon,
    traces_argument,
)
from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.integration.vllm.flags import engine_arguments
from ngramd.integration.vllm.generations import installed_generation
from ngramd.shm.admin.control import read_status
from ngramd.shm.limits import ENGINE_K, MODES

_WARM_UP_TOKENS: Final = 64  # A speed-up is reported once a plain step has been timed.


def race(engines: Engines, daemon: str, rounds: list[Workload]) -> tuple[dict[str, float], ...]:
    """Return each mode's measured speed-up, and the estimates of the two that give one."""
    times_s: dict[tuple[str, str], float] = collections.defaultdict(float)

    def mark(mode: str, is_end: bool) -> None:
        if usage := read_status(daemon).by_engine.get(mode):
            times_s[mode, "with"] += usage.with_s if is_end else -usage.with_s
            times_s[mode, "without"] += usage.without_s if is_end else -usage.without_s

    result = add_up([engines.race(workload, mark) for workload in rounds])
    measured = {mode: result[mode].tokens_per_s / result[PLAIN].tokens_per_s for mode in MODES}
    return measured, {mode: times_s[mode, "without"] / times_s[mode, "with"] for mode in MODES[:2]}


@click.command(help=__doc__)
@traces_argument
@click.option("--headline", is_flag=True, help="Run only the first five cases.")
def main(traces: Path, headline: bool) -> None:
    cases, tokenizer = HEADLINE_CASES + OTHER_CASES * (not headline), Tokenizer(MODEL)
    workloads = engine_speed.plan_workloads(traces, tokenizer, cases)
    common, rows = engine_speed.common_arguments(MODEL, cases, 1 + len(MODES)), []
    with running_daemon(1) as daemon:
        contenders = {PLAIN: common}
        for mode in MODES:
            options = {"name": daemon, "mode": mode, "engine_name": mode, "namespace": mode}
            contenders[mode] = common | engine_arguments(installed_generation(), ENGINE_K, options)
        with running_engines(contenders) as engines:
            engines.race(Workload([tokenizer.encode("It was a bright day")], 1, _WARM_UP_TOKENS))
            print_heading("over no speculation", "on", "its estimate", "shadow's", "shadow", "off")
            for case in cases:
                rows.append(race(engines, daemon, workloads[case]))
                measured, estimated = rows[-1]
                cells = measured["on"], *estimated.values(), measured["shadow"], measured["off"]
                print_row(case, *(f"{cell:.2f}" for cell in cells))
    click.echo()
    errors = {
        mode: max(abs(own[mode] / real["on"] - 1) for real, own in rows) for mode in MODES[:2]
    }
    least = {mode: min(real[mode] for real, _ in rows) for mode in MODES[1:]}
    report(
        [
            Figure("the live estimate's largest error", errors["on"], highest=0.1),
            Figure("the largest error of shadow mode's prediction", errors["shadow"], highest=0.15),
            *(
                Figure(f"the least speed in mode {mode}", least[mode], lowest=0.98)
                for mode in least
            ),
        ]
    )


if __name__ == "__main__":
    main()
