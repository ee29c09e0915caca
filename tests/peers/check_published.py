"""Has each tool quantise a Llama, and runs its files in tpkit. Not part of the tests.

pip install 'torch<2.16' transformers safetensors nvidia-modelopt compressed-tensors comfy-kitchen
python tests/peers/check_published.py
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import comfy_kitchen
import modelopt.torch.quantization as mtq
import torch
from comfy_kitchen.tensor import TensorWiseINT8Layout
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

TPKIT = Path(os.environ.get("TPKIT_BIN", Path(__file__).parents[2] / "build/bin")) / "tpkit"
IDS = torch.tensor([[3, 1, 4, 15, 9, 26]])


def llama() -> Any:
    config = LlamaConfig(
        vocab_size=31,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=4,
        initializer_range=0.1,
        architectures=["LlamaForCausalLM"],
    )
    return LlamaForCausalLM(config).eval()


def linears(model: Any) -> Iterator[tuple[str, Any]]:
    return ((name, layer) for name, layer in model.named_modules() if name.endswith("_proj"))


def check(title: str, folder: Path, theirs: torch.Tensor, allowed: float = 1e-4) -> None:
    case, output = folder / "case", folder / "output"
    save_file({"input_ids": IDS}, case)
    command = [TPKIT, "run", folder, "--input", case, "--output", output, "--ranks", "3"]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert result.returncode == 0 and not result.stderr, f"{title}: {result.stderr}"
    error = ((load_file(output)["logits"] - theirs).abs().max() / theirs.abs().max()).item()
    print(f"{title}: logits within {error:.1e}")
    assert error < allowed


def check_comfy(folder: Path, per_row: bool, **rotation: Any) -> None:
    model = llama()
    tensors = model.state_dict()
    marker = json.dumps({"format": "int8_tensorwise", **rotation}).encode()
    for name, layer in linears(model):
        codes, params = TensorWiseINT8Layout.quantize(layer.weight, per_channel=per_row, **rotation)
        tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"] = codes, params.scale
        tensors[f"{name}.comfy_quant"] = torch.tensor(list(marker), dtype=torch.uint8)
        layer.forward = partial(
            comfy_kitchen.int8_linear,
            weight=codes,
            weight_scale=params.scale,
            out_dtype=torch.float32,
            **rotation,
        )
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    check(f"comfy-kitchen int8, per_row={per_row} {rotation}", folder, model(IDS).logits)


def check_compressed_tensors(folder: Path, preset: str, allowed: float = 1e-4) -> None:
    model = llama()
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for _, layer in linears(model):
        rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        blocks = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        rounding = layer.quantization_scheme.weights
        scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), rounding)
        layer.weight_scale.copy_(scales.reshape(layer.weight_scale.shape))
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(0.05)
    theirs = model(IDS).logits
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(str(folder))
    check(f"compressed-tensors {preset}", folder, theirs, allowed)


def check_modelopt(folder: Path, recipe: str) -> None:
    model = mtq.quantize(llama(), getattr(mtq, recipe), lambda model: model(IDS))
    requantize_resmooth_fused_llm_layers(model)  # As exporting will, so that q, k and v can fuse.
    theirs = model(IDS).logits
    export_hf_checkpoint(model, export_dir=folder)
    check(f"ModelOpt {recipe}", folder, theirs)


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():

        def fresh() -> Path:
            return Path(tempfile.mkdtemp(dir=scratch))

        check_comfy(fresh(), per_row=False)
        check_comfy(fresh(), per_row=True)
        check_comfy(fresh(), per_row=True, convrot=True, convrot_groupsize=64)
        for preset in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK"):
            check_compressed_tensors(fresh(), preset)
        # It scales a token to 127.5, where tpkit and comfy-kitchen scale it to 127.
        check_compressed_tensors(fresh(), "W8A8", allowed=5e-2)
        for recipe in (
            "FP8_DEFAULT_CFG",
            "FP8_PER_CHANNEL_PER_TOKEN_CFG",
            "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
            "INT8_WEIGHT_ONLY_CFG",
            "INT8_SMOOTHQUANT_CFG",
        ):
            check_modelopt(fresh(), recipe)
