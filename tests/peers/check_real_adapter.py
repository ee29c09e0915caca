"""Trains an adapter over a real model in NVFP4, and holds it to PEFT. Prints peak memory.

Not part of the tests: it downloads a model, unless MODEL is a folder.

pip install torch transformers peft safetensors
python tests/peers/check_real_adapter.py [MODEL] [TPKIT]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[2]
STEPS, ROWS, TOKENS = 10, 2, 128


def main():
    folder = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
    tpkit = sys.argv[2] if len(sys.argv) > 2 else ROOT / "build/bin/tpkit"
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "model*.safetensors", "*.txt"])
    ids = AutoTokenizer.from_pretrained(folder)((ROOT / "docs/terms.md").read_text())["input_ids"]
    ids = torch.tensor(ids)[: ROWS * TOKENS].reshape(ROWS, TOKENS)

    with tempfile.TemporaryDirectory() as scratch:
        inputs, output, run, packed, plain = (
            Path(scratch, name) for name in ("in", "out", "run", "nvfp4", "plain")
        )

        def command(*arguments):
            """Returns the peak of resident megabytes."""
            words = ["/usr/bin/time", "-f%M", "-o", output.with_name("peak"), tpkit, *arguments]
            subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)
            return int(output.with_name("peak").read_text()) * 1024 / 1e6

        save_file({"input_ids": ids}, inputs)
        command("convert", folder, packed, "--to", "nvfp4")
        command("convert", packed, plain, "--to", "f32")
        files = ("--input", inputs, "--output", output)
        adapter = ("--lora-rank", 8, "--lora-alpha", 16)
        for title, model, flags in (
            ("all weights", folder, ("--lr", 1e-5)),
            ("an adapter", folder, adapter),
            ("an adapter over NVFP4", packed, (*adapter, "--activations", "full", "--save", run)),
        ):
            peak = command("train", model, *files, "--steps", STEPS, *flags)
            losses = load_file(output)["losses"]
            print(f"{title}: {peak:.0f} MB, loss from {losses[0]:.3f} to {losses[-1]:.3f}")

        command("run", packed, *files, "--lora", run, "--activations", "full", "--mesh", "tp=2")
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model.load_state_dict(load_file(plain), strict=False)
        with torch.no_grad():
            want = PeftModel.from_pretrained(model, run)(input_ids=ids).logits
        error = (load_file(output)["logits"] - want).abs().max() / want.abs().max()
        print(f"with the adapter, logits are within {error:.1e} of PEFT's")
    return int(error > 1e-4 or losses[-1] >= losses[0])


if __name__ == "__main__":
    sys.exit(main())
