"""A plug-in of the rig's own: plain torch attention in the place of SGLang's `intel_amx`."""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention


def register():
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.runtime_context import override_platform

    override_platform(has_amx=True).install()
    register_attention_backend("intel_amx")(new_backend)
    # The record of routed experts is in pinned memory, which needs CUDA.
    pin = "sglang.srt.mem_cache.pool_host.common._cuda_host_register"
    HookRegistry.register(pin, lambda *_arguments: None, HookType.REPLACE)
    if os.environ.get("RIG_OVERLAP"):  # A GPU's default. On a CPU, SGLang turns it off.
        from sglang.srt.arg_groups import speculative_hook

        speculative_hook._disable_overlap_schedule_for_cpu = lambda _server_args: None


def new_backend(runner):
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.mem_cache import allocation
    from sglang.srt.runtime_context import get_spec

    allocation.get_last_loc_triton = allocation.get_last_loc_torch  # For pages of several tokens.
    is_causal = get_spec().speculative_eagle_topk == 1  # Then a GPU's kernels ignore the mask.

    class TreeAttention(TorchNativeAttnBackend):
        def init_forward_metadata(self, forward_batch):
            super().init_forward_metadata(forward_batch)
            is_verifying = forward_batch.forward_mode.is_target_verify()
            self.trees = forward_batch.spec_info if is_verifying else None

        def _run_sdpa_forward_extend(self, *arguments, **options):
            if self.trees is None:
                return super()._run_sdpa_forward_extend(*arguments, **options)
            return attend(self.trees, *arguments[:7], options["scaling"], is_causal)

    return TreeAttention(runner)


def attend(trees, queries, out, keys, values, slots, rows, history_lens, scale, is_causal):
    nodes = trees.draft_token_num
    for number, mask in enumerate(trees.custom_mask.view(-1, nodes, nodes)):
        own, length = slice(number * nodes, (number + 1) * nodes), int(history_lens[number])
        seen = slots[rows[number], : length + nodes]
        mask = torch.ones_like(mask).tril() if is_causal else mask
        mask = torch.cat([mask.new_ones(nodes, length), mask], 1)
        heads = (part.transpose(0, 1) for part in (queries[own], keys[seen], values[seen]))
        result = scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True)
        out[own] = result.transpose(0, 1)
