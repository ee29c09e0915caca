"""Has llama.cpp make a Q4_K_M file of a real model, and holds tpkit on 3 ranks to llama.cpp on it.

Not part of the tests: it needs llama.cpp's source and programs, and downloads a model unless MODEL
is a folder. The text is Python's reference manual.

pip install . torch transformers safetensors sentencepiece
python tests/peers/check_real_gguf.py LLAMA_CPP_SOURCE LLAMA_CPP_BIN OUTPUT.gguf [MODEL]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

ROOT = Path(__file__).parents[2]
ROWS, TOKENS = 8, 512


def output_of(*command):
    words = [str(word) for word in command]
    return subprocess.run(
        words, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def perplexity(file, rows, scratch, *flags):
    """Of the second half of each row, as llama-perplexity has it."""
    inputs, outputs = scratch / "in.safetensors", scratch / "out.safetensors"
    losses = []
    for ids in rows:
        save_file({"input_ids": ids[None].clone()}, inputs)
        output_of(
            ROOT / "build/bin/tpkit", "run", file, "--input", inputs, "--output", outputs, *flags
        )
        logits = load_file(outputs)["logits"][0, TOKENS // 2 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[TOKENS // 2 + 1 :]))
    return torch.stack(losses).mean().exp().item()


def main():
    source, programs, file = map(Path, sys.argv[1:4])
    model = sys.argv[4] if len(sys.argv) > 4 else "HuggingFaceTB/SmolLM2-360M-Instruct"
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"])
    text = "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"]
    rows = torch.tensor(ids[: ROWS * TOKENS]).view(ROWS, TOKENS)

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        output_of(
            sys.executable,
            source / "convert_hf_to_gguf.py",
            model,
            "--outfile",
            scratch / "wide.gguf",
        )
        output_of(programs / "llama-quantize", scratch / "wide.gguf", file, "Q4_K_M")
        (scratch / "text").write_text(text, "utf-8")
        sizes = ["-c", TOKENS, "--chunks", ROWS, "--no-escape"]
        report = output_of(
            programs / "llama-perplexity", "-m", file, "-f", scratch / "text", *sizes
        )
        theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", report)[0])
        ours = perplexity(file, rows, scratch, "--ranks", 3)
        full = perplexity(file, rows, scratch, "--activations", "full")
    print(f"llama.cpp {theirs:.3f}, tpkit {ours:.3f} ({ours / theirs - 1:+.2%}), in f32 {full:.3f}")
    assert abs(ours / theirs - 1) < 0.01

    question = "What is the capital of France?"
    answer = output_of(sys.executable, ROOT / "examples/chat.py", file, question, "-n", 3)
    print(answer, end="")
    assert "Paris" in answer


if __name__ == "__main__":
    main()
