"""Writes a Llama with random weights, using nothing but PyTorch."""

import argparse
import ctypes
import json
import struct
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # Those sizes, the blocks and the vocabulary.
    "8B": (4096, 14336, 32, 8, 32, 128256),
    "360M": (960, 2560, 15, 5, 32, 49152),
    "tiny": (48, 32, 3, 1, 1, 32),
}
TYPES = {
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
    torch.int64: "I64",
}


def save(path: Path, tensors: dict[str, Tensor]) -> None:
    header, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": TYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors.values():
            host = tensor.cpu().contiguous()
            file.write((ctypes.c_char * host.nbytes).from_address(host.data_ptr()))


def config_of(shape: str) -> dict[str, int]:
    return dict(zip((*SIZES, "num_hidden_layers", "vocab_size"), SHAPES[shape], strict=True))


def linear(name: str, rows: int, columns: int, nvfp4: bool) -> Iterator[tuple[str, Tensor]]:
    if not nvfp4:
        yield f"{name}.weight", torch.randn(rows, columns, dtype=torch.bfloat16) * columns**-0.5
        return
    yield f"{name}.weight", torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    yield f"{name}.weight_scale", (torch.rand(rows, columns // 16) + 0.5).to(torch.float8_e4m3fn)
    yield f"{name}.weight_scale_2", torch.tensor(columns**-0.5 / 3)


def write(folder: Path, shape: str, nvfp4: bool = False) -> int:
    """Returns how many bytes of weights a step reads. The blocks are alike, and cheap to draw."""
    width, inner, heads, kv_heads, blocks, vocabulary = SHAPES[shape]
    keys = width // heads * kv_heads
    gain = torch.ones(width, dtype=torch.bfloat16)
    block = {"input_layernorm.weight": gain, "post_attention_layernorm.weight": gain}
    for name, rows, columns in (
        *(
            ("self_attn.q", width, width),
            ("self_attn.k", keys, width),
            ("self_attn.v", keys, width),
        ),
        *(("self_attn.o", width, width), ("mlp.gate", inner, width), ("mlp.up", inner, width)),
        ("mlp.down", width, inner),
    ):
        block.update(linear(f"{name}_proj", rows, columns, nvfp4))
    read = {f"model.layers.{i}.{name}": block[name] for i in range(blocks) for name in block}
    read.update([("model.norm.weight", gain), *linear("lm_head", vocabulary, width, nvfp4)])
    table = torch.randn(vocabulary, width, dtype=torch.bfloat16)

    folder.mkdir()
    save(folder / "model.safetensors", read | {"model.embed_tokens.weight": table})
    config = config_of(shape) | {"model_type": "llama", "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config))
    if nvfp4:
        scheme = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
        (folder / "hf_quant_config.json").write_text(json.dumps(scheme))
    return sum(tensor.nbytes for tensor in read.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write it, with a case.safetensors")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--instead", type=Path, help="a real model's folder, to link to instead")
    given = parser.parse_args()
    torch.manual_seed(0)
    if given.instead:
        given.folder.mkdir()
        for file in given.instead.resolve().iterdir():
            (given.folder / file.name).symlink_to(file)
    else:
        write(given.folder, given.shape)
    save(given.folder / "case.safetensors", {"input_ids": torch.randint(32, (2, 9))})


if __name__ == "__main__":
    main()
