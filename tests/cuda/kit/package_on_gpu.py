"""One rank of a check of the Python package on CUDA tensors, placed by RANK and WORLD_SIZE."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import tpkit


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(80, 3 * 80), nn.Linear(80, 80)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 5, 16)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.add(x, self.out(mixed.transpose(1, 2).flatten(2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rendezvous", type=Path, help="a file that does not exist yet")
    parser.add_argument("--simulated", action="store_true", help="CPU tensors, to rehearse")
    given = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu" if given.simulated else f"cuda:{os.environ['LOCAL_RANK']}")
    if not given.simulated:
        torch.cuda.set_device(device)
    backend = "gloo" if given.simulated else "nccl"
    dist.init_process_group(backend, given.rendezvous.as_uri(), rank=rank, world_size=ranks)

    whole = torch.arange(7.0 * 5, device=device).view(7, 5)
    rows, columns = (slice(*tpkit.balanced_ranges(size, ranks)[rank]) for size in whole.shape)
    torch.testing.assert_close(tpkit.all_gather_along_dim(whole[rows], 0), whole)
    torch.testing.assert_close(tpkit.reduce_scatter_along_dim(whole, -1), ranks * whole[:, columns])
    torch.testing.assert_close(tpkit.all_reduce(whole), ranks * whole)

    heads = tpkit.Heads(5)
    plan = {
        "*.qkv": tpkit.Colwise(heads, heads, heads),
        "*.out": tpkit.Rowwise(heads),
        "0": tpkit.Tokens(),
    }
    x = torch.linspace(-1, 1, 2 * 7 * 80, device=device).view(2, 7, 80)
    for axis in ("tp", "sp"):
        tpkit.check_parity(
            lambda: nn.Sequential(Block(), Block()).to(device), x, plan=plan, **{axis: ranks}
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
