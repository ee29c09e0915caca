"""Each causal language model of transformers, tiny, with sizes that 3 ranks do not divide."""

import inspect

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"), 101),
    **dict.fromkeys(("hidden_size", "n_embd"), 64),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers"), 4),
    **dict.fromkeys(("num_attention_heads", "n_head"), 8),
    "num_key_value_heads": 2,
    **dict.fromkeys(("head_dim", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"), 8),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "ffn_hidden_size"), 40),
    **dict.fromkeys(("dense_intermediate_size", "prefix_dense_intermediate_size"), 40),
    **dict.fromkeys(("moe_intermediate_size", "expert_ffn_hidden_size"), 40),
    **dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size"), 40),
    "moe_shared_expert_intermediate_size": 40,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "num_experts_per_token"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank", "laurel_rank"), 16),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), 4),
    **dict.fromkeys(("index_n_heads", "indexer_n_heads"), 4),
    **dict.fromkeys(("index_head_dim", "indexer_head_dim"), 16),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads"), 8),
    **dict.fromkeys(("mamba_d_head", "mamba_head_dim"), 16),
    **dict.fromkeys(("mamba_d_state", "ssm_state_size", "mamba_chunk_size", "chunk_size"), 8),
    "mamba_d_ssm": 128,
    "hidden_size_per_layer_input": 8,
    "rotary_dim": 4,
    "sliding_window": 5,
    "initializer_range": 0.1,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1),
}

_SWA = {"swa_num_attention_heads": 8, "swa_num_key_value_heads": 2, "swa_head_dim": 8}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_SLIDING = ["sliding_attention", "full_attention"] * 2

# What a config needs besides, by its model type.
OWN = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        "shared_experts_intermediate_size": 40,
        "per_layer_config": {},
        "head_dim": 16,
    },
    "gemma3": {
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 20,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
        }
    },
    "gemma4_unified_vision": {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2},
    "gemma4_vision": {"position_embedding_size": 8},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": _SLIDING},
    **dict.fromkeys(("inkling_text", "inkling2_text", "inkling2_loop_text"), _SWA),
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "phi4_multimodal_audio": {"num_blocks": 1, "nemo_conv_channels": 8},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2},
}
OWN["phi4_multimodal_audio"] |= {"ext_pw_out_channel": 64, "depthwise_separable_out_channel": 64}


def with_tp_plan():
    """The model types whose config, or whose text config, ships a tensor-parallel plan."""

    def has_plan(config):
        text = config.sub_configs.get("text_config")
        return bool(config.base_model_tp_plan or getattr(text, "base_model_tp_plan", None))

    configs = transformers.CONFIG_MAPPING
    return [kind for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if has_plan(configs[kind])]


def tiny(config, **changes):
    """A small instance of the class `config`, and of the configs that it holds."""
    taken = inspect.signature(config.__init__).parameters
    sizes = {name: size for name, size in SIZES.items() if name in taken}
    if "kv_lora_rank" in taken:  # Latent attention has keys for every head.
        sizes["num_key_value_heads"] = 8
    for name, inner in config.sub_configs.items():
        if inner is not transformers.AutoConfig and name in taken and name != "attn_config":
            sizes[name] = tiny(inner)
    return config(**{**sizes, **OWN.get(config.model_type, {}), **changes})


def build(kind, **changes):
    """The model, with noise added so that no norm is all ones and no bias all zeros."""
    torch.manual_seed(0)
    # Gemma 3n's image encoder needs timm, and has one size.
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES["gemma3n_text" if kind == "gemma3n" else kind]
    family = getattr(transformers, name)
    model = family._from_config(tiny(family.config_class, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def inputs():
    """Two sequences of 11 tokens, of which one starts with padding."""
    ids = torch.randint(2, 101, (2, 11), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids, "use_cache": False}
