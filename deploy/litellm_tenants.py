"""Make LiteLLM's proxy name each caller's team in the X-Tenant header.

Put this file beside the proxy's config, and list `litellm_tenants.callback` under `callbacks`.
"""

from contextvars import ContextVar
from typing import Any

from fastapi import HTTPException
from litellm.integrations.custom_logger import CustomLogger

HEADER = "X-Tenant"
# Other calls, such as pass-through routes, forward a caller's own headers.
CALL_TYPES = ("acompletion", "atext_completion", "aresponses", "anthropic_messages", "aembedding")
_tenant: ContextVar[str] = ContextVar("tenant", default="")


class TenantHeader(CustomLogger):
    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: Any
    ) -> None:
        """Remember the team outside `data`, any part of which a caller's `fallbacks` can set."""
        _check_call_type(call_type)
        _tenant.set(user_api_key_dict.team_id or "")  # A key with no team shares nothing.

    async def async_pre_call_deployment_hook(
        self, kwargs: dict[str, Any], call_type: Any
    ) -> dict[str, Any]:
        """Set the header just before each attempt, in place of any that the caller gave."""
        _check_call_type(call_type)  # Again, since some pass-through routes skip the other hook.
        for field in ("headers", "extra_headers", "provider_specific_header"):
            if field in kwargs:
                kwargs[field] = _without_header(kwargs[field])
        kwargs["extra_headers"] = {**(kwargs.get("extra_headers") or {}), HEADER: _tenant.get()}
        return kwargs


def _check_call_type(call_type: Any) -> None:
    if (name := getattr(call_type, "value", call_type)) not in CALL_TYPES:
        raise HTTPException(403, f"{name} calls cannot carry the {HEADER} header safely")


def _without_header(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_header(one) for one in value]
    if isinstance(value, dict):
        return {k: _without_header(v) for k, v in value.items() if k.lower() != HEADER.lower()}
    return value


callback = TenantHeader()
