"""Build HTML in which a plain string is always text."""

import html
import unicodedata
from collections.abc import Sequence
from typing import Final

_BIDI_CONTROLS: Final = frozenset(map(chr, [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]))


class Markup(str):
    """HTML that is safe as it stands. Make it with `tag`."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """`class_="a"` gives class="a", and `text_anchor` gives text-anchor."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(_spell(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{spelled}>{join(*children)}</{name}>")


def join(*parts: str) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else _escape(part) for part in parts))


def table(caption: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Markup:
    head = tag("tr", *(tag("th", heading, scope="col") for heading in headings))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    whole = tag("table", tag("caption", caption), tag("thead", head), tag("tbody", *body))
    return tag("div", whole, class_="scrolls")


def _spell(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def _escape(text: str) -> str:
    return html.escape("".join(map(_visible, text.replace("\r\n", "\n"))))


def _visible(char: str) -> str:
    """Control characters are spelled out: they would vanish, or reorder the text around them."""
    is_control = unicodedata.category(char) in ("Cc", "Cs") or char in _BIDI_CONTROLS
    return ascii(char)[1:-1] if is_control and char not in "\n\t" else char
