"""Whole Llamas through the command: training, and decoding."""

import json
import os
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from programs import BIN, duration, mpirun, output_of, print_heading, print_row, torch_seconds
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 128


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
    return [BIN / "tpkit", "train", folder, "--input", folder / "case.safetensors"]


def training() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "timed")
        command = new_llama(folder, 512, 8, 256)
        print_heading("Mesh", "tpkit", "PyTorch", "Ratio")
        for axis in ("dp", "fsdp"):
            out = output_of(*mpirun(2), *command, "--steps", 7, "--mesh", f"{axis}=2")
            rates = [float(rate) for rate in re.findall(r"(\d+) tokens/s", out)]
            ours, theirs = (
                8 * 256 / statistics.median(rates[2:]),
                torch_seconds(f"train/{axis}/{folder}", 2),
            )
            print_row(f"`{axis}=2`", duration(ours), duration(theirs), f"{theirs / ours:.2f}")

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


def write_gguf(model: LlamaForCausalLM, path: Path) -> None:
    """The weights in f16, with no vocabulary and q and k in transformers' order: fit for timing."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().half() if weight.dim() == 2 else weight.detach()
        writer.add_tensor(names.get_name(name, [".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decoding() -> None:
    folder = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model*.safetensors"])
    cores = len(os.sched_getaffinity(0))
    print_heading(f"On {cores} cores", "Weights", "Tokens per second")
    arguments = [BIN / "tpkit", "run", folder, "--tokens", 1, "--generate", NEW_TOKENS]
    for name, launcher in (("tpkit, one rank", []), (f"tpkit, `tp={cores}`", mpirun(cores))):
        seconds = re.findall(r"generate: ([\d.]+) s", output_of(*launcher, *arguments))[0]
        print_row(name, "bf16", f"{NEW_TOKENS / float(seconds):.0f}")

    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as scratch:
        if shutil.which("llama-bench"):
            write_gguf(model, path := Path(scratch, "model.gguf"))
            report = output_of(
                "llama-bench", "-m", path, "-p", 0, "-n", NEW_TOKENS, "-t", cores, "-o", "json"
            )
            print_row("llama.cpp", "f16", f"{json.loads(report)[0]['avg_ts']:.0f}")
        else:
            print_row("llama.cpp", "", "skipped: llama-bench was not found")
    for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        model.to(dtype)
        for count in (4, NEW_TOKENS):
            start = time.perf_counter()
            model.generate(
                torch.tensor([[5]]), min_new_tokens=count, max_new_tokens=count, do_sample=False
            )
        print_row("transformers", name, f"{NEW_TOKENS / (time.perf_counter() - start):.0f}")
