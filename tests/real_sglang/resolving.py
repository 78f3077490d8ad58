"""Run SGLang's own resolution of its arguments, told that it has a GPU. No model is loaded."""

import json
import logging
import logging.handlers
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

SHAPE = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
SHAPE |= {"num_hidden_layers": 4, "vocab_size": 128_000, "dtype": "bfloat16"}
MODELS = {
    "dense": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "windowed": {"model_type": "mistral", "architectures": ["MistralForCausalLM"]},
    "mla": {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]},
    "mamba": {"model_type": "falcon_h1", "architectures": ["FalconH1ForCausalLM"]},
    "recurrent": {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]},
}
CUDA = {"is_cuda": True, "has_flashinfer": True}
HOPPER = {"is_sm90": True, "is_hopper_with_cuda_12_3": True, "device_sm": 90}
BLACKWELL = {"is_sm100": True, "is_sm100_or_sm110": True, "is_blackwell": True, "device_sm": 100}
GPUS = {  # SGLang's facts about each, and its memory in MiB.
    "H100": (CUDA | HOPPER | {"device_capability": (9, 0)}, 80 << 10),
    "B200": (CUDA | BLACKWELL | {"device_capability": (10, 0)}, 180 << 10),
    "MI300": ({"is_hip": True, "is_gfx942": True}, 192 << 10),
}


def resolve(folder, model="dense", gpu="H100", variables=(), **arguments):
    from sglang.srt.arg_groups import memory_hook
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import max_speculative_num_draft_tokens
    from sglang.srt.runtime_context import override_platform
    from sglang.srt.server_args import ServerArgs

    from ngramd.integration.sglang import settings

    facts, memory_mib = GPUS[gpu]
    arguments = {"speculative_algorithm": "NGRAMD", "device": "cuda"} | arguments
    log = logging.handlers.BufferingHandler(1000)
    with (
        override_platform(**facts),
        mock.patch.dict(os.environ, variables),
        mock.patch.object(memory_hook, "get_device_memory_capacity", return_value=memory_mib),
        mock.patch.object(settings, "get_device_memory_capacity", return_value=memory_mib),
        mock.patch.object(logging.root, "handlers", [log]),
        mock.patch.object(settings.logger, "filters", []),  # Its rate limit.
    ):
        server_args = ServerArgs(model_path=str(folder / model), **arguments)
        try:
            server_args.resolve_once()
            server_args.check_server_args()
        except ValueError as error:
            return {"refusal": str(error)}
    resolved = resolving_view(server_args)
    return {
        "backend": resolved.attention_backend,
        "trees": (resolved.speculative_eagle_topk or 0) > 1,
        "nodes": resolved.speculative_num_draft_tokens,
        "reserved nodes": max_speculative_num_draft_tokens(server_args),
        "requests": resolved.max_running_requests,
        "cap": resolved.max_running_requests_cap,
        "largest graph": max(resolved.cuda_graph_config.decode.bs),
        "static memory": resolved.mem_fraction_static,
        "log": "\n".join(record.getMessage() for record in log.buffer),
    }


def main(cases):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    logging.getLogger("ngramd").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as name:
        for model, config in MODELS.items():
            (Path(name) / model).mkdir()
            (Path(name) / model / "config.json").write_text(json.dumps(SHAPE | config))
        print("\nfound:", json.dumps([resolve(Path(name), **case) for case in cases]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
