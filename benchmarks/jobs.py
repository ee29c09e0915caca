"""A block of H3 through the command, on all cores, beside diffusers."""

import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import workloads
from diffusers import MiniMaxH3Transformer3DModel
from programs import BIN, CORES, output_of, print_heading, print_row, tpkit_report
from safetensors.torch import load_file

Rate = Callable[[], float]


@dataclass(frozen=True)
class Job:
    name: str
    unit: str
    ours: Rate
    peer: str
    theirs: Rate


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
    return float(tpkit_report("limit/arithmetic/f32", threads=CORES)["gflops"])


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
    jobs = list(h3_jobs(workloads.folder()))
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
