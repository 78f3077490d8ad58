"""Load a tokenizer, for traces that hold text."""

from collections.abc import Callable
from pathlib import Path
from typing import Final

from ngramd.integration.replay.errors import ReplayError, missing_extra

DEFAULT_TOKENIZER: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_encoder(name: str) -> Callable[[str], list[int]]:
    """`name` is a model on the Hugging Face hub, a `tokenizer.json`, or a folder that has one."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise missing_extra("tokenizers", "tokenizer", "a trace that holds text") from None
    path = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
    try:
        if Path(name).exists():
            tokenizer = Tokenizer.from_file(str(path))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
        # A tokenizer.json may ask for padding or truncation, which would change the traffic.
        if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later.
            tokenizer.padding = tokenizer.truncation = None
            encode = tokenizer.compile().encode
        else:
            tokenizer.no_padding()  # type: ignore[attr-defined]
            tokenizer.no_truncation()  # type: ignore[attr-defined]
            encode = tokenizer.encode  # type: ignore[attr-defined]
    except Exception as error:  # tokenizers raises plain Exceptions.
        raise ReplayError(f"cannot load the tokenizer {name!r}: {error}") from error
    return lambda text: encode(text, add_special_tokens=False).ids
