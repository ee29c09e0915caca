"""Holds examples/gpt2.cpp to transformers on the real model. Not part of the tests: it downloads.

pip install torch transformers safetensors
python tests/peers/check_gpt2.py            # or --fixture, to write the tests' seeded model again
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

ROOT = Path(__file__).parents[2]
TEXT = "Gravity is the force that draws every mass towards every other, however far apart."


def write_fixture(folder):
    torch.manual_seed(1)
    sizes = {"vocab_size": 31, "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 3}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.4)
    ids = torch.randint(31, (2, 13))
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    save_file({"input_ids": ids, "logits": model(ids).logits}, folder / "case.safetensors")


def check_real_model():
    patterns = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    folder = snapshot_download("openai-community/gpt2", allow_patterns=patterns)
    ids = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    want = GPT2LMHeadModel.from_pretrained(folder).eval()(ids).logits
    with tempfile.TemporaryDirectory() as scratch:
        inputs, output = Path(scratch, "in.safetensors"), Path(scratch, "out.safetensors")
        save_file({"input_ids": ids}, inputs)
        for mesh in ["tp=5", "sp=5", "ring=5"]:
            subprocess.run([ROOT / "build/bin/gpt2", folder, mesh, inputs, output], check=True)
            got = load_file(output)["logits"]
            error = ((got - want).abs().max() / want.abs().max()).item()
            same = int((got.argmax(-1) == want.argmax(-1)).sum())
            print(f"{mesh}: {same} of {ids.numel()} next ids equal, logits within {error:.1e}")
            assert same == ids.numel() and error < 1e-4


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    if sys.argv[1:] == ["--fixture"]:
        write_fixture(ROOT / "tests/fixtures/gpt2")
    else:
        check_real_model()
