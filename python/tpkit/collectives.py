"""Ragged collectives on torch tensors.

All ranks of the group must call each one, in the same order, those with an empty share too. Inputs
may have any strides and are left unchanged; results are new and contiguous. `dim` may be negative.
`shares` holds one `(start, stop)` for each rank. A gradient is that of the ranks' summed losses.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from tpkit.group import Group, group_of, link_of
from tpkit.moves import Move
from tpkit.partitions import Range
from tpkit.shares import Split, held_by, one_each, proportional

ProcessGroup = dist.ProcessGroup | None


def all_gather_along_dim(
    x: torch.Tensor, dim: int, group: ProcessGroup = None, *, shares: Sequence[Range] | None = None
) -> torch.Tensor:
    """Joins the ranks' `x` along `dim`. Without `shares`, their lengths are exchanged first."""
    ranks = group_of(group)
    name = _along("all_gather", x, dim)
    return Move(name, ranks, _held(name, ranks, x, dim, shares), None)(x)


def reduce_scatter_along_dim(
    x: torch.Tensor, dim: int, group: ProcessGroup = None, *, shares: Sequence[Range] | None = None
) -> torch.Tensor:
    """Sums the ranks' `x`, and gives each its share of `dim`: by default a balanced one."""
    ranks = group_of(group)
    return Move(_along("reduce_scatter", x, dim), ranks, None, _wanted(ranks, x, dim, shares))(x)


def all_to_all(
    x: torch.Tensor,
    gather_dim: int,
    scatter_dim: int,
    group: ProcessGroup = None,
    *,
    gather_shares: Sequence[Range] | None = None,
    scatter_shares: Sequence[Range] | None = None,
) -> torch.Tensor:
    """Joins the ranks' `x` along `gather_dim`, and gives each its share of `scatter_dim`."""
    ranks = group_of(group)
    name = _along("all_to_all", x, gather_dim)
    source = _held(name, ranks, x, gather_dim, gather_shares)
    size = source.size if _from_end(x, scatter_dim) == source.dim else None
    return Move(name, ranks, source, _wanted(ranks, x, scatter_dim, scatter_shares, size))(x)


def all_reduce(x: torch.Tensor, group: ProcessGroup = None) -> torch.Tensor:
    """The sum of the ranks' `x`."""
    return Move("all_reduce", group_of(group), None, None)(x)


def broadcast(x: torch.Tensor, root: int, group: ProcessGroup = None) -> torch.Tensor:
    """A copy of the `x` of the group's rank `root`. The others' `x` only gives a shape and type."""
    ranks = group_of(group)
    if not 0 <= root < ranks.size:
        raise ValueError(f"the root of a broadcast over {ranks.size} ranks cannot be rank {root}")
    held = held_by(root, 1, ranks.size)
    move = Move(f"broadcast from rank {root}", ranks, Split(-x.ndim - 1, 1, held), None)
    return move(x[None][: int(ranks.rank == root)])[0]


def _from_end(x: torch.Tensor, dim: int) -> int:
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"there is no dimension {dim} in shape {list(x.shape)}")
    return dim - x.ndim if dim >= 0 else dim


def _along(operation: str, x: torch.Tensor, dim: int) -> str:
    return f"{operation} along dimension {_from_end(x, dim) + x.ndim}"


def _held(
    name: str, ranks: Group, x: torch.Tensor, dim: int, shares: Sequence[Range] | None
) -> Split:
    if shares is None:
        lengths = link_of(ranks).agree(name, "", x.shape[dim])
        shares = list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))
    return Split(_from_end(x, dim), max([0] + [stop for _, stop in shares]), one_each(shares))


def _wanted(
    ranks: Group, x: torch.Tensor, dim: int, shares: Sequence[Range] | None, size: int | None = None
) -> Split:
    dim = _from_end(x, dim)
    size = x.shape[dim] if size is None else size
    if shares is None:
        return Split(dim, size, proportional(size, (1.0,) * ranks.size))
    return Split(dim, size, one_each(shares))
