"""Connect ngramd to an inference engine: vLLM, SGLang or any `torch.distributed` group."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ngramd.integration.distributed.broadcast import GroupDrafts
    from ngramd.integration.distributed.group import GroupProposer
    from ngramd.integration.vllm.gateway import NamespaceMiddleware
    from ngramd.integration.vllm.middleware import PredictionMiddleware
    from ngramd.integration.vllm.v1_proposer import VllmProposer

__all__ = [
    "GroupDrafts",
    "GroupProposer",
    "NamespaceMiddleware",
    "PredictionMiddleware",
    "VllmProposer",
]

# These import torch, which the demo and the vLLM plug-in's entry point must not.
_LAZY_MODULES = {
    "GroupDrafts": "distributed.broadcast",
    "GroupProposer": "distributed.group",
    "NamespaceMiddleware": "vllm.gateway",
    "PredictionMiddleware": "vllm.middleware",
    "VllmProposer": "vllm.v1_proposer",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
