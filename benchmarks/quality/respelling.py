"""Measure tokens per step where a response copies a source file in another spelling.

The files are a sample of those in FOLDER that have 50 to 400 lines. It defaults to Python's
standard library. Each spelling starts with an empty corpus.
"""

import dataclasses
import json
import random
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Final, NamedTuple

import click
import numpy as np

from benchmarks.quality.calibration import CalibratedClient
from benchmarks.support.common import Figure, print_heading, print_row, report
from benchmarks.support.decoding import FULL, K, decode, new_daemon_client, tokens_per_step
from benchmarks.support.workloads import TOKENIZERS
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.tokenizer import Tokenizer

TOKENS_PER_STEP_MIN: Final = 6.5
CALIBRATION_ERROR_MAX: Final = 0.05
LINE_COUNTS: Final = range(50, 401)
SUFFIXES: Final = (".py", ".c", ".h", ".cpp", ".js", ".ts", ".go", ".rs", ".java")
_LONG_K: Final = 32
_SKIPPED_FOLDERS: Final = frozenset({"site-packages", "encodings"})  # The codecs are tables.

Spelling = Callable[[str], str]


def numbered(prefix: str) -> Spelling:
    """Return the spelling that starts each line with its number, formatted by `prefix`."""
    return lambda text: "".join(
        prefix.format(number) + line for number, line in enumerate(text.splitlines(True), 1)
    )


def with_crlf(text: str) -> str:
    return text.replace("\n", "\r\n")


def as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Case(NamedTuple):
    read: Spelling
    written: Spelling
    has_target: bool = True


CASES: Final = {
    "`cat -n`": Case(numbered("{:6}\t"), str),
    "`12→`": Case(numbered("{}→"), str),
    "`12: `": Case(numbered("{}: "), str),
    "`  12\\| `": Case(numbered("{:4}| "), str),
    "CRLF": Case(with_crlf, str),
    "to JSON": Case(str, as_json),
    "from JSON": Case(as_json, str, has_target=False),
    "`cat -n` to JSON": Case(numbered("{:6}\t"), as_json, has_target=False),
    "exact": Case(str, str, has_target=False),
}


def sample_files(folder: Path, count: int) -> list[str]:
    """Return the texts of up to `count` source files, which are the same in every run."""
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix in SUFFIXES and _SKIPPED_FOLDERS.isdisjoint(path.relative_to(folder).parts)
    )
    random.Random(0).shuffle(paths)
    texts: list[str] = []
    for path in filter(Path.is_file, paths):
        text = path.read_text("utf-8", "replace")
        if text.count("\n") in LINE_COUNTS:
            texts.append(text)
        if len(texts) == count:
            break
    return texts


def copy_request(text: str, case: Case, tokenizer: Tokenizer) -> RecordedRequest:
    prompt = tokenizer.encode(f"Write this file out again:\n{case.read(text)}\nHere it is:\n")
    return RecordedRequest([np.array(prompt, np.int32)], tokenizer.encode(case.written(text)))


def measure(texts: Sequence[str], name: str) -> Iterator[Figure]:
    """Print a row for each shape of draft under one tokenizer, and yield the figures of chains."""
    tokenizer = Tokenizer(name)
    traces = [[copy_request(text, case, tokenizer) for text in texts] for case in CASES.values()]
    for k, is_tree in (K, False), (K, True), (_LONG_K, False):
        rates, errors = [], []
        with new_daemon_client(1) as timed:
            for title, trace in zip(CASES, traces, strict=True):
                options = dataclasses.replace(FULL, namespace=title, tree=is_tree)
                calibrated = CalibratedClient(timed.client)
                proposer = timed.client if is_tree else calibrated
                rates.append(tokens_per_step(decode(proposer, trace, options, k=k)))
                errors.append(0 if is_tree else calibrated.error())
        print_row(name, f"{'tree' if is_tree else 'chain'} of {k}", *(f"{r:.2f}" for r in rates))
        if k == K and not is_tree:
            for (title, case), rate in zip(CASES.items(), rates, strict=True):
                if case.has_target:
                    yield Figure(f"{name}: {title}", rate, lowest=TOKENS_PER_STEP_MIN)
            yield Figure(f"{name}: the worst calibration error", max(errors), CALIBRATION_ERROR_MAX)


@click.command(help=__doc__)
@click.argument(
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=sysconfig.get_path("stdlib"),
)
@click.option("--files", type=click.IntRange(1), default=40, show_default=True)
@click.option("--tokenizer", "tokenizers", multiple=True, default=TOKENIZERS[:2], show_default=True)
def main(folder: Path, files: int, tokenizers: Sequence[str]) -> None:
    texts = sample_files(folder, files)
    if not texts:
        raise click.UsageError(f"{folder} holds no source file of 50 to 400 lines")
    print_heading("tokenizer", "draft", *CASES)
    figures = [figure for name in tokenizers for figure in measure(texts, name)]
    click.echo(f"\nTokens per step, over {len(texts)} files.\n")
    report(figures)


if __name__ == "__main__":
    main()
