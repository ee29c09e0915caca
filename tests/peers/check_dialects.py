"""Has each tool read what `tpkit convert` writes in its dialect. Not part of the tests.

pip install 'torch<2.16' transformers safetensors nvidia-modelopt compressed-tensors comfy-kitchen
python tests/peers/check_dialects.py
"""

import subprocess
import tempfile
from pathlib import Path

import torch
from comfy_kitchen.backends.eager import quantization as comfy
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from modelopt.torch.export.diffusers_utils import swizzle_nvfp4_scales
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).parents[2]
SHAPES = {"a": (160, 96), "b": (128, 128), "c": (37, 48)}


def tpkit(*arguments):
    command = [ROOT / "build/bin/tpkit", *arguments]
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


def check_whole_model(folder, to):
    """transformers opens a compressed-tensors folder by its config, as a user would."""
    source = ROOT / "tests/fixtures/llama_biased"
    (model := folder / to).mkdir()
    convert(source, model / "model.safetensors", to, "compressed-tensors")
    case, output = source / "case.safetensors", folder / "out.safetensors"
    tpkit("run", model, "--input", case, "--output", output, "--ranks", 3)
    with torch.no_grad():
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        theirs = loaded(load_file(case)["input_ids"]).logits.float()
    error = ((load_file(output)["logits"] - theirs).abs().max() / theirs.abs().max()).item()
    print(
        f"transformers in bfloat16 on a compressed-tensors {to} folder: logits within {error:.1e}"
    )
    assert error < 3e-2


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        check_layers(Path(scratch))
        check_whole_model(Path(scratch), "nvfp4")
        check_whole_model(Path(scratch), "fp8")
