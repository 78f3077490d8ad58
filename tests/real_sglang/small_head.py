"""Generate a tiny Llama or mixture of experts, and draft heads for it."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

VOCABULARY, HIDDEN = 512, 64
SHAPE = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": HIDDEN}
SHAPE |= {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
SHAPE |= {"max_position_embeddings": 256, "initializer_range": 0.15, "eos_token_id": None}
EXPERTS = {"moe_intermediate_size": HIDDEN, "num_experts": 2, "num_experts_per_tok": 2}
EXPERTS |= {"head_dim": HIDDEN // 2, "norm_topk_prob": True}


def build_model(folder, has_experts):
    """Its first layer does most of the work, so that a head can be a copy of that layer."""
    torch.manual_seed(0)
    config = Qwen3MoeConfig(**SHAPE, **EXPERTS) if has_experts else LlamaConfig(**SHAPE)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    embeddings = model.model.embed_tokens.weight  # An EAGLE head does not normalize them.
    embeddings /= embeddings.square().mean(1, keepdim=True).sqrt()
    for layer in [] if has_experts else model.model.layers[1:]:
        layer.self_attn.o_proj.weight *= 0.1
        layer.mlp.down_proj.weight *= 0.1
    model.save_pretrained(folder)
    return model


def build_head(folder, model, algorithm):
    """An EAGLE head is often right, if its KV cache is. An EAGLE3 head gets no weights."""
    folder.mkdir()
    config = LlamaConfig(**SHAPE).to_dict() | {"num_hidden_layers": 1}
    if algorithm == "EAGLE3":
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": VOCABULARY}
        config |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}}
    else:
        config |= {"architectures": ["LlamaForCausalLMEagle"]}
        weights = model.model.layers[0].state_dict(prefix="layers.0.")
        del weights["layers.0.input_layernorm.weight"]
        weights["fc.weight"] = torch.cat([torch.eye(HIDDEN), 0.02 * torch.eye(HIDDEN)], 1)
        save_file(weights | {"fc.bias": torch.zeros(HIDDEN)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
