"""Starts tpkit's programs and their peers, and reads their times in seconds."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
BIN = Path(os.environ.get("TPKIT_BIN", HERE.parent / "build/bin"))
CORES = len(os.sched_getaffinity(0))


def output_of(*command: object, **settings: str) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(
        words, capture_output=True, text=True, env=os.environ | settings, check=False
    )
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def mpirun(ranks: int, *options: str) -> list[str]:
    root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return ["mpirun", *root, *options, "-n", str(ranks)]


def tpkit_report(case: str, launcher: Sequence[str] = (), threads: int = 1) -> dict[str, float]:
    """Google Benchmark's figures for one case of tpkit_bench."""
    report = output_of(
        *launcher,
        BIN / "tpkit_bench",
        f"--benchmark_filter=^{case}$",
        "--benchmark_format=json",
        TPKIT_BENCH_THREADS=str(threads),
    )
    (run,) = json.loads(report)["benchmarks"]
    return dict(run)


def tpkit_seconds(case: str, launcher: Sequence[str] = (), threads: int = 1) -> dict[str, float]:
    """The time of a call, as "wall", and how much of it a block spent "waiting"."""
    run = tpkit_report(case, launcher, threads)
    return {"wall": run["real_time"] / 1000, "waiting": run.get("waiting_ms", 0) / 1000}


def torchrun(ranks: int, script: str, *arguments: str) -> str:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master_addr=127.0.0.1"]
    return output_of(
        *launcher,
        f"--nproc_per_node={ranks}",
        HERE / script,
        *arguments,
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
    )


def torch_seconds(case: str, ranks: int) -> float:
    return float(json.loads(torchrun(ranks, "torch_peer.py", case).splitlines()[-1])[case])


def duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")
