"""The default framing of a chat: ChatML, with Qwen's tags for reasoning and tool calls."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ngramd.cli.logs.exchanges import Chat, Message, ToolCall
from ngramd.cli.logs.recorded import RecordedRequest
from ngramd.cli.logs.tokenizer import Tokenizer
from ngramd.cli.logs.values import as_json


def frame_in_chatml(chat: Chat, tokenizer: Tokenizer) -> Iterator[RecordedRequest]:
    """Each message is encoded on its own, so once for a whole conversation."""

    def encode(text: str) -> NDArray[np.int32]:
        return np.array(tokenizer.encode(text), np.int32)

    earlier = []
    if chat.tools:
        tools = "\n".join(map(as_json, chat.tools))
        earlier.append(encode(f"<|im_start|>system\n<tools>\n{tools}\n</tools><|im_end|>\n"))
    for index, message in enumerate(chat.messages):
        if message.is_response and index >= chat.first_generated:
            prompt = [*earlier, encode("<|im_start|>assistant\n")]
            yield RecordedRequest(prompt, tokenizer.encode(as_generated(message)))
        if index + 1 < len(chat.messages):
            earlier.append(encode(f"<|im_start|>{message.role}\n{as_resent(message)}<|im_end|>\n"))


def as_generated(message: Message) -> str:
    thought = f"<think>\n{message.reasoning}\n</think>\n\n" if message.reasoning else ""
    return thought + as_resent(message)


def as_resent(message: Message) -> str:
    """Reasoning is left out of later prompts, as most models' templates leave it out."""
    return "\n".join(filter(None, [message.content, *map(_as_tagged, message.tool_calls)]))


def _as_tagged(call: ToolCall) -> str:
    spelled = f'{{"name": {as_json(call.name)}, "arguments": {call.arguments}}}'
    return f"<tool_call>\n{spelled}\n</tool_call>"
