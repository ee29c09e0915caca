"""The flags with which chat.py and serve.py start an engine."""

import argparse
from pathlib import Path

import tpkit


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model's folder with its tokenizer, or a GGUF")
    parser.add_argument("-n", "--ranks", type=int, help="split the model over so many threads")
    parser.add_argument("--mesh", help="the sizes of the axes, such as tp=2,pp=2")
    parser.add_argument("--dtype", choices=["f32", "bf16", "f16"], default="f32")
    parser.add_argument(
        "--activations",
        choices=["as-stored", "full", "quantized", "int8", "fast"],
        default="as-stored",
    )
    parser.add_argument("--lora", action="append", default=[], help="an adapter's folder")
    parser.add_argument("--exact", action="store_true", help="the same reply on any mesh and load")
    parser.add_argument("--cache-tokens", type=int, default=16384, help="for all requests together")


def start_engine(arguments: argparse.Namespace) -> tpkit.Engine:
    try:
        return tpkit.Engine(
            arguments.model,
            ranks=arguments.ranks,
            mesh=arguments.mesh,
            dtype=arguments.dtype,
            activations=arguments.activations,
            adapters=dict.fromkeys(arguments.lora, 1.0),
            exact=arguments.exact,
            cache_tokens=arguments.cache_tokens,
        )
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
