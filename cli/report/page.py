"""Put the report together, and write it."""

import itertools
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

from ngramd.cli.logs.errors import ReplayError, import_extra
from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.cli.logs.traces import Log
from ngramd.cli.replay.figures import Outcome, Sample
from ngramd.cli.report.plots import draw_charts
from ngramd.cli.tune import wording
from ngramd.cli.tune.survey import Survey
from ngramd.shm import DraftOptions
from ngramd.shm.options import DRAFTERS, options_of

_TOKENS_SHOWN_MAX: Final = 400
# These characters are escaped, since they would vanish or reorder the text around them.
_CONTROLS: Final = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def write_report(
    path: Path,
    log: Log,
    outcome: Outcome,
    surveys: list[Survey],
    advice: Sequence[wording.Part] = (),
    drafter_label: str | None = None,
) -> None:
    """Write the report. An earlier one is replaced atomically."""
    jinja2 = import_extra("jinja2", "report", "--report")
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
    )
    page = templates.get_template("page.html").render(
        log=log,
        log_name=", ".join(path.name for path in log.paths),
        figures=outcome.figures(),
        settings=outcome.settings,
        drafter=drafter_label or _describe(outcome.settings.options),
        charts=draw_charts(outcome, surveys),
        advice=advice,
        trees=wording.tree_table(surveys),
        samples=[(one, _spans(one, log.tokenizer)) for one in sorted(outcome.samples)],
        shown_max=_TOKENS_SHOWN_MAX,
    )
    page = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], page.replace("\r\n", "\n"))
    is_stream = path.exists() and not path.is_file()  # It may be /dev/stdout.
    scratch = path.resolve().with_name(f".ngramd-{secrets.token_hex(8)}")
    try:
        (path if is_stream else scratch).write_text(page, "utf-8")
        if not is_stream:
            os.replace(scratch, path.resolve())
    except OSError as error:
        raise ReplayError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if os.path.lexists(scratch):
            scratch.unlink()


def _describe(options: DraftOptions) -> str:
    drafter = options.drafter
    if DRAFTERS[drafter].takes_namespace:
        drafter += " with a corpus" if options.namespace else " without a corpus"
    for name in options_of(options.drafter):
        if (value := getattr(options, name)) is not False:
            drafter += f", {name.replace('_', ' ')}" + ("" if value is True else f" {value}")
    return drafter


def _spans(sample: Sample, tokenizer: Tokenizer) -> Iterator[tuple[bool, str]]:
    """Yield a response's text in runs, each with whether it came from drafts."""

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids) if tokenizer.is_known else "".join(f"{id_} " for id_ in ids)

    shown = sample.response[:_TOKENS_SHOWN_MAX]
    text, tokens, start = decode(shown), 0, 0
    for was_drafted, run in itertools.groupby(sample.was_drafted[: len(shown)]):
        tokens += len(list(run))
        # A token may be part of a character, so spans are cut from the text of the whole.
        end = max(start, len(os.path.commonprefix([decode(shown[:tokens]), text])))
        yield was_drafted, text[start:end]
        start = end
    yield False, text[start:]
