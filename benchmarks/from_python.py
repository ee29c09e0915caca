"""Times the Python package beside gloo and transformers. `./dev bench python` runs it on 2 ranks.

Usage: torchrun --nproc_per_node 2 from_python.py ROUNDS [exchanges] [models]
"""

import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from programs import duration, print_heading, print_row
from torch_peer import summed_share, traded

import tpkit

Work = Callable[[], object]

# Llamas whose heads two ranks divide, since transformers takes no others.
LLAMAS = {
    "220M": {"hidden_size": 1024, "intermediate_size": 2560, "num_hidden_layers": 16},
    "100M, narrow": {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 24},
}
NEW_TOKENS = 32


def contest(name: str, ours: Work, peer: str, theirs: Work, rounds: int, calls: int = 1) -> None:
    """Prints the median times of the two, which take turns, after one turn to warm up."""

    def seconds(work: Work) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls

    turns = [(seconds(ours), seconds(theirs)) for _ in range(1 + rounds)][1:]
    mine, other = (statistics.median(times) for times in zip(*turns))
    if dist.get_rank() == 0:
        print_row(name, duration(mine), peer, duration(other), f"{other / mine:.2f}")


def exchanges(rounds: int) -> None:
    for tokens, calls in ((64, 50), (1024, 5), (8192, 1)):
        context = tpkit.SequenceParallelContext.create(tokens, 56, 128)
        qkv = torch.randn(3, tokens // dist.get_world_size(), 56, 128)
        ours = functools.partial(context.seq_to_heads, *qkv)
        theirs = functools.partial(lambda xs: [traded(x, 0, 1) for x in xs], qkv)
        contest(f"`seq_to_heads`, {tokens} tokens", ours, "gloo", theirs, rounds, calls)
    x = torch.randn(4, 1024, 512)
    for dim in range(3):
        ours = functools.partial(tpkit.reduce_scatter_along_dim, x, dim)
        theirs = functools.partial(summed_share, x, dim)
        contest(f"Reduce-scatter of 8 MB, dimension {dim}", ours, "gloo", theirs, rounds, 20)
    x = torch.zeros(2)
    ours = functools.partial(tpkit.reduce_scatter_along_dim, x, 0)
    theirs = functools.partial(summed_share, x, 0)
    contest("Reduce-scatter of 8 bytes", ours, "gloo", theirs, rounds, 200)
    ours, theirs = functools.partial(tpkit.all_reduce, x), functools.partial(dist.all_reduce, x)
    contest("All-reduce of 8 bytes", ours, "gloo", theirs, rounds, 200)


def decode(model: Any) -> Work:
    prompt = torch.arange(8)[None]
    return lambda: model.generate(prompt, max_new_tokens=NEW_TOKENS)


def training_step(model: Any) -> Work:
    ids, optimizer = torch.arange(256).view(2, -1), torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def models(rounds: int) -> None:
    family = transformers.LlamaForCausalLM
    for name, sizes in LLAMAS.items():
        heads = sizes["hidden_size"] // 64
        config = transformers.LlamaConfig(
            **sizes,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            vocab_size=49152,
            tie_word_embeddings=True,
            eos_token_id=None,
        )
        with tempfile.TemporaryDirectory() as own:
            folder = [own]
            dist.broadcast_object_list(folder)
            if dist.get_rank() == 0:
                family(config).save_pretrained(own)
            dist.barrier()
            ours = tpkit.from_pretrained(family, folder[0])
            over_all = transformers.DistributedConfig(tp_size=dist.get_world_size())
            theirs = family.from_pretrained(folder[0], distributed_config=over_all)
            for job, work in (
                (f"{NEW_TOKENS} tokens decoded", decode),
                ("an AdamW step on 256 tokens", training_step),
            ):
                contest(f"Llama of {name}: {job}", work(ours), "transformers", work(theirs), rounds)


def main() -> None:
    dist.init_process_group("gloo")
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[dist.get_rank()]])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if dist.get_rank() == 0:
        print_heading("Case", "tpkit", "Peer", "Its time", "Ratio")
    parts = {"exchanges": exchanges, "models": models}
    for name in sys.argv[2:] or parts:
        parts[name](int(sys.argv[1]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
