"""Has each tool read what `tpkit convert` writes in its dialect. Not part of the tests.

pip install 'torch<2.16' transformers safetensors nvidia-modelopt compressed-tensors comfy-kitchen
python tests/peers/check_dialects.py
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from comfy_kitchen.backends.eager import quantization as comfy
from comfy_kitchen.tensor import TensorWiseINT8Layout
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.quantization import disable_quantization, preset_name_to_scheme
from modelopt.torch.export.diffusers_utils import swizzle_nvfp4_scales
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).parents[2]
LLAMA = ROOT / "tests/fixtures/llama_biased"
SHAPES = {"a": (160, 96), "b": (128, 128), "c": (37, 48)}


def tpkit(*arguments):
    command = [Path(os.environ.get("TPKIT_BIN", ROOT / "build/bin")) / "tpkit", *arguments]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def convert(source, target, to, dialect="comfy"):
    tpkit("convert", source, target, "--to", to, "--dialect", dialect)
    return {name: tensor.clone() for name, tensor in load_file(target).items()}


def by_modelopt(layer, shape):
    packed = NVFP4QTensor(torch.Size(shape), torch.float32, layer["weight"])
    return packed.dequantize(
        scale=layer["weight_scale"], double_scale=layer["weight_scale_2"], block_sizes={-1: 16}
    )


def by_compressed_tensors(layer, _shape):
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    return NVFP4PackedCompressor.decompress(layer, scheme)["weight"]


def by_comfy(layer, shape):
    parts = layer["weight"], layer["weight_scale_2"], layer["weight_scale"]
    return comfy.dequantize_nvfp4(*parts, torch.float32)[: shape[0], : shape[1]]


def check_layers(folder):
    source, packed, plain = (folder / f"{name}.safetensors" for name in ("in", "packed", "plain"))
    weights = {f"{name}.weight": torch.randn(shape).bfloat16() for name, shape in SHAPES.items()}
    save_file(weights, source)
    readers = {
        "modelopt": by_modelopt,
        "compressed-tensors": by_compressed_tensors,
        "comfy": by_comfy,
    }
    for dialect, read in readers.items():
        stored = convert(source, packed, "nvfp4", dialect)
        ours = convert(packed, plain, "f32")
        for name, shape in SHAPES.items():
            layer = {key[2:]: tensor for key, tensor in stored.items() if key[0] == name}
            theirs, original = read(layer, shape), weights[f"{name}.weight"].float()
            # compressed-tensors decodes in bfloat16, rounding the scale and then the product.
            slack = 0 if theirs.dtype == torch.float32 else 2**-6
            torch.testing.assert_close(theirs.float(), ours[f"{name}.weight"], rtol=slack, atol=0)
            assert (theirs.float() - original).norm() < 0.11 * original.norm()
        print(f"{dialect}: its own decoder agrees", "exactly" if slack == 0 else "in bfloat16")

    # ModelOpt writes the tiled form but has no reader for it.
    expected = swizzle_nvfp4_scales(convert(source, packed, "nvfp4", "modelopt"))
    for name, tensor in convert(source, packed, "nvfp4", "modelopt-tiled").items():
        as_bytes = [t.reshape(-1).view(torch.uint8) for t in (tensor, expected[name])]
        assert torch.equal(*as_bytes) and tensor.shape == expected[name].shape, name
    print("modelopt-tiled: the bytes are those of ModelOpt's own tiling")

    stored, ours = convert(source, packed, "fp8"), convert(packed, plain, "f32")
    theirs = comfy.dequantize_per_tensor_fp8(
        stored["a.weight"], stored["a.weight_scale"], torch.float32
    )
    assert torch.equal(theirs, ours["a.weight"])
    print("comfy fp8: its own decoder agrees exactly")


def check_comfy_int8(folder: Path) -> None:
    source, packed, plain = (folder / f"{name}.safetensors" for name in ("in", "packed", "plain"))
    for width in (512, 192, 50):
        weight = torch.randn(37, width)
        save_file({"a.weight": weight}, source)
        stored, ours = convert(source, packed, "int8"), convert(packed, plain, "f32")["a.weight"]
        marker = json.loads(stored["a.comfy_quant"].numpy().tobytes())
        assert marker["format"] == "int8_tensorwise" and ("convrot" in marker) == (width != 50)
        rotation = {key: value for key, value in marker.items() if key.startswith("convrot")}
        params = TensorWiseINT8Layout.Params(
            stored["a.weight_scale"], torch.float32, (37, width), **rotation
        )
        theirs = TensorWiseINT8Layout.dequantize(stored["a.weight"], params)
        torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-5)
        codes, _ = TensorWiseINT8Layout.quantize(weight, per_channel=True, **rotation)
        same = (codes == stored["a.weight"]).float().mean().item()
        assert same > 0.999 and (theirs - weight).norm() < 0.01 * weight.norm()
        print(f"comfy int8, {width} inputs: its decoder agrees, and {same:.2%} of its own codes")


def transformers_logits(model: Path) -> torch.Tensor:
    with torch.no_grad():
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        # It rounds int8 inputs on another grid than tpkit, so both leave their inputs alone.
        loaded.apply(disable_quantization)
        logits: torch.Tensor = loaded(load_file(LLAMA / "case.safetensors")["input_ids"]).logits
    return logits.float()


def check_whole_model(folder: Path, source: Path, to: str, dialect: str, *flags: str) -> Path:
    """transformers opens a folder by its config, as a user would, or refuses it."""
    model = Path(tempfile.mkdtemp(dir=folder))
    tpkit("convert", source, model / "model.safetensors", "--to", to, "--dialect", dialect, *flags)
    title = " ".join(["transformers on", dialect, to, *flags])
    if dialect != "compressed-tensors" and to not in ("f32", "bf16"):
        try:
            AutoModelForCausalLM.from_pretrained(model)
        except (ValueError, RuntimeError) as refusal:
            print(f"{title}: refused, {str(refusal)[:70]}")
            return model
        raise AssertionError(f"{title}: loaded without complaint")
    case, output = LLAMA / "case.safetensors", folder / "out.safetensors"
    tpkit("run", model, "--input", case, "--output", output, "--ranks", 3, "--activations", "full")
    theirs = transformers_logits(model)
    error = ((load_file(output)["logits"] - theirs).abs().max() / theirs.abs().max()).item()
    print(f"{title}, in bfloat16: logits within {error:.1e}")
    assert error < 3e-2
    return model


def with_input_scales(model: Path) -> Path:
    """Makes a weight-only FP8 folder of compressed-tensors one that has been calibrated."""
    tensors = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith(".weight_scale")]:
        tensors[name.replace("weight_scale", "input_scale")] = torch.tensor([0.05])
    save_file(tensors, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    group = config["quantization_config"]["config_groups"]["group_0"]
    group["input_activations"] = group["weights"]
    (model / "config.json").write_text(json.dumps(config))
    return model


def check_whole_models(folder: Path) -> None:
    for dialect in ("comfy", "modelopt", "modelopt-tiled", "compressed-tensors"):
        for to in ("nvfp4", "int8", "fp8"):
            model = check_whole_model(folder, LLAMA, to, dialect)
    check_whole_model(folder, model, "bf16", "comfy")
    check_whole_model(folder, with_input_scales(model), "fp8", "modelopt")
    check_whole_model(folder, LLAMA, "int8", "compressed-tensors", "--activations", "quantized")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        check_layers(Path(scratch))
        check_comfy_int8(Path(scratch))
        check_whole_models(Path(scratch))
