"""Measures the memory and time of `tpkit run --offload` on an H3 of the released width.

Usage: offload.py FOLDER [--blocks 8] [--tokens 4096] [--rounds 1] [--only-offloaded]

The model is written to FOLDER if it is not there: 1.3 GB for each block, and 1.7 GB more. Memory is
the process's peak resident set, which counts the pages of the mapped file too.
"""

import argparse
import json
import math
import os
import random
import re
import struct
import subprocess
import sys
from pathlib import Path

from programs import BIN, output_of, print_heading, print_row

WIDTH, INNER, MLP, TIME = 5376, 56 * 128, 14336, 2688
BLOCK = {
    "norm1.weight": [WIDTH],
    "norm2.weight": [WIDTH],
    **{f"attn.to_{part}.weight": [INNER, WIDTH] for part in "qkv"},
    **{f"attn.norm_{part}.weight": [128] for part in "qk"},
    "attn.to_out.0.weight": [WIDTH, INNER],
    "ff.net.0.proj.weight": [2 * MLP, WIDTH],
    "ff.net.2.weight": [WIDTH, MLP],
}


def linear(name: str, outputs: int, inputs: int) -> dict[str, list[int]]:
    return {f"{name}.weight": [outputs, inputs], f"{name}.bias": [outputs]}


MODULATED_BLOCK = BLOCK | linear("adaln_proj.linear", 18 * WIDTH, TIME)


def shapes_of(blocks: int) -> dict[str, list[int]]:
    shapes = {"token_refiner.final_norm.weight": [WIDTH], "norm_out.norm.weight": [WIDTH]}
    for layer in [
        ("proj_in", WIDTH, 96),
        ("audio_proj_in", WIDTH, 32),
        ("context_embedder", WIDTH, 5120),
        ("time_embedder.linear_1", WIDTH, 256),
        ("time_embedder.linear_2", TIME, WIDTH),
        ("norm_out.linear", 2 * WIDTH, TIME),
        ("proj_out", 96, WIDTH),
        ("audio_proj_out", 32, WIDTH),
    ]:
        shapes |= linear(*layer)
    for prefix, count, block in [
        ("token_refiner.refiner_blocks", 2, BLOCK),
        ("transformer_blocks", blocks, MODULATED_BLOCK),
    ]:
        shapes |= {
            f"{prefix}.{i}.{name}": size for i in range(count) for name, size in block.items()
        }
    return shapes


def write_model(path: Path, blocks: int) -> None:
    """In bf16. One run of random values repeats through all the tensors."""
    header, size = {}, 0
    for name, shape in shapes_of(blocks).items():
        end = size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    draw = random.Random(0)
    values = b"".join(struct.pack("<f", draw.gauss(0, 0.01))[2:] for _ in range(1_000_003))
    path.parent.mkdir(parents=True, exist_ok=True)
    (path.parent / "config.json").write_text('{"_class_name": "MiniMaxH3Transformer3DModel"}')
    with path.with_suffix(".partial").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for start in range(0, size, len(values)):
            file.write(values[: size - start])
    path.with_suffix(".partial").rename(path)


def measure(*flags: str) -> tuple[float, int]:
    """The seconds of the forward pass, and the peak in bytes."""
    with subprocess.Popen([BIN / "tpkit", "run", *flags], stdout=subprocess.PIPE, text=True) as job:
        printed = job.stdout.read() if job.stdout else ""
        peak = 1024 * os.wait4(job.pid, 0)[2].ru_maxrss
    seconds = re.search(r"^forward: (\S+) s", printed, re.MULTILINE)
    if not seconds:
        sys.exit("tpkit run failed")
    return float(seconds[1]), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--tokens", default="4096")
    parser.add_argument("--rounds", type=int, default=1, help="how often the two take turns")
    parser.add_argument("--only-offloaded", action="store_true", help="for a model beyond the RAM")
    arguments = parser.parse_args()
    model = arguments.folder / f"h3_{arguments.blocks}_blocks.safetensors"
    if not model.exists():
        write_model(model, arguments.blocks)

    flags = [str(model), "--tokens", arguments.tokens, "--ranks", "1"]
    plan = json.loads(output_of(BIN / "tpkit", "plan", *flags, "--json"))
    activations = plan["ranks"][0]["activation_bytes"]
    block = 2 * sum(math.prod(shape) for shape in MODULATED_BLOCK.values())
    print(f"A block is {block / 1e9:.2f} GB, and the activations {activations / 1e9:.2f} GB.")
    print_heading("Weights", "Forward pass", "Peak memory", "Less activations, in blocks")
    names = ["offloaded"] if arguments.only_offloaded else ["offloaded", "resident"]
    for name in names * arguments.rounds:
        seconds, peak = measure(*flags, *(["--offload"] if name == "offloaded" else []))
        print_row(
            name, f"{seconds} s", f"{peak / 1e9:.2f} GB", f"{(peak - activations) / block:.2f}"
        )


if __name__ == "__main__":
    main()
