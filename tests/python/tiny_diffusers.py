"""diffusers' transformers, tiny, with 4 heads and with token counts that 3 ranks do not divide."""

import diffusers
import torch

HEADS = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 2}
CHANNELS = {"in_channels": 4, "out_channels": 4}
WAN = {**HEADS, **CHANNELS, "text_dim": 12, "freq_dim": 16, "ffn_dim": 40}
H3 = {**HEADS, "hidden_size": 40, "num_refiner_layers": 1, "ffn_dim": 44, "in_channels": 2}
H3 |= {"text_dim": 12, "freq_dim": 16, "time_embed_hidden_dim": 20, "time_embed_dim": 10}
H3 |= {"rope_freq_dim": 2}
LTX = {**HEADS, **CHANNELS, "cross_attention_dim": 64, "caption_channels": 12}
AXES = (4, 6, 6)


def normal(*shape):
    return torch.randn(shape)


def text():
    return normal(2, 7, 12)


def text_mask():
    return torch.tensor([[1] * 7, [1] * 5 + [0] * 2])


def times():
    return torch.tensor([0.3, 0.8])


def video():
    """2 frames of 5 patches by 2."""
    return {
        "hidden_states": normal(2, 4, 2, 10, 4),
        "encoder_hidden_states": text(),
        "timestep": times(),
    }


def tokens():
    return {"hidden_states": normal(2, 20, 4), "encoder_hidden_states": text(), "timestep": times()}


def ids(count, axes):
    return torch.randint(0, 5, (count, axes)).float()


def packed(**indices):
    """H3's sequence of 19 tokens: 7 of text, then the others."""
    return {
        "encoder_hidden_states": text(),
        "timestep": times(),
        "timestep_indices": torch.randint(0, 2, (19,)),
        "token_tags": torch.randint(0, 3, (19,)),
        "position_ids": ids(19, 3),
        "text_indices": torch.arange(7),
        **{name: torch.arange(*span) for name, span in indices.items()},
    }


def cosmos3():
    return {
        "input_ids": torch.randint(0, 101, (7,)),
        "text_indexes": torch.arange(7),
        "position_ids": torch.randint(0, 9, (3, 27)),
        "und_len": 7,
        "sequence_length": 27,
        "vision_tokens": [normal(1, 4, 2, 10, 4)],
        "vision_token_shapes": [(2, 5, 2)],
        "vision_sequence_indexes": torch.arange(7, 27),
        "vision_mse_loss_indexes": torch.arange(7, 27),
        "vision_timesteps": torch.full((20,), 500.0),
        "vision_noisy_frame_indexes": [torch.arange(2)],
    }


def helios():
    return {
        **video(),
        "indices_hidden_states": torch.tensor([[1, 2]] * 2),
        "indices_latents_history_short": torch.tensor([[0]] * 2),
        "latents_history_short": normal(2, 4, 1, 10, 4),
    }


# Each class's settings, and a function that makes its inputs.
WITH_PLAN = {
    "ChronoEditTransformer3DModel": (WAN, video),
    "Cosmos3OmniTransformer": (
        {"head_dim": 16, "hidden_size": 40, "intermediate_size": 44, "latent_channel": 4}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 2}
        | {"patch_latent_dim": 16, "vocab_size": 101, "rope_axes_dim": [4, 2, 2]},
        cosmos3,
    ),
    "Flux2Transformer2DModel": (
        {**HEADS, **CHANNELS, "num_single_layers": 2, "joint_attention_dim": 12}
        | {"timestep_guidance_channels": 16, "axes_dims_rope": (4, 4, 4, 4)},
        lambda: {**tokens(), "img_ids": ids(20, 4), "txt_ids": ids(7, 4), "guidance": times()},
    ),
    "FluxTransformer2DModel": (
        {**HEADS, **CHANNELS, "num_single_layers": 2, "joint_attention_dim": 12}
        | {"pooled_projection_dim": 6, "axes_dims_rope": AXES},
        lambda: (
            tokens()
            | {"img_ids": ids(20, 3), "txt_ids": ids(7, 3), "pooled_projections": normal(2, 6)}
        ),
    ),
    "HeliosTransformer3DModel": ({**WAN, "rope_dim": AXES}, helios),
    "LTX2VideoTransformer3DModel": (
        {**LTX, "audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 2}
        | {"audio_attention_head_dim": 8, "audio_cross_attention_dim": 16},
        lambda: (
            tokens()
            | {"audio_hidden_states": normal(2, 5, 4), "audio_encoder_hidden_states": text()}
            | {"encoder_attention_mask": text_mask(), "audio_encoder_attention_mask": text_mask()}
            | {"num_frames": 2, "height": 5, "width": 2, "audio_num_frames": 5}
        ),
    ),
    "LTXVideoTransformer3DModel": (
        LTX,
        lambda: (
            tokens()
            | {"encoder_attention_mask": text_mask(), "num_frames": 2, "height": 5, "width": 2}
        ),
    ),
    "MiniMaxH3ImageTransformer2DModel": (
        H3,
        lambda: (
            packed(image_indices=(7, 19)) | {"hidden_states": normal(2, 12, 8), "pdd_step_index": 1}
        ),
    ),
    "MiniMaxH3Transformer3DModel": (
        {**H3, "audio_in_channels": 3},
        lambda: (
            packed(video_indices=(7, 15), audio_indices=(15, 19))
            | {"hidden_states": normal(2, 8, 8), "audio_hidden_states": normal(2, 4, 3)}
        ),
    ),
    "PAN2Transformer3DModel": (
        {**HEADS, **CHANNELS, "num_refiner_layers": 1, "text_embed_dim": 12, "rope_axes_dim": AXES},
        video,
    ),
    "QwenImage21Transformer2DModel": (
        {**HEADS, **CHANNELS, "context_in_dim": 12, "axes_dims_rope": AXES},
        lambda: (
            tokens()
            | {"img_shapes": [[(1, 10, 2)]] * 2, "encoder_hidden_states_mask": text_mask()}
            | {"img_mask": torch.tensor([[False] * 7 + [True] * 5] * 2)}
        ),
    ),
    "QwenImageTransformer2DModel": (
        {
            **HEADS,
            "in_channels": 4,
            "out_channels": 1,
            "joint_attention_dim": 12,
            "axes_dims_rope": AXES,
        },
        lambda: (
            tokens() | {"img_shapes": [[(1, 5, 4)]] * 2, "encoder_hidden_states_mask": text_mask()}
        ),
    ),
    "WanTransformer3DModel": (WAN, video),
}

# These ship no plan, and are built from diffusers' usual attention and feed-forward modules.
WITHOUT_PLAN = {
    "PixArtTransformer2DModel": (
        {**LTX, "out_channels": 8, "sample_size": 10, "use_additional_conditions": False},
        lambda: (
            video() | {"hidden_states": normal(2, 4, 10, 4), "encoder_attention_mask": text_mask()}
        ),
    ),
    "SD3Transformer2DModel": (
        {**HEADS, **CHANNELS, "sample_size": 10, "joint_attention_dim": 12, "qk_norm": "rms_norm"}
        | {"caption_projection_dim": 64, "pooled_projection_dim": 6, "pos_embed_max_size": 8},
        lambda: (
            video() | {"hidden_states": normal(2, 4, 10, 4), "pooled_projections": normal(2, 6)}
        ),
    ),
}
MODELS = WITH_PLAN | WITHOUT_PLAN


def shipped_with_plan():
    """The classes that this version of diffusers gives a plan, so that none goes untried."""
    names = [name for name in dir(diffusers.models) if "Transformer" in name]
    classes = {name: getattr(diffusers.models, name) for name in names}
    return [
        name
        for name, family in classes.items()
        if getattr(family, "_cp_plan", None) or getattr(family, "_tp_plan", None)
    ]


def build(name, **changes):
    torch.manual_seed(0)
    model = getattr(diffusers, name)(**MODELS[name][0] | changes)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def inputs(name):
    torch.manual_seed(1)
    return MODELS[name][1]()
