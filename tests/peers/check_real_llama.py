"""Holds `tpkit run` to transformers on a real model's answer, up to its end token.

Not part of the tests: it downloads a model, unless MODEL is a folder.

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
QUESTION = "Why is the sky blue? Answer in two sentences."
MOST = 200
LAUNCHES = [(1, "tp=1"), (2, "tp=2"), (2, "pp=2"), (4, "sp=2,ring=2")]


def main():
    folder = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "model*.safetensors", "*.txt"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chat = [{"role": "user", "content": QUESTION}]
    ids = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )["input_ids"]
    with torch.no_grad():
        logits = model(ids).logits
        greedy = model.generate(ids, max_new_tokens=MOST, do_sample=False)[:, ids.shape[1] :]
    print(repr(tokenizer.decode(greedy[0])))
    assert greedy[0, -1] == tokenizer.eos_token_id

    with tempfile.TemporaryDirectory() as scratch:
        inputs, output = Path(scratch, "in.safetensors"), Path(scratch, "out.safetensors")
        save_file({"input_ids": ids}, inputs)
        for ranks, mesh in LAUNCHES:
            command = ["mpirun", "--oversubscribe", "-n", ranks] if ranks > 1 else []
            command += [TPKIT, "run", folder, "--mesh", mesh, "--generate", MOST, "--stop"]
            command += ["--input", inputs, "--output", output]
            subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
            got = load_file(output)
            error = ((got["logits"] - logits).abs().max() / logits.abs().max()).item()
            assert torch.equal(got["greedy"], greedy), tokenizer.decode(got["greedy"][0])
            print(f"{mesh}: the same {greedy.numel()} ids, logits within {error:.1e}")
            assert error < 1e-4


if __name__ == "__main__":
    main()
