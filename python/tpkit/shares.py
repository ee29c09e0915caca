"""How the ranks hold one dimension of a tensor. The arithmetic is in native/shares.hpp."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch

from tpkit import _native
from tpkit.partitions import Range, Ranges

Shares = tuple[Ranges, ...]
"""For each rank, the ranges that it holds, end to end in its local tensor."""


class Split(NamedTuple):
    """A dimension of a tensor, and each rank's share of it."""

    dim: int
    """Negative, counted from the last dimension, so that broadcasting leaves it unchanged."""
    size: int
    shares: Shares

    def along(self, dim: int) -> "Split":
        """The same shares of another dimension."""
        return self if dim == self.dim else Split(dim, self.size, self.shares)


Function = TypeVar("Function", bound=Callable[..., Any])


def constant(function: Function) -> Function:
    """Caches a pure function of integers and tuples, and makes `torch.compile` fold its calls."""
    cached = functools.lru_cache(maxsize=1024)(function)

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def folded(*arguments: Any) -> Any:
        return cached(*arguments)

    def call(*arguments: Any) -> Any:
        return (
            folded(*_fixed(arguments))
            if torch.compiler.is_dynamo_compiling()
            else cached(*arguments)
        )

    return cast(Function, call)


def _fixed(value: Any) -> Any:
    """Makes `torch.compile` specialise on any size in `value` that it has left symbolic."""
    if isinstance(value, tuple):
        return tuple([_fixed(item) for item in value])
    return operator.index(value) if isinstance(value, int) else value


scaled = constant(_native.scaled)
covering = constant(_native.covering)
sliced = constant(_native.sliced)
position = constant(_native.position)
joined = constant(_native.joined)
owned = constant(_native.owned)
located = constant(_native.located)
reshaped = constant(_native.reshaped)
attention_runs = constant(_native.attention_runs)


def one_each(ranges: Sequence[Range]) -> Shares:
    """The shares in which rank r holds `ranges[r]`."""
    return tuple([() if start == stop else ((start, stop),) for start, stop in ranges])


def held_by(holder: int, size: int, ranks: int) -> Shares:
    """The shares in which one rank holds all `size` indices."""
    return one_each([(0, size if rank == holder else 0) for rank in range(ranks)])


def has_copies(shares: Shares) -> bool:
    """Whether several ranks hold some index."""
    return owned(shares) != shares


@constant
def proportional(size: int, weights: tuple[float, ...]) -> Shares:
    """Consecutive shares of `size` indices, in proportion to `weights`."""
    return one_each(_native.weighted_ranges(size, weights, 1))


def length(share: Ranges) -> int:
    """The number of indices in one rank's share."""
    return sum([stop - start for start, stop in share])
