"""A plug-in of the rig's own: plain torch attention in the place of SGLang's `intel_amx`."""

import os
from types import SimpleNamespace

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
    if os.environ.get("RIG_HEAD"):
        factory = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_intel_amx"
        HookRegistry.register(f"{factory}_decode_backend", new_draft_backends, HookType.REPLACE)
        HookRegistry.register(f"{factory}_prefill_backend", new_extend_backend, HookType.REPLACE)
        gather = "sglang.srt.managers.overlap_utils.gather_spec_extras"
        HookRegistry.register(gather, gather_rows, HookType.REPLACE)
    if os.environ.get("RIG_OVERLAP"):  # A GPU's default. On a CPU, SGLang turns it off.
        from sglang.srt.arg_groups import speculative_hook

        speculative_hook._disable_overlap_schedule_for_cpu = lambda _server_args: None


def gather_rows(rows, *buffers):
    return [buffer[rows] for buffer in buffers]


def new_backend(runner):
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.mem_cache import allocation
    from sglang.srt.runtime_context import get_parallel, get_spec

    from tests.real_sglang import plans

    if not os.environ.get("RIG_HEAD"):
        plans.obey()
    else:
        plans.obey_beside_head()
    allocation.get_last_loc_triton = allocation.get_last_loc_torch  # For pages of several tokens.
    if has_graphs := bool(os.environ.get("RIG_GRAPHS")):
        import replayed_graphs

        replayed_graphs.install()
    # A GPU's backends read these only when they are built.
    nodes, steps = get_spec().speculative_num_draft_tokens, get_spec().speculative_num_steps
    is_causal = get_spec().speculative_eagle_topk == 1  # Then a GPU's kernels ignore the mask.

    class TreeAttention(TorchNativeAttnBackend):
        needs_cpu_seq_lens = False

        def init_cuda_graph_state(self, _batch_max, _tokens_max):
            pass

        def get_cuda_graph_seq_len_fill_value(self):
            return 1

        get_cpu_graph_seq_len_fill_value = get_cuda_graph_seq_len_fill_value

        def init_forward_metadata_out_graph(self, batch, in_capture=False):
            self.masks = None
            if batch.forward_mode.is_target_verify() and not in_capture:
                assert batch.spec_info.draft_token_num == nodes
                plans.record_width(get_parallel().tp_rank, nodes - 1)
                lens = batch.seq_lens[: len(batch.spec_info.retrieve_index)].tolist()
                self.masks = split_masks(batch.spec_info.custom_mask, lens, nodes, has_graphs)
            elif batch.forward_mode.is_draft_extend_v2() and not in_capture:
                assert batch.spec_info.num_tokens_per_req == nodes == steps + 1
                lens = batch.seq_lens[: batch.batch_size].tolist()
                self.masks = [torch.ones(nodes, length, dtype=torch.bool) for length in lens]

        init_forward_metadata = init_forward_metadata_out_graph

        def _run_sdpa_forward_extend(self, *arguments, **options):
            if self.masks is None:
                return super()._run_sdpa_forward_extend(*arguments, **options)
            return attend(self.masks, *arguments[:6], options["scaling"], is_causal)

    return TreeAttention(runner)


def new_extend_backend(factory):
    return "intel_amx", new_backend(factory.draft_model_runner)


def new_draft_backends(factory):
    """Return a backend for each pass of a head's draft. Each sees one more token."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    class DraftAttention(TorchNativeAttnBackend):
        def _run_sdpa_forward_decode(self, *arguments, **options):
            lens = arguments[6] + backends.index(self) + 1
            return super()._run_sdpa_forward_decode(*arguments[:6], lens, *arguments[7:], **options)

    passes = range(factory.speculative_num_steps - 1)
    backends = [DraftAttention(factory.draft_model_runner) for _ in passes]
    return "intel_amx", SimpleNamespace(
        attn_backends=backends, needs_cpu_seq_lens=False, init_forward_metadata=lambda _batch: None
    )


def split_masks(flat, history_lens, nodes, are_full):
    """Return each request's mask over its history and its nodes."""
    if are_full:
        sizes = [nodes * (length + nodes) for length in history_lens]
        return [mask.view(nodes, -1) for mask in flat[: sum(sizes)].split(sizes)]
    masks = flat[: len(history_lens) * nodes**2].view(-1, nodes, nodes)
    pairs = zip(masks, history_lens, strict=True)
    return [torch.cat([mask.new_ones(nodes, length), mask], 1) for mask, length in pairs]


def attend(masks, queries, out, keys, values, slots, rows, scale, is_causal):
    out.zero_()  # A graph's padding has no masks.
    for number, mask in enumerate(masks):
        nodes, length = mask.shape
        own, seen = slice(number * nodes, (number + 1) * nodes), slots[rows[number], :length]
        mask = torch.ones_like(mask).tril(length - nodes) if is_causal else mask
        heads = (part.transpose(0, 1) for part in (queries[own], keys[seen], values[seen]))
        result = scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True)
        out[own] = result.transpose(0, 1)
