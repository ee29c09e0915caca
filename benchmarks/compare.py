"""Runs tpkit and its peers in turn, and prints tables of ratios. `./dev bench` calls this.

Usage: compare.py [speed] [overlap] [training] [decoding] [jobs] [exact] [experts] [mixers]
                  [compiling] [python] [--rounds N] [--chart FILE.svg]

Without a part named it runs `speed`. `overlap` needs root, for a network namespace of its own.
`decoding` downloads a model, and builds llama.cpp unless LLAMA_CPP_BIN names its programs' folder.
`jobs` is `decoding` and then a block of H3. `exact` downloads the same model.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from programs import (
    duration,
    mpirun,
    print_heading,
    print_row,
    torch_seconds,
    torchrun,
    tpkit_seconds,
)

BLOCK_FLOP = 2 * 1024 * 5376 * (4 * 7168 + 3 * 14336) + 4 * 1024**2 * 7168
LINEAR_FLOP = 2 * 1024 * 5376 * 7168
Ratios = list[tuple[str, float]]


@dataclass(frozen=True)
class Run:
    """A case of tpkit_bench, or PyTorch's counterpart of one."""

    case: str
    ranks: int
    threads: int = 1
    in_torch: bool = False

    def seconds(self) -> float:
        if self.in_torch:
            return torch_seconds(self.case, self.ranks)
        launcher = mpirun(self.ranks) if self.ranks > 1 else []
        return tpkit_seconds(self.case, launcher, self.threads)["wall"]


@dataclass(frozen=True)
class Contest:
    ours: Run
    peer: str
    theirs: Run
    target: float
    work: float = 1  # Ours over theirs.


def best_of(rounds: int, runs: list[Run]) -> dict[Run, float]:
    """Takes the runs in turn. Other load on a machine only ever adds time, so the least counts."""
    times: dict[Run, list[float]] = {run: [] for run in runs}
    for _ in range(rounds):
        for run, seconds in times.items():
            seconds.append(run.seconds())
    return {run: min(seconds) for run, seconds in times.items()}


def contests() -> Iterator[Contest]:
    def beside_torch(case: str, ranks: int, target: float) -> Contest:
        return Contest(Run(case, ranks), "PyTorch", Run(case, ranks, in_torch=True), target)

    def beside(case: str, ranks: int, peer: str, other: str, target: float = 0) -> Contest:
        return Contest(Run(case, ranks), peer, Run(other, ranks), target)

    for case in ("h3_block/tp/f32/1024", "h3_block/sp/f32/1024"):
        yield beside_torch(case, 2, 1.2)
        at_peak = beside(case, 2, "OpenBLAS's rate", "peer/openblas/1024", 0.9)
        yield replace(at_peak, work=BLOCK_FLOP / (2 * LINEAR_FLOP))
    for kind in ("bf16", "nvfp4"):
        yield beside(f"h3_block/tp/{kind}/1024", 2, "tpkit in f32", "h3_block/tp/f32/1024", 0.9)
    for dim, target in enumerate((8, 6, 6)):
        case = f"reduce_scatter/4x1024x512/dim{dim}"
        yield beside_torch(case, 2, 4)
        yield beside(case, 2, "MPI", "peer/mpi/4x1024x512", target)
        yield beside(case, 2, "a copy", "peer/copy/4x1024x512")
    yield beside("reduce_scatter/8x16x32/dim1", 2, "MPI", "peer/mpi/8x16x32", 1.2)
    yield beside("reduce_scatter/8x16x32/dim1", 2, "a copy", "peer/copy/8x16x32")
    yield beside("all_reduce/1024", 2, "MPI", "peer/mpi/all_reduce/1024")
    yield beside_torch("seq_to_heads/1024", 2, 3)
    yield beside_torch("attention/4096x8", 1, 1.1)
    yield beside_torch("linear/nvfp4/1", 1, 2.5)
    yield beside("linear/nvfp4/1024", 1, "OpenBLAS in f32", "peer/openblas/1024", 0.9)
    yield beside_torch("pipeline_1f1b/traced", 2, 3)
    yield beside("pipeline_1f1b/atomic", 2, "tpkit, traced", "pipeline_1f1b/traced", 1 / 1.2)
    case = "long/overlapped/tp"
    yield Contest(Run(case, 1, threads=2), "tpkit on one thread, not two", Run(case, 1), 1.7)


def contests_of_experts() -> Iterator[Contest]:
    layer = Run("experts/layer", 2)
    for kind in ("eager", "grouped_mm"):
        yield Contest(layer, f"transformers, {kind}", Run(f"experts/{kind}", 1, in_torch=True), 1.5)
    yield Contest(layer, "tpkit's MLP with the same arithmetic", Run("experts/dense", 2), 0.8)
    trip = Run("dispatch_and_combine", 2)
    yield Contest(trip, "PyTorch", replace(trip, in_torch=True), 3)


def contests_of_mixers() -> Iterator[Contest]:
    for parts in itertools.product(
        ("delta_net", "latent_attention"), ("f32", "bf16"), ("prompt", "step")
    ):
        case = "/".join(("mixer", *parts))
        yield Contest(Run(case, 1, threads=2), "transformers", Run(case, 1, in_torch=True), 2)


def speed(rounds: int, chosen: list[Contest]) -> Ratios:
    best = best_of(rounds, [run for c in chosen for run in (c.ours, c.theirs)])
    print_heading("Case", "Ranks", "tpkit", "Peer", "Its time", "Ratio", "Target")
    to_torch: Ratios = []
    for contest in chosen:
        ours, theirs = best[contest.ours], best[contest.theirs] * contest.work
        case, ratio = contest.ours.case, theirs / ours
        target = contest.target
        verdict = f"{target:.2g}{'' if ratio >= target else ', short'}" if target else ""
        times = duration(ours), contest.peer, duration(theirs)
        print_row(f"`{case}`", contest.ours.ranks, *times, f"{ratio:.2f}", verdict)
        if contest.theirs.in_torch:
            to_torch.append((case, ratio))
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
    script = f'ip link set lo up && {limit} && TPKIT_SHARED_BYTES=0 exec "$@"'
    return ["unshare", "-n", "sh", "-c", script, "sh", *mpirun(2, *options)]


def overlap(rounds: int) -> None:
    print_heading(
        "Case", "Shared memory", "Link", "On the link", "Of that, waiting", "Waiting hidden"
    )
    # The two cases, with the tokens and what divides the widths.
    kinds = (
        ("long/blocking/{}", "long/overlapped/{}", 8192, 4),
        ("blocking/{}/f32/1024", "h3_block/{}/f32/1024", 1024, 1),
        ("training/blocking/{}", "training/overlapped/{}", 4096, 4),
    )
    for (blocking, overlapped, tokens, narrowing), axis in itertools.product(
        kinds, ("tp", "sp", "ring")
    ):
        cases = blocking.format(axis), overlapped.format(axis)
        floats_per_token = {"tp": 4 * 5376, "sp": 2 * 7168, "ring": 2 * 7168}[axis] / narrowing
        if cases[0].startswith("training"):
            # Gradients go the way back, and a ring sends its keys again.
            floats_per_token *= 3 if axis == "ring" else 2
        fast = list(best_of(rounds, [Run(case, 2) for case in cases]).values())
        # The link takes half as long as the work, and so a third of the whole.
        rate = 32 * tokens * floats_per_token / (min(fast) / 2)
        turns = [[tpkit_seconds(case, slow_link(rate)) for case in cases] for _ in range(rounds)]
        slow = [min(runs, key=lambda times: times["wall"]) for runs in zip(*turns, strict=True)]
        walls, waits = ([times[kind] for times in slow] for kind in ("wall", "waiting"))
        pairs = [" to ".join(map(duration, pair)) for pair in (fast, walls, waits)]
        link, hidden = f"{rate / 1e6:.0f} Mbit/s", f"{1 - waits[1] / waits[0]:.0%}"
        print_row(f"`{cases[1]}`", pairs[0], link, *pairs[1:], hidden)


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
    import compiling
    import decoding
    import exact
    import jobs
    import llamas

    def whole_jobs() -> None:
        decoding.compare(arguments.rounds)
        jobs.compare(arguments.rounds)

    parts: dict[str, Callable[[], Ratios | None]] = {
        "speed": lambda: speed(arguments.rounds, list(contests())),
        "experts": lambda: speed(arguments.rounds, list(contests_of_experts())),
        "mixers": lambda: speed(arguments.rounds, list(contests_of_mixers())),
        "overlap": lambda: overlap(arguments.rounds),
        "training": llamas.training,
        "decoding": lambda: decoding.compare(arguments.rounds),
        "jobs": whole_jobs,
        "exact": lambda: exact.compare(arguments.rounds),
        "compiling": compiling.compare,
        "python": lambda: print(torchrun(2, "from_python.py", str(arguments.rounds))),
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--rounds", type=int, default=1, help="how often to time each case")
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
