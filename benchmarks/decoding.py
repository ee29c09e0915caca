"""A real decoder through the command, beside llama.cpp on the same file, and beside the limits."""

import json
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import workloads
from gguf import GGUFReader
from programs import BIN, CORES, mpirun, output_of, print_heading, print_row, tpkit_report
from safetensors.torch import save_file
from transformers import AutoConfig

Rates = dict[str, float]  # Tokens a second, for "prompt" and for "decoding".


@dataclass(frozen=True)
class Load:
    sequences: int
    prompt: int
    steps: int

    def label(self, stage: str) -> str:
        if stage == "prompt":
            return f"a prompt of {self.prompt}"
        many = f" {self.sequences} sequences" if self.sequences > 1 else ""
        return f"decoding{many}{' after it' if self.prompt > 1 else ''}"


PROMPT, ONE, MANY, LONG = Load(1, 512, 0), Load(1, 1, 128), Load(32, 1, 64), Load(1, 6144, 64)


@dataclass(frozen=True)
class Job:
    name: str
    ours: list[object]  # The model, and any flags.
    gguf: Path
    load: Load
    targets: Rates  # Over llama.cpp, for each stage that is shown. Zero for none.
    launcher: Sequence[str] = ()


def tpkit_rates(*arguments: object, launcher: Sequence[str] = ()) -> Rates:
    report = output_of(*launcher, BIN / "tpkit", "run", *arguments)
    found = re.findall(r"(\w+): \d+ tokens, ([\d.]+) tokens/s", report)
    return {stage: float(rate) for stage, rate in found}


def our_rates(job: Job, folder: Path) -> Rates:
    inputs = folder / "prompts.safetensors"
    shape = job.load.sequences, job.load.prompt
    ids = torch.randint(100, 40000, shape, generator=torch.Generator().manual_seed(0))
    save_file({"input_ids": ids}, inputs)
    sizes = ["--input", inputs, "--generate", job.load.steps + 1]
    return tpkit_rates(*job.ours, *sizes, launcher=job.launcher)


def llama_cpp_rates(job: Job, programs: Path) -> Rates:
    load, common = job.load, ["-m", job.gguf, "-t", CORES]
    if load in (PROMPT, ONE):
        sizes = ["-p", 0 if load.steps else load.prompt, "-n", load.steps, "-r", 1]
        (run,) = json.loads(output_of(programs / "llama-bench", *common, *sizes, "-o", "json"))
        return {"decoding" if load.steps else "prompt": run["avg_ts"]}
    sizes = ["-npp", load.prompt, "-ntg", load.steps, "-npl", load.sequences, "-c", 8192]
    report = output_of(
        programs / "llama-batched-bench", *common, *sizes, "--output-format", "jsonl"
    )
    run = json.loads(re.findall(r"\{.*\}", report)[0])
    return {"prompt": run["speed_pp"], "decoding": run["speed_tg"]}


def peaks() -> dict[str, float]:
    """Operations a second in each type, and bytes a second."""
    reading = tpkit_report("limit/reading", threads=CORES)
    return {"reading": reading["gigabytes"] / reading["real_time"] * 1e12} | {
        kind: tpkit_report(f"limit/arithmetic/{kind}", threads=CORES)["gflops"] * 1e9
        for kind in ("bf16", "int8")
    }


def limit(job: Job, stage: str, peak: dict[str, float]) -> float:
    """Tokens a second if the products ran at the peak, or reading did, and all else were free."""
    config, load = AutoConfig.from_pretrained(workloads.real_model()), job.load
    tensors = GGUFReader(job.gguf).tensors
    in_blocks = sum(int(one.n_elements) for one in tensors if one.name.startswith("blk."))
    channels = config.num_hidden_layers * config.head_dim
    if stage == "prompt":
        tokens, keys = load.prompt, load.prompt / 2
    else:
        tokens, keys = load.sequences, load.prompt + load.steps / 2
    products = 2 * (tokens * in_blocks + load.sequences * config.vocab_size * config.hidden_size)
    attention = 4 * tokens * keys * config.num_attention_heads * channels
    cache = 4 * load.sequences * keys * config.num_key_value_heads * channels
    kind = "bf16" if job.gguf.stem == "BF16" else "int8"
    arithmetic = products / peak[kind] + attention / peak["bf16"]
    reading = (sum(int(one.n_bytes) for one in tensors) + cache) / peak["reading"]
    return float(tokens / max(arithmetic, reading))


def jobs(folder: Path, programs: Path) -> Iterator[Job]:
    files = workloads.gguf_files(folder, programs / "llama-quantize")
    for kind in ("Q4_0", "Q4_K_M"):
        yield Job(kind, [files[kind]], files[kind], PROMPT, {"prompt": 2.2})
        yield Job(kind, [files[kind]], files[kind], ONE, {"decoding": 1.4})
        yield Job(kind, [files[kind]], files[kind], MANY, {"decoding": 2})
        yield Job(kind, [files[kind]], files[kind], LONG, {"prompt": 3.5, "decoding": 2.2})
    fast = ["--activations", "fast"]
    for name, ours, kind, target in (
        ("Q8_0", [files["Q8_0"]], "Q8_0", 3.5),
        ("BF16", [files["BF16"]], "BF16", 1.7),
        ("safetensors in bf16, `fast`", [workloads.real_model(), *fast], "BF16", 1.7),
        ("safetensors in NVFP4, `fast`", [workloads.nvfp4(folder), *fast], "Q4_0", 2.2),
    ):
        yield Job(name, list(ours), files[kind], PROMPT, {"prompt": target})
        yield Job(name, list(ours), files[kind], ONE, {"decoding": 0})
    name = f"Q4_0 on {CORES} MPI ranks"
    yield Job(name, [files["Q4_0"]], files["Q4_0"], ONE, {"decoding": 0}, mpirun(CORES))


def compare(rounds: int) -> None:
    """A ratio is the median of the rounds' own, since neighbouring runs meet much the same load."""
    folder = workloads.folder()
    programs = workloads.llama_cpp(folder)
    print_heading("Weights", "Work", "tpkit", "llama.cpp", "Ratio", "Target", "Share of the limit")
    seen = []
    for job in list(jobs(folder, programs)):
        pairs = [(our_rates(job, folder), llama_cpp_rates(job, programs)) for _ in range(rounds)]
        seen.append(peaks())
        for stage, target in job.targets.items():
            ours, theirs = (
                statistics.median(one[stage] for one in side) for side in zip(*pairs, strict=True)
            )
            ratios = [own[stage] / other[stage] for own, other in pairs]
            ratio = statistics.median(ratios)
            print_row(
                job.name,
                job.load.label(stage),
                f"{ours:.0f}",
                f"{theirs:.0f}",
                f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
                f"{target}{'' if ratio >= target else ', short'}" if target else "",
                f"{ours / limit(job, stage, seen[-1]):.0%}",
            )
    typical = {kind: statistics.median(one[kind] for one in seen) / 1e9 for kind in seen[0]}
    print(
        "\nPeaks, in 10^9 bytes or operations a second:", {k: round(v) for k, v in typical.items()}
    )
