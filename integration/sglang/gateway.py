"""Take each request's namespace from a gateway's header, in SGLang's tokenizer manager.

Every route of the Python server hands its requests to that manager. The hooks overwrite whatever a
caller put under their key, and `check_hooks` refuses any set-up in which they would not run.
"""

from typing import Any, Final

from ngramd.integration.core.engine import VOUCHED_KEY
from ngramd.integration.core.gateway import vouch_for_namespace
from ngramd.shm.log import logger

_MANAGER: Final = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_ADMIT: Final = "_init_req_state"
_TOKENIZE: Final = "_create_tokenized_object"


def register_hooks(header_name: str) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def note_namespace(_result: None, manager: Any, inputs: Any, request: Any = None) -> None:
        if not hasattr(inputs, "is_single"):  # This is one of `n` samples, and already tokenized.
            return
        headers = () if request is None else request.headers.raw
        log = None if _may_be_sglangs_own(manager, inputs) else logger
        namespace = vouch_for_namespace(headers, header_name, log)
        for one in [inputs] if inputs.is_single else (inputs[i] for i in range(len(inputs.rid))):
            setattr(one, VOUCHED_KEY, namespace)

    HookRegistry.register(f"{_MANAGER}.{_ADMIT}", note_namespace, HookType.AFTER)
    HookRegistry.register(f"{_MANAGER}.{_TOKENIZE}", _send_namespace, HookType.AFTER)


def check_hooks() -> None:
    """Raise `ValueError` if a request could reach the scheduler without passing the hooks."""
    from sglang.srt.environ import envs
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    if envs.SGLANG_RUST_SERVER.get():
        raise ValueError(
            "ngramd cannot read namespace_header with SGLANG_RUST_SERVER, since that server runs "
            "no Python hooks. Unset it, or have the gateway set ngramd_namespace in each body."
        )
    if not all(
        hasattr(getattr(TokenizerManager, one), "__wrapped__") for one in (_ADMIT, _TOKENIZE)
    ):
        raise ValueError(
            "ngramd's hooks for namespace_header are not in place. Set the option before SGLang "
            "loads its plug-ins. If it was set by then, SGLang has logged the cause."
        )


def _may_be_sglangs_own(manager: Any, inputs: Any) -> bool:
    """Return whether this may be a warm-up or a health check, which rightly lack the header."""
    from sglang.srt.managers.tokenizer_manager import ServerStatus, has_health_check_rid

    return bool(manager.server_status is ServerStatus.Starting or has_health_check_rid(inputs.rid))


def _send_namespace(tokenized: Any, _manager: Any, inputs: Any, *_rest: Any, **_more: Any) -> None:
    params = tokenized.sampling_params
    namespace = getattr(inputs, VOUCHED_KEY, "")
    params.custom_params = {**(params.custom_params or {}), VOUCHED_KEY: namespace}
