"""Put a streamed response together again."""

from typing import Any, Final

_GROWING_TEXTS: Final = ("text", "content", "reasoning", "reasoning_content", "arguments")
_INDEXED_LISTS: Final = ("choices", "tool_calls")


def join_chunks(chunks: list[Any]) -> dict[str, Any]:
    """Return the body that the call would have had without streaming."""
    if not all(isinstance(chunk, dict) for chunk in chunks):
        raise ValueError("each chunk of a streamed response must be an object")
    pieces: dict[str, list[Any]] = {}
    for chunk in chunks:
        for key, value in chunk.items():
            if value is not None:
                pieces.setdefault("message" if key == "delta" else key, []).append(value)
    return {key: _join_field(key, values) for key, values in pieces.items()}


def _join_field(key: str, values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if kinds == {dict}:
        return join_chunks(values)
    if kinds == {str} and key in _GROWING_TEXTS:
        return "".join(values)
    if kinds == {list} and key == "token_ids":
        return [token for tokens in values for token in tokens]
    if kinds == {list} and key in _INDEXED_LISTS:
        by_index: dict[str, list[Any]] = {}
        for item in (item for items in values for item in items):
            index = item.get("index") if isinstance(item, dict) else None
            by_index.setdefault(str(index), []).append(item)
        return list(map(join_chunks, by_index.values()))
    return values[0]
