"""Load a tokenizer, for logs that hold text."""

import functools
from pathlib import Path
from typing import Any, Final

from ngramd.integration.replay.errors import ReplayError, missing_extra

DEFAULT_TOKENIZER: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_CHARS_MAX: Final = 16 << 20  # About the most tokens that a history holds.


class Tokenizer:
    """`name` is a model on the Hugging Face hub, a `tokenizer.json`, or a folder that has one.

    It is loaded on first use, so a log of token ids needs neither it nor its extra.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = name or DEFAULT_TOKENIZER
        self._is_chosen = name is not None

    @property
    def is_known(self) -> bool:
        """False if it is only the default, which a log's own token ids need not belong to."""
        return self._is_chosen or "_loaded" in vars(self)

    def encode(self, text: str) -> list[int]:
        if len(text) > TEXT_CHARS_MAX:
            raise ValueError(f"a text is longer than {TEXT_CHARS_MAX} characters")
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
        """With the added tokens."""
        return dict(self._loaded.get_vocab())

    def read_beside(self, file_name: str) -> str | None:
        """The text of another of the model's files, or None if it has no such file."""
        try:
            path = self._find(file_name)
            return path.read_text("utf-8-sig") if path and path.exists() else None
        except Exception as error:  # The hub's errors have no common base.
            raise ReplayError(f"cannot read {file_name} of {self.name!r}: {error}") from error

    def _find(self, file_name: str) -> Path | None:
        given = Path(self.name)
        if given.exists():
            return (given if given.is_dir() else given.parent) / file_name
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, file_name))
        except EntryNotFoundError:
            return None

    def load(self) -> None:
        _ = self._loaded

    @functools.cached_property
    def _loaded(self) -> Any:
        try:
            import tokenizers
        except ImportError:
            raise missing_extra("tokenizers", "tokenizer", "a tokenizer, for text,") from None
        given = Path(self.name)
        tokenizer: Any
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
            if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later.
                tokenizer.padding = tokenizer.truncation = None
                return tokenizer.compile()
            tokenizer.no_padding()
            tokenizer.no_truncation()
        except Exception as error:
            raise ReplayError(f"cannot load the tokenizer {self.name!r}: {error}") from error
        return tokenizer
