"""Replay every trace, and check that no figure depends on ranks, concurrency or workers."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Final

import click

from benchmarks.support.common import print_heading, print_row, traces_argument

LOOKUPS: Final = ((5, 15), (1, 8))
BASELINE: Final = "--workers 1"
VARIATIONS: Final = ("--workers 8 --concurrency 300", "--workers 2 --concurrency 7 --tp 2")


def replay(trace: Path, lookup: tuple[int, int], flags: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "ngramd.cli", "replay", str(trace), "--json", *flags.split()]
    command += [f"--prompt-lookup-min={lookup[0]}", f"--prompt-lookup-max={lookup[1]}", "-k8"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise click.ClickException(result.stderr)
    figures: dict[str, Any] = json.loads(result.stdout)
    del figures["step_latency_us"]
    return figures


@click.command(help=__doc__)
@traces_argument
def main(traces: Path) -> None:
    paths = sorted(traces.glob("*.jsonl"))
    print_heading("lookup", *(path.stem for path in paths), "mean", "drafted per step")
    for lookup in LOOKUPS:
        results = [replay(path, lookup, BASELINE) for path in paths]
        for path, figures in zip(paths, results, strict=True):
            for flags in VARIATIONS:
                if replay(path, lookup, flags) != figures:
                    raise click.ClickException(f"{path} gives other figures with {flags}")
        rates = [figures["tokens_per_step"] for figures in results]
        drafted = geometric_mean(figures["drafted_per_step"] for figures in results)
        cells = [f"{rate:.3f}" for rate in (*rates, geometric_mean(rates))]
        print_row("{} to {}".format(*lookup), *cells, f"{drafted:.2f}")
    click.echo(f"\nTokens per step, with k = 8. The same with: {'; '.join(VARIATIONS)}.")


if __name__ == "__main__":
    main()
