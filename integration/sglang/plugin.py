"""Register ngramd with SGLang. Every SGLang process calls this entry point, so it imports little.

Several of SGLang's checks compare with the name NGRAM, those for LoRA among them. So NGRAMD is
resolved to that name before anything reads it, and only the worker's class differs. A hybrid
keeps the user's own algorithm, and likewise gets another worker.

SGLang only logs what `register` raises. Refusals therefore come later, from its own start-up.
"""

import contextlib
from collections.abc import Callable
from typing import Any, Final, NoReturn

from ngramd.integration.sglang import gateway
from ngramd.integration.sglang.flags import (
    ALGORITHM,
    SERIES,
    read_hybrid_options,
    read_options,
    wants_hybrid,
)

_STOCK_ALGORITHM: Final = "NGRAM"
_FIRST_STEP: Final = "validate_removed_options"
_SPECULATIVE_STEP: Final = "handle_speculative_decoding"


def register() -> None:
    from sglang.version import __version__ as version  # Its distributions have several names.

    if not version.startswith(f"{SERIES}."):
        _register_refusal(
            f"this ngramd works with SGLang {SERIES}, and {version} is installed. Install "
            f"SGLang {SERIES} or, if that is older than yours, upgrade ngramd."
        )
        return
    try:
        _register_hooks()
    except Exception as error:
        _register_refusal(f"ngramd cannot hook into this build of SGLang {version}: {error!r}")


def _register_hooks() -> None:
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.speculative.spec_info.SpeculativeAlgorithm.create_worker"
    HookRegistry.register(target, _choose_worker, HookType.AROUND)
    if wants_hybrid():
        target = "sglang.srt.managers.utils.compute_num_reserved_tokens"
        HookRegistry.register(target, _reserve_as_the_head_alone, HookType.AROUND)
    with contextlib.suppress(ValueError):  # Bad options stop the start later, if ngramd is chosen.
        options = (
            read_hybrid_options()[0] if wants_hybrid() else read_options(can_verify_trees=True)
        )
        if options.namespace_header:
            gateway.register_hooks(options.namespace_header)
    register_resolution_hook(_SPECULATIVE_STEP)(_resolve_speculation)
    register_resolution_hook(_FIRST_STEP)(_take_stock_name)  # Last, as it makes NGRAMD valid.


def _register_refusal(message: str) -> None:
    if wants_hybrid():  # No hook of ours would run later, and SGLang lets this exception pass.
        raise SystemExit(f"ngramd cannot draft beside a head: {message}")
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    def refuse(_server_args: Any) -> NoReturn:
        raise ValueError(message)

    SpeculativeAlgorithm.register(ALGORITHM, validate_server_args=refuse)(refuse)


def _is_chosen(server_args: Any) -> bool:
    """Return whether the user chose ngramd. `server_args` keeps the value from before resolving."""
    return (server_args.speculative_algorithm or "").upper() == ALGORITHM


def _take_stock_name(server_args: Any, previous: Callable[[Any], None]) -> None:
    if _is_chosen(server_args):
        from sglang.srt.arg_groups.overrides import declare_resolution

        # Chains pass every check on the way. Trees are chosen once the attention backend is known.
        declare_resolution(
            server_args,
            "ngramd",
            speculative_algorithm=_STOCK_ALGORITHM,
            speculative_ngram_max_bfs_breadth=1,
        )
    previous(server_args)


def _resolve_speculation(server_args: Any, previous: Callable[[Any], None]) -> None:
    if not (_is_chosen(server_args) or wants_hybrid()):
        previous(server_args)
        return
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from ngramd.integration.sglang.hybrid_settings import resolve_hybrid
    from ngramd.integration.sglang.settings import resolve_speculation

    if not hasattr(SpeculativeAlgorithm.create_worker, "__wrapped__"):
        raise ValueError("SGLang could not apply ngramd's hook, and has logged why")
    resolve = resolve_hybrid if wants_hybrid() else resolve_speculation
    resolve(server_args, previous)


def _choose_worker(create_worker: Callable[..., Any], algorithm: Any, server_args: Any) -> Any:
    if wants_hybrid() and server_args.disaggregation_mode != "prefill":  # That one never drafts.
        from ngramd.integration.sglang.hybrid_worker import HybridWorker

        return HybridWorker
    if not _is_chosen(server_args):
        return create_worker(algorithm, server_args)
    from ngramd.integration.sglang.worker import NgramdWorker

    return NgramdWorker


def _reserve_as_the_head_alone(count_reserved_tokens: Callable[[], int]) -> int:
    """Keep the ceiling from shortening the context. No wide step runs near the context's end."""
    from sglang.srt.runtime_context import get_spec

    if get_spec().speculative_adaptive:  # The largest size is then the head's own.
        return count_reserved_tokens()
    with get_spec().override(max_speculative_num_draft_tokens=None):
        return count_reserved_tokens()
