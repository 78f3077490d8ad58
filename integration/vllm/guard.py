"""After start-up nothing of ours may raise into vLLM: no draft is only slow, but that is fatal."""

import functools
from collections.abc import Callable
from typing import Final, ParamSpec, TypeVar

from ngramd.shm.log import rate_limited_logger

logger: Final = rate_limited_logger("vllm.ngramd")  # Under vLLM's, to share its handler and level.

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")


def guarded(
    message: str,
) -> Callable[[Callable[Arguments, ResultT]], Callable[Arguments, ResultT | None]]:
    """The function logs `message` and returns None in place of raising."""

    def guard(function: Callable[Arguments, ResultT]) -> Callable[Arguments, ResultT | None]:
        @functools.wraps(function)
        def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> ResultT | None:
            try:
                return function(*arguments, **options)
            except Exception:
                logger.exception(message)
                return None

        return call

    return guard
