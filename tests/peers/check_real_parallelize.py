"""Holds a split SmolLM2 to transformers on one rank: its greedy text, and its losses with LoRA.

Usage: torchrun --nproc_per_node N check_real_parallelize.py [FOLDER]
"""

import resource
import sys

import peft
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import tpkit

SOURCE = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = {"role": "user", "content": "Why is the sky blue?"}
ANSWER = {"role": "assistant", "content": "Because somebody painted it, early on a Tuesday."}


def results(model, tokenizer):
    prompt = tokenizer.apply_chat_template(
        [QUESTION], add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**prompt, max_new_tokens=48, do_sample=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4)
    chat = tokenizer.apply_chat_template([QUESTION, ANSWER], return_tensors="pt")
    losses = []
    for _ in range(8):
        loss = model(**chat, labels=chat["input_ids"]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return tokenizer.decode(reply[0, prompt["input_ids"].shape[1] :]), torch.tensor(losses)


def main():
    dist.init_process_group("gloo")
    tokenizer = AutoTokenizer.from_pretrained(SOURCE)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = tpkit.from_pretrained(LlamaForCausalLM, SOURCE, dtype=torch.float32)
    grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    share = sum(p.to_local().nbytes for p in model.parameters() if p.ndim == 2)
    text, losses = results(model, tokenizer)
    if dist.get_rank() == 0:
        whole = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
        expected_text, expected_losses = results(whole, tokenizer)
        print(f"{text}\nLoading took {grown / share:.2f} times the share, of {share >> 20} MiB")
        print(f"Losses {losses.tolist()}, off by {(losses - expected_losses).abs().max():.1e}")
        assert text == expected_text
        torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=1e-4)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
