"""Holds the perplexity under `--activations int8` to within 1% of weight-only NVFP4's.

Not part of the tests: it downloads a model, unless MODEL is a folder. The text is Python's
reference manual.

pip install torch transformers safetensors
python tests/peers/check_int8_perplexity.py [MODEL]
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

TPKIT = Path(__file__).parents[2] / "build/bin/tpkit"
ROWS, TOKENS = 8, 512


def tpkit(*arguments):
    subprocess.run([TPKIT, *arguments], check=True, stdout=subprocess.DEVNULL)


def perplexity(model, rows, scratch, *flags):
    inputs, outputs = scratch / "in.safetensors", scratch / "out.safetensors"
    losses = []
    for ids in rows:
        save_file({"input_ids": ids[None].clone()}, inputs)
        tpkit("run", model, "--input", inputs, "--output", outputs, *flags)
        logits = load_file(outputs)["logits"][0]
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:]))
    return torch.stack(losses).mean().exp().item()


def main():
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"])
    text = AutoTokenizer.from_pretrained(model)("\n".join(topics.values()), verbose=False)
    windows = torch.tensor(text["input_ids"]).unfold(0, TOKENS, TOKENS)
    rows = windows[:: len(windows) // ROWS][:ROWS]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        tpkit("convert", model, scratch / "nvfp4", "--to", "nvfp4")
        full = perplexity(scratch / "nvfp4", rows, scratch, "--activations", "full")
        int8 = perplexity(scratch / "nvfp4", rows, scratch, "--activations", "int8")
    print(f"weight-only {full:.3f}, int8 {int8:.3f}: {int8 / full - 1:+.2%}")
    assert int8 < 1.01 * full


if __name__ == "__main__":
    main()
