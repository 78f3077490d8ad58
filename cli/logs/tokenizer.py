"""Load a tokenizer, for logs that hold text."""

import functools
import re
from pathlib import Path
from typing import Any, Final

from ngramd.cli.logs.errors import ReplayError, import_extra
from ngramd.cli.logs.records import UNDECODABLE

DEFAULT_TOKENIZER: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_CHARS_MAX: Final = 16 << 20  # A history holds about this many tokens at most.
_NOT_TEXT: Final = re.compile(f"[{UNDECODABLE}\ud800-\udfff]")


class Tokenizer:
    """A tokenizer from the Hugging Face hub, a `tokenizer.json`, or a folder that has one.

    It is loaded on first use, so a log of token ids needs neither it nor its extra.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = name or DEFAULT_TOKENIZER
        self.is_chosen = bool(name)

    @property
    def is_known(self) -> bool:
        """Return False for an unused default, which a log's token ids need not belong to."""
        return self.is_chosen or self.is_loaded

    @property
    def is_loaded(self) -> bool:
        return "_loaded" in vars(self)

    def encode(self, text: str) -> list[int]:
        if len(text) > TEXT_CHARS_MAX:
            raise ValueError(f"a text is longer than {TEXT_CHARS_MAX} characters")
        if found := _NOT_TEXT.search(text):
            near = text[max(found.start() - 20, 0) : found.start()]
            cause = "bytes that are not UTF-8: name the file's --encoding"
            cause = cause if found[0] == UNDECODABLE else "half of a surrogate pair"
            raise ValueError(f"after {near!r} come {cause}")
        loaded = self._loaded
        try:
            ids: list[int] = loaded.encode(text, add_special_tokens=False).ids
        except Exception as error:  # tokenizers raises plain Exceptions.
            raise ValueError(f"the tokenizer cannot encode a text: {error}") from error
        return ids

    def decode(self, ids: list[int]) -> str:
        text: str = self._loaded.decode(ids, skip_special_tokens=False)
        return text

    def vocabulary(self) -> dict[str, int]:
        """Return the id of every token, including the added ones."""
        return dict(self._loaded.get_vocab())

    def load(self) -> None:
        _ = self._loaded

    @functools.cached_property
    def _loaded(self) -> Any:
        tokenizers = import_extra("tokenizers", "tokenizer", "a tokenizer, for text,")
        given = Path(self.name)
        try:
            if given.exists():
                path = given / "tokenizer.json" if given.is_dir() else given
                if not path.exists():
                    raise FileNotFoundError("the folder has no tokenizer.json")
                tokenizer = tokenizers.Tokenizer.from_file(str(path))
            elif self.name.startswith((".", "/", "~")) or given.suffix == ".json":
                raise FileNotFoundError("there is no such file or folder")
            else:
                tokenizer = tokenizers.Tokenizer.from_pretrained(self.name)
            # A tokenizer.json may ask for padding or truncation, which would change the traffic.
            tokenizer.no_padding()
            tokenizer.no_truncation()
        except Exception as error:
            raise ReplayError(f"cannot load the tokenizer {self.name!r}: {error}") from error
        return tokenizer
