"""Trains small Llamas through the command."""

import re
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from programs import BIN, duration, mpirun, output_of, print_heading, print_row, torch_seconds
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM


def new_llama(folder: Path, width: int, rows: int, tokens: int) -> list[object]:
    """Saves an untrained Llama over bytes, with rows of Python's reference manual as its text, and
    returns the command that trains it."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=4,
        num_attention_heads=width // 64,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    windows = text.unfold(0, tokens, tokens)
    ids = windows[torch.randperm(len(windows))[:rows]]
    save_file({"input_ids": ids, "labels": ids.clone()}, folder / "case.safetensors")
    return [BIN / "tpkit", "train", folder, "--input", folder / "case.safetensors", "--lr", 1e-3]


def step_seconds(*command: object) -> float:
    out = output_of(*mpirun(2), *command, "--steps", 7)
    rates = [float(rate) for rate in re.findall(r"(\d+) tokens/s", out)]
    return 8 * 256 / statistics.median(rates[2:])


def training() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "timed")
        command = new_llama(folder, 512, 8, 256)
        print_heading("Mesh", "tpkit", "With `--exact`", "PyTorch", "Ratios")
        for axis in ("dp", "fsdp"):
            ours = [
                step_seconds(*command, "--mesh", f"{axis}=2", *more) for more in ([], ["--exact"])
            ]
            theirs = torch_seconds(f"train/{axis}/{folder}", 2)
            ratios = ", ".join(f"{theirs / own:.2f}" for own in ours)
            print_row(f"`{axis}=2`", *map(duration, ours), duration(theirs), ratios)

        command = new_llama(Path(scratch, "learning"), 256, 1600, 128)
        print_heading("Precision", "First loss", "Mean of the last 20")
        for precision in ("f32", "bf16", "fp8"):
            output = Path(scratch, "losses.safetensors")
            options = [
                "--steps",
                200,
                "--batch",
                8,
                "--clip",
                1,
                "--mesh",
                "dp=2",
                "--output",
                output,
            ]
            output_of(*mpirun(2), *command, *options, "--precision", precision)
            losses = load_file(output)["losses"]
            print_row(precision, f"{losses[0]:.4f}", f"{losses[-20:].mean():.4f}")
