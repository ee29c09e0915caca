"""Runs tpkit and its peers in turn, and prints tables of ratios. `./dev bench` calls this.

Usage: compare.py [speed] [overlap] [training] [decoding] [--chart FILE.svg]

Without a part named it runs `speed`. `overlap` needs root, for a network namespace of its own.
`decoding` downloads a model, and includes llama.cpp if llama-bench is on the PATH.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

from programs import duration, mpirun, print_heading, print_row, torch_seconds, tpkit_seconds

BLOCK_FLOP = 2 * 1024 * 5376 * (4 * 7168 + 3 * 14336) + 4 * 1024**2 * 7168
LINEAR_FLOP = 2 * 1024 * 5376 * 7168
Ratios = list[tuple[str, float]]


@functools.cache
def ours(case: str, ranks: int, threads: int = 1) -> float:
    return tpkit_seconds(case, mpirun(ranks) if ranks > 1 else [], threads)


def speed() -> Ratios:
    print_heading("Case", "Ranks", "tpkit", "Peer", "Its time", "Ratio", "Target")
    to_torch: Ratios = []

    def row(case: str, ranks: int, peer: str, seconds: float, target: float | None) -> float:
        ratio = seconds / ours(case, ranks)
        verdict = "" if target is None else f"{target:.2g}{'' if ratio >= target else ', short'}"
        times = duration(ours(case, ranks)), peer, duration(seconds)
        print_row(f"`{case}`", ranks, *times, f"{ratio:.2f}", verdict)
        return ratio

    def beside_torch(case: str, ranks: int, target: float | None) -> None:
        ours(case, ranks)
        to_torch.append((case, row(case, ranks, "PyTorch", torch_seconds(case, ranks), target)))

    for case in ("h3_block/tp/f32/1024", "h3_block/sp/f32/1024"):
        beside_torch(case, 2, 1.2)
        at_peak = ours("peer/openblas/1024", 2) * BLOCK_FLOP / (2 * LINEAR_FLOP)
        row(case, 2, "OpenBLAS's rate", at_peak, 0.9)
    for kind in ("bf16", "nvfp4"):
        row(f"h3_block/tp/{kind}/1024", 2, "tpkit in f32", ours("h3_block/tp/f32/1024", 2), 0.9)
    for dim in range(3):
        case = f"reduce_scatter/4x1024x512/dim{dim}"
        beside_torch(case, 2, 4)
        row(case, 2, "MPI", ours("peer/mpi/4x1024x512", 2), 3)
    row("reduce_scatter/8x16x32/dim1", 2, "MPI", ours("peer/mpi/8x16x32", 2), 0.4)
    beside_torch("seq_to_heads/1024", 2, 3)
    beside_torch("attention/4096x8", 1, 1.1)
    beside_torch("linear/nvfp4/1", 1, 2.5)
    row("linear/nvfp4/1024", 1, "OpenBLAS in f32", ours("peer/openblas/1024", 1), 0.9)
    beside_torch("pipeline_1f1b/traced", 2, 3)
    row("pipeline_1f1b/atomic", 2, "tpkit, traced", ours("pipeline_1f1b/traced", 2), 1 / 1.2)
    case = "long/overlapped/tp"
    one, two = ours(case, 1), ours(case, 1, threads=2)
    verdict = "1.7" if one / two >= 1.7 else "1.7, short"
    print_row(
        f"`{case}`, 2 threads",
        1,
        duration(two),
        "1 thread",
        duration(one),
        f"{one / two:.2f}",
        verdict,
    )
    return to_torch


def slow_link(bits_per_second: float) -> list[str]:
    """Starts two ranks that talk TCP over a loopback of that rate, which both directions share."""
    limit = f"tc qdisc add dev lo root tbf rate {bits_per_second:.0f}bit burst 256kb latency 50ms"
    settings = {
        "pml": "ob1",
        "btl": "self,tcp",
        "btl_tcp_if_include": "lo",
        "oob_tcp_if_include": "lo",
    }
    options = [word for pair in settings.items() for word in ("--mca", *pair)]
    script = f'ip link set lo up && {limit} && exec "$@"'
    return ["unshare", "-n", "sh", "-c", script, "sh", *mpirun(2, *options)]


def overlap() -> None:
    print_heading(
        "Case", "Shared memory, blocking", "Overlapped", "Link", "Blocking", "Overlapped", "Hidden"
    )
    for axis, tokens, narrowing in [
        (a, *s) for s in ((8192, 4), (1024, 1)) for a in ("tp", "sp", "ring")
    ]:
        cases = (
            (f"long/blocking/{axis}", f"long/overlapped/{axis}")
            if narrowing > 1
            else (f"blocking/{axis}/f32/1024", f"h3_block/{axis}/f32/1024")
        )
        floats_per_token = {"tp": 4 * 5376, "sp": 2 * 7168, "ring": 2 * 7168}[axis] / narrowing
        fast = [ours(case, 2) for case in cases]
        # The link takes half as long as the work, and so a third of the whole.
        rate = 32 * tokens * floats_per_token / (fast[0] / 2)
        slow = [tpkit_seconds(case, slow_link(rate)) for case in cases]
        hidden = 1 - (slow[1] - fast[1]) / (slow[0] - fast[0])
        link = f"{rate / 1e6:.0f} Mbit/s"
        print_row(
            f"`{cases[1]}`", *map(duration, fast), link, *map(duration, slow), f"{hidden:.0%}"
        )


def draw(ratios: Ratios, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tpkit"}
    figure, axes = pyplot.subplots(figsize=(7.5, 3.2), layout="constrained")
    names, values = zip(*reversed(ratios), strict=True)
    bars = axes.barh(names, [value - 1 for value in values], left=1, color="#3b6ea5")
    axes.bar_label(bars, [f"{value:.1f}" for value in values], padding=3)
    axes.set(xscale="log", xlabel="tpkit's speed over PyTorch's", xlim=(0.8, 1.4 * max(values)))
    axes.set_xticks([1, 2, 5, 10], ["1", "2", "5", "10"])
    axes.set_xticks([], minor=True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    import llamas

    parts: dict[str, Callable[[], Ratios | None]] = {
        "speed": speed,
        "overlap": overlap,
        "training": llamas.training,
        "decoding": llamas.decoding,
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--chart", type=Path, help="where to draw the ratios to PyTorch")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    for name in arguments.parts or ["speed"]:
        ratios = parts[name]()
        if ratios and arguments.chart:
            draw(ratios, arguments.chart)


if __name__ == "__main__":
    main()
