"""What `--exact` costs: time as measured, and a rank's memory and traffic by `tpkit plan`."""

import json
import statistics
from collections.abc import Callable
from functools import partial

import workloads
from decoding import ONE, tpkit_rates
from programs import BIN, duration, mpirun, output_of, print_heading, print_row, tpkit_seconds


def block_seconds(axis: str, exact: bool) -> float:
    case = f"{'exact' if exact else 'h3_block'}/{axis}/f32/1024"
    return float(tpkit_seconds(case, mpirun(2))["wall"])


def token_seconds(ranks: int, exact: bool) -> float:
    flags = ["--tokens", 1, "--generate", ONE.steps + 1, *(["--exact"] if exact else [])]
    launcher = mpirun(ranks) if ranks > 1 else []
    return 1 / float(tpkit_rates(workloads.real_model(), *flags, launcher=launcher)["decoding"])


def print_cost(
    name: str, seconds: Callable[[bool], float], plan: list[object], rounds: int
) -> None:
    pairs = [(seconds(False), seconds(True)) for _ in range(rounds)]
    times = (duration(statistics.median(column)) for column in zip(*pairs, strict=True))
    ratios = [exact / default for default, exact in pairs]
    plans = [
        json.loads(output_of(BIN / "tpkit", "plan", *plan, "--json", *flag))
        for flag in ([], ["--exact"])
    ]

    def megabytes(key: str) -> str:
        most = (max(rank[key] for rank in one["ranks"]) / 1e6 for one in plans)
        return " to ".join(f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in most)

    print_row(
        name,
        " to ".join(times),
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        *map(megabytes, ("weight_bytes", "activation_bytes", "sent_bytes_per_block")),
    )


def compare(rounds: int) -> None:
    print_heading("Case", "Time", "Ratio", "Weights, MB", "Activations, MB", "Sent per block, MB")
    for axis in ("tp", "sp"):
        plan: list[object] = ["h3", "--tokens", 1024, "--mesh", f"{axis}=2"]
        print_cost(f"An H3 block, `{axis}=2`", partial(block_seconds, axis), plan, rounds)
    for ranks in (1, 2):
        plan = [workloads.real_model(), "--tokens", 1, "--mesh", f"tp={ranks}"]
        name = f"A token of SmolLM2-360M, `tp={ranks}`"
        print_cost(name, partial(token_seconds, ranks), plan, rounds)
