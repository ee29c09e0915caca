"""Measures each MPI rank's peak private memory for weights against its share of a Llama's file.

Usage: weight_memory.py MODEL_FILE TINY_MODEL RANKS...

Private memory is Linux's RssAnon, sampled every millisecond. What a process needs before it has
any weights is measured on TINY_MODEL and taken off.
"""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gguf import GGUFReader
from programs import BIN, mpirun
from safetensors import safe_open


def run(model: str, ranks: int) -> tuple[list[int], str]:
    """Each rank's peak, and what the command printed."""
    command = [*mpirun(ranks, "--oversubscribe"), str(BIN / "tpkit"), "run", model, "--tokens", "1"]
    peaks = [0] * ranks
    with subprocess.Popen([*command, "--mesh", f"tp={ranks}"], stdout=subprocess.PIPE) as job:
        while job.poll() is None:
            with suppress(OSError):  # A process may end while it is being read.
                for child in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split():
                    environment = Path(f"/proc/{child}/environ").read_text()
                    rank = re.search(r"OMPI_COMM_WORLD_RANK=(\d+)", environment)
                    used = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child}/status").read_text())
                    if rank and used:
                        peaks[int(rank[1])] = max(peaks[int(rank[1])], 1024 * int(used[1]))
            time.sleep(0.001)
        return peaks, job.communicate()[0].decode()


def stored_bytes(model: str) -> dict[str, int]:
    if model.endswith(".gguf"):
        return {tensor.name: int(tensor.n_bytes) for tensor in GGUFReader(model).tensors}
    with safe_open(model, "pt") as file:
        return {name: file.get_tensor(name).nbytes for name in file.keys()}  # noqa: SIM118


def shares(model: str, printed: str) -> list[float]:
    """The stored bytes that belong to each rank, from the table of shares."""
    rows = re.findall(r"^  \d+ .*", printed, re.MULTILINE)
    spans = [
        [int(stop) - int(start) for start, stop in re.findall(r"\[(\d+), (\d+)\)", row)]
        for row in rows
    ]
    totals = [int(stop) for stop in re.findall(r"(\d+)\)", rows[-1])]
    kinds = {"q_proj": 0, "o_proj": 0, "k_proj": 1, "v_proj": 1, "mlp.": 2}
    kinds |= {"attn_q.": 0, "attn_k.": 1, "attn_v.": 1}  # GGUF's others are cut evenly.

    def fraction(name: str, rank: int) -> float:
        for part, kind in kinds.items():
            if part in name:
                return spans[rank][kind] / totals[kind]
        return 1 if "norm" in name else 1 / len(rows)

    sizes = stored_bytes(model)
    return [
        sum(size * fraction(name, rank) for name, size in sizes.items())
        for rank in range(len(rows))
    ]


def main() -> None:
    model, tiny = sys.argv[1:3]
    for ranks in map(int, sys.argv[3:]):
        peaks, printed = run(model, ranks)
        for rank, (peak, idle, share) in enumerate(
            zip(peaks, run(tiny, ranks)[0], shares(model, printed))
        ):
            print(
                f"tp={ranks} rank {rank}: {(peak - idle) / 1e6:.1f} MB above {idle / 1e6:.1f} MB,"
                f" share {share / 1e6:.1f} MB, ratio {(peak - idle) / share:.3f}"
            )


if __name__ == "__main__":
    main()
