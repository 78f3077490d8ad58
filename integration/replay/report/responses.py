"""A few responses, with the spans that came from drafts highlighted."""

import itertools
from typing import Final

from ngramd.integration.replay.figures import Sample
from ngramd.integration.replay.report.markup import Markup, tag
from ngramd.integration.replay.tokenizer import Tokenizer

_SHOWN: Final = 4
_TOKENS_SHOWN_MAX: Final = 400


def choose_requests(requests: int) -> frozenset[int]:
    """Spread evenly, so that they are typical and not the best."""
    return frozenset((2 * part + 1) * requests // (2 * _SHOWN) for part in range(_SHOWN))


def highlighted_responses(samples: list[Sample], tokenizer: Tokenizer) -> Markup:
    explanation = "Highlighted tokens came from drafts. Each of the others took a step."
    if not tokenizer.is_known:
        explanation += " The log holds token ids: give --tokenizer to see them as text."
    cards = (_card(sample, tokenizer) for sample in sorted(samples))
    return tag(
        "section",
        tag("h2", "Responses"),
        tag("p", explanation, class_="quiet"),
        tag("div", *cards, class_="responses"),
    )


def _card(sample: Sample, tokenizer: Tokenizer) -> Markup:
    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids) if tokenizer.is_known else "".join(f"{id_} " for id_ in ids)

    shown = sample.response[:_TOKENS_SHOWN_MAX]
    text = decode(shown)
    spans: list[str] = []
    tokens = start = 0
    for was_drafted, run in itertools.groupby(sample.was_drafted[: len(shown)]):
        tokens += len(list(run))
        # A token may be part of a character, so spans are cut from the text of the whole.
        so_far, end = decode(shown[:tokens]), start
        while end < min(len(so_far), len(text)) and so_far[end] == text[end]:
            end += 1
        spans.append(tag("mark", text[start:end]) if was_drafted else text[start:end])
        start = end
    spans.append(text[start:])
    heading = (
        f"Request {sample.number + 1:,}: {sum(sample.was_drafted):,} of "
        f"{len(sample.response):,} tokens from drafts"
    )
    if len(shown) < len(sample.response):
        heading += f" (the first {len(shown)} are shown)"
    return tag("article", tag("h3", heading), tag("div", *spans, class_="response", dir="auto"))
