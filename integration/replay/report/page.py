"""Put the report together, and write it."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

from ngramd.integration.replay.errors import ReplayError
from ngramd.integration.replay.figures import Outcome
from ngramd.integration.replay.report import plots
from ngramd.integration.replay.report.markup import Markup, join, table, tag
from ngramd.integration.replay.report.responses import highlighted_responses
from ngramd.integration.replay.settings import ReplaySettings
from ngramd.integration.replay.traces import Log
from ngramd.integration.replay.tune import wording
from ngramd.integration.replay.tune.advice import Advice
from ngramd.integration.replay.tune.survey import Survey
from ngramd.shm import DraftOptions
from ngramd.shm.options import DRAFTERS, options_of

# The policy is a second guard: even a fault in escaping could run and fetch nothing.
_METADATA: Final = Markup(
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def render_report(
    log: Log,
    outcome: Outcome,
    surveys: list[Survey],
    advice: Sequence[Advice] = (),
    drafter_label: str | None = None,
) -> str:
    """`drafter_label` is for a drafter that the outcome's options do not describe."""
    settings, figures = outcome.settings, outcome.figures()
    title = f"Speculation on {', '.join(path.name for path in log.paths)}"
    style = Markup(Path(__file__).with_name("style.css").read_text())
    drafter = drafter_label or _describe_drafter(settings.options)
    body = tag(
        "main",
        tag("h1", title),
        tag("p", _describe_run(log, drafter, settings, figures), class_="quiet"),
        _headline(figures),
        tag(
            "section",
            plots.acceptance_by_position(figures),
            plots.gain_against_drafted(surveys, figures),
            plots.corpus_warming(surveys, settings.k, settings.options.min_confidence),
            class_="charts",
        ),
        _recommendation(advice) if advice else "",
        tag(
            "section",
            tag("h2", "What a tree would gain"),
            table(wording.TREE_CAPTION, wording.TREE_HEADINGS, wording.tree_rows(surveys)),
        ),
        highlighted_responses(outcome.samples, log.tokenizer),
    )
    head = tag("head", _METADATA, tag("title", title), tag("style", style))
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def write_report(path: Path, page: str) -> None:
    """An earlier report is replaced whole, or not at all."""
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout.
            path.write_text(page, "utf-8")
            return
        target = path.resolve()
        scratch = target.with_name(f".ngramd-{secrets.token_hex(8)}")
        try:
            scratch.write_text(page, "utf-8")
            os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise ReplayError(f"cannot write {path}: {error.strerror}") from error


def _describe_drafter(options: DraftOptions) -> str:
    drafter = options.drafter
    if DRAFTERS[drafter].takes_namespace:
        drafter += " with a corpus" if options.namespace else " without a corpus"
    for name in options_of(options.drafter):
        if (value := getattr(options, name)) is not False:
            drafter += f", {name.replace('_', ' ')}" + ("" if value is True else f" {value}")
    return drafter


def _describe_run(log: Log, drafter: str, settings: ReplaySettings, figures: dict[str, Any]) -> str:
    skipped = f" {log.bad_records:,} bad record(s) were skipped." if log.bad_records else ""
    return (
        f"This run replayed {figures['requests']:,} requests, {settings.concurrency} at a time. "
        f"Drafter: {drafter}, k = {settings.k}.{skipped}"
    )


def _headline(figures: dict[str, Any]) -> Markup:
    share = figures["accepted_tokens"] / max(1, figures["tokens"])
    tiles = {
        "tokens per step": f"{figures['tokens_per_step']:.2f}",
        "drafted per step": f"{figures['drafted_per_step']:.2f}",
        "of tokens came from drafts": f"{share:.0%}",
        f"steps for {figures['tokens']:,} tokens": f"{figures['steps']:,}",
    }
    items = (tag("li", tag("strong", value), " ", label) for label, value in tiles.items())
    return tag("ul", *items, class_="tiles")


def _recommendation(advice: Sequence[Advice]) -> Markup:
    parts = [
        join(
            table(wording.caption(each), wording.HEADINGS, wording.rows(each)),
            tag("p", wording.other_costs(each), class_="quiet"),
            tag("p", wording.verdict(each)),
            tag("code", wording.flags(each.best())) if each.best().pays else "",
        )
        for each in advice
    ]
    model = tag("p", wording.cost_model(advice[0].verify_cost), class_="quiet")
    return tag("section", tag("h2", "What to run"), model, *parts)
