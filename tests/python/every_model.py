"""Tries every model that ships a plan on 3 ranks, forward and backward, against one rank.

Usage: every_model.py [NAME...]

It prints the tables of docs/pytorch-models.md, and fails if any model differs by more than 1e-4.
"""

import contextlib
import io
import sys
import warnings

import tiny_decoders
import tiny_diffusers
import transformers
from ranks import Failure, outcomes

import tpkit


def trial(model, inputs):
    """The differences under tp and sp, and the part of the weights that a rank holds under tp."""
    held = []

    def split(model, **options):
        weights = list(tpkit.parallelize(model, **options).parameters())
        own = [p.to_local() if isinstance(p, tpkit.ShardedTensor) else p for p in weights]
        held.append(sum(p.numel() for p in own) / sum(p.numel() for p in weights))
        return model

    with contextlib.redirect_stdout(io.StringIO()):
        found = [
            tpkit.check_parity(model, inputs, split=split, **{axis: 3}) for axis in ("tp", "sp")
        ]
    return *found, held[0]


def row(name, model, inputs):
    """Prints the model's line of the table, and returns whether it matched."""
    results = outcomes(3, lambda: trial(model, inputs))
    if failures := [result for result in results if isinstance(result, Failure)]:
        print(f"| `{name}` | {failures[0].args[0]}: {failures[0].args[1]} | | |", flush=True)
        return False
    tp, sp, held = zip(*results)
    print(f"| `{name}` | {max(tp):.0e} | {max(sp):.0e} | {sum(held) / 3:.0%} |", flush=True)
    return True


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    matched = []
    for library, names, case in (
        (
            "diffusers",
            sorted({*tiny_diffusers.shipped_with_plan(), *tiny_diffusers.MODELS}),
            lambda name: (tiny_diffusers.build(name), tiny_diffusers.inputs(name)),
        ),
        (
            "transformers",
            tiny_decoders.with_tp_plan(),
            lambda name: (tiny_decoders.build(name), tiny_decoders.inputs()),
        ),
    ):
        print(
            f"\n## {library}\n\n| Model | `tp=3` | `sp=3` | Weights on a rank |\n|---|---|---|---|"
        )
        matched += [row(name, *case(name)) for name in names if name in (sys.argv[1:] or names)]
    print(f"\n{sum(matched)} of {len(matched)} match.")
    return 0 if matched and all(matched) else 1


if __name__ == "__main__":
    sys.exit(main())
