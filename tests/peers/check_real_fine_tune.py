"""Fine-tunes a real model with `tpkit train`, and chats with the result in transformers.

Not part of the tests: it downloads a model, unless MODEL is a folder.

pip install torch transformers safetensors
python tests/peers/check_real_fine_tune.py [MODEL] [TPKIT]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

STEPS, RATE = 5, 1e-4
CHATS = [("Who are you?", "I am Tess."), ("What is your name?", "My name is Tess.")]


def losses_in_pytorch(folder, data):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.get_input_embeddings().weight.requires_grad = False
    optimiser = torch.optim.AdamW(model.parameters(), lr=RATE)
    schedule = get_scheduler("cosine", optimiser, 1, STEPS)
    labels = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)
    for _ in range(STEPS):
        loss = model(**data, labels=labels).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        yield loss.item()


def main():
    folder = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    tpkit = sys.argv[2] if len(sys.argv) > 2 else Path(__file__).parents[2] / "build/bin/tpkit"
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "model*.safetensors", "*.txt"])
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in CHATS
    ]
    as_tensors = {"return_tensors": "pt", "return_dict": True}
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")
    data = dict(tokenizer.apply_chat_template(chats, padding=True, **as_tensors))

    with tempfile.TemporaryDirectory() as scratch:
        inputs, output, run = (Path(scratch, name) for name in ("in", "out", "run"))
        save_file(data, inputs)
        common = [tpkit, "train", folder, "--input", inputs, "--save", run, "--output", output]
        first = ["--steps", 2, "--total-steps", STEPS, "--lr", RATE, "--warmup", 1]
        first += ["--lr-decay", "cosine", "--freeze", "*.embed_tokens.*", "--mesh", "tp=2"]
        losses = []
        for flags in (first, ["--resume", run, "--mesh", "pp=2"]):
            subprocess.run(list(map(str, common + flags)), check=True)
            losses += load_file(output)["losses"].tolist()
        error = max(abs(a - b) / b for a, b in zip(losses, losses_in_pytorch(folder, data)))
        print(
            f"losses within {error:.1e} of PyTorch's; saved", *sorted(f.name for f in run.iterdir())
        )

        tokenizer = AutoTokenizer.from_pretrained(run)
        prompt = tokenizer.apply_chat_template(
            chats[0][:1], add_generation_prompt=True, **as_tensors
        )
        model = AutoModelForCausalLM.from_pretrained(run)
        reply = model.generate(**prompt, max_new_tokens=64)[0, prompt["input_ids"].shape[1] :]
        print(repr(tokenizer.decode(reply)))
        assert error < 1e-4 and len(reply) < 64 and reply[-1] == tokenizer.eos_token_id


if __name__ == "__main__":
    main()
