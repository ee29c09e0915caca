"""Whole jobs through the command, on all cores, beside llama.cpp and diffusers."""

import json
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import workloads
from diffusers import MiniMaxH3Transformer3DModel
from programs import BIN, mpirun, output_of, print_heading, print_row, tpkit_report
from safetensors.torch import load_file, save_file

CORES = len(os.sched_getaffinity(0))
PROMPT, NEW_TOKENS, BATCH = 512, 128, 8
Rate = Callable[[], float]


@dataclass(frozen=True)
class Job:
    name: str
    unit: str
    ours: Rate
    peer: str
    theirs: Rate


def tpkit_rate(stage: str, *arguments: object, launcher: Sequence[str] = ()) -> float:
    report = output_of(*launcher, BIN / "tpkit", "run", *arguments)
    return float(re.findall(rf"{stage}: \d+ tokens, ([\d.]+) tokens/s", report)[0])


def llama_cpp_rate(program: Path, model: Path, prompt: int, new_tokens: int) -> float:
    sizes = ["-p", prompt, "-n", new_tokens]
    report = output_of(program, "-m", model, "-t", CORES, *sizes, "-r", 1, "-o", "json")
    return float(json.loads(report)[0]["avg_ts"])


def tpkit_gflops(model: Path, dtype: str) -> float:
    arguments = ["--input", model / "case.safetensors", "--dtype", dtype]
    report = output_of(BIN / "tpkit", "run", model, *arguments)
    return float(workloads.H3_FLOP / 1e9 / float(re.findall(r"forward: ([\d.]+) s", report)[0]))


def diffusers_gflops(folder: Path, dtype: torch.dtype) -> float:
    torch.set_num_threads(CORES)
    model = MiniMaxH3Transformer3DModel.from_pretrained(folder, torch_dtype=dtype)
    inputs = load_file(folder / "case.safetensors")
    with torch.inference_mode():
        start = time.perf_counter()
        model(**inputs)
        return float(workloads.H3_FLOP / 1e9 / (time.perf_counter() - start))


def peak_gflops() -> float:
    return float(tpkit_report("limit/arithmetic", threads=CORES)["gflops"])


def read_gigabytes_per_second() -> float:
    run = tpkit_report("limit/reading", threads=CORES)
    return float(run["gigabytes"] / run["real_time"] * 1000)


def decoder_jobs(folder: Path) -> Iterator[Job]:
    programs = workloads.llama_cpp(folder)
    batch = folder / "batch.safetensors"
    save_file({"input_ids": torch.arange(100, 100 + BATCH)[:, None]}, batch)
    for width, (model, gguf) in workloads.decoders(folder, programs / "llama-quantize").items():
        arguments = [model, *(["--activations", "int8"] if width == "4-bit" else [])]
        decode = partial(tpkit_rate, "decoding", *arguments, "--generate", NEW_TOKENS + 1)
        one_row = partial(decode, "--tokens", 1)
        prompt = partial(tpkit_rate, "prompt", *arguments, "--generate", 1, "--tokens", PROMPT)
        peer = partial(llama_cpp_rate, programs / "llama-bench", gguf)
        for name, ours, other, theirs in (
            (f"a prompt of {PROMPT}", prompt, "llama.cpp", partial(peer, PROMPT, 0)),
            ("decoding", one_row, "llama.cpp", partial(peer, 0, NEW_TOKENS)),
            (
                f"decoding on {CORES} MPI ranks",
                partial(one_row, launcher=mpirun(CORES)),
                "one rank",
                one_row,
            ),
            (f"decoding {BATCH} rows", partial(decode, "--input", batch), "one row", one_row),
        ):
            yield Job(f"SmolLM2-360M, {width}, {name}", "tokens/s", ours, other, theirs)


def h3_jobs(folder: Path) -> Iterator[Job]:
    model = workloads.h3_block(folder)
    name = f"H3 block, {workloads.H3_TOKENS} tokens"
    yield Job(
        f"{name}, f32", "GFLOP/s", partial(tpkit_gflops, model, "f32"), "the f32 peak", peak_gflops
    )
    for label, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        ours, theirs = partial(tpkit_gflops, model, label), partial(diffusers_gflops, model, dtype)
        yield Job(f"{name}, {label}", "GFLOP/s", ours, "diffusers", theirs)


def compare(rounds: int) -> None:
    """A ratio is the median of the rounds' own, since neighbouring runs meet much the same load."""
    folder = BIN.parent / "workloads"
    folder.mkdir(exist_ok=True)
    jobs = [*decoder_jobs(folder), *h3_jobs(folder)]
    reading = [read_gigabytes_per_second()]
    print_heading("Job", "tpkit", "Peer", "Its rate", "Ratio", "Range")
    for job in jobs:
        pairs = [(job.ours(), job.theirs()) for _ in range(rounds)]
        ours, theirs = (f"{statistics.median(rates):.1f}" for rates in zip(*pairs, strict=True))
        ratios = [own / other for own, other in pairs]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print_row(
            job.name,
            f"{ours} {job.unit}",
            job.peer,
            theirs,
            f"{statistics.median(ratios):.2f}",
            spread,
        )
        reading.append(read_gigabytes_per_second())
    print(f"\nThe {CORES} cores read memory at {statistics.median(reading):.1f} GB/s.")
