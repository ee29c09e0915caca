"""Holds `tpkit run` to transformers on a real model. Not part of the tests: it downloads one.

pip install torch transformers safetensors
python tests/peers/check_real_llama.py [MODEL]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TPKIT = Path(__file__).parents[2] / "build/bin/tpkit"
COUNT = 32
LAUNCHES = [(2, "tp=2"), (4, "tp=4"), (4, "sp=2,ring=2")]


def main():
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = snapshot_download(name, allow_patterns=["*.json", "model*.safetensors", "*.txt"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    ids = tokenizer("Gravity is the force that", return_tensors="pt").input_ids
    with torch.no_grad():
        logits = model(ids).logits
        greedy = model.generate(ids, max_new_tokens=COUNT, do_sample=False)[:, -COUNT:]
    print(repr(tokenizer.decode(greedy[0])))

    with tempfile.TemporaryDirectory() as scratch:
        inputs, output = Path(scratch, "in.safetensors"), Path(scratch, "out.safetensors")
        save_file({"input_ids": ids}, inputs)
        for ranks, mesh in LAUNCHES:
            command = ["mpirun", "-n", ranks, TPKIT, "run", folder, "--mesh", mesh]
            command += ["--input", inputs, "--output", output, "--generate", COUNT]
            subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
            got = load_file(output)
            error = ((got["logits"] - logits).abs().max() / logits.abs().max()).item()
            same = int((got["greedy"] == greedy).sum())
            print(f"{mesh}: {same} of {COUNT} ids equal, logits within {error:.1e}")
            assert same == COUNT and error < 1e-4


if __name__ == "__main__":
    main()
