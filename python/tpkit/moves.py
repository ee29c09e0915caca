"""Moving a tensor from one layout to another, in a way that autograd and `torch.compile` follow."""

import ast
import functools
from typing import Any, NamedTuple

import torch
from torch.library import EffectType

from tpkit.errors import UnsupportedError
from tpkit.group import Group, link_of
from tpkit.partitions import Ranges
from tpkit.shares import Split, constant, length


class Move(NamedTuple):
    """A change of layout. Its gradient is the move with its layouts and its flags swapped.

    A layout of None is the whole tensor. A direction that exchanges sums each element over the
    ranks that hold it. One that does not starts from the whole, and only keeps this rank's part.
    """

    name: str
    group: Group
    source: Split | None
    target: Split | None
    exchanges: bool = True
    gradient_exchanges: bool = True

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            moved: torch.Tensor = _Differentiable.apply(x, self)
            return moved
        return self.run(x)

    def run(self, x: torch.Tensor) -> torch.Tensor:
        name, group, source, target, exchanges, _ = self
        if not exchanges:
            return x if target is None else take(x, target.dim, target.shares[group.rank])
        if torch.autograd.forward_ad._current_level >= 0:
            raise UnsupportedError(f"forward-mode differentiation through {name}")
        if torch.compiler.is_dynamo_compiling():
            moved: torch.Tensor = _exchange(x, group.name, name, _as_text(source, target))
            return moved
        return link_of(group).move(name, x, source, target)

    def gradient(self) -> "Move":
        name, group, source, target, exchanges, gradient_exchanges = self
        return Move("the gradient of " + name, group, target, source, gradient_exchanges, exchanges)


def take(x: torch.Tensor, dim: int, ranges: Ranges) -> torch.Tensor:
    """The `ranges` of dimension `dim`, end to end. It is a view unless there are several."""
    if len(ranges) <= 1:
        start, stop = ranges[0] if ranges else (0, 0)
        return x.narrow(dim, start, stop - start)
    return torch.cat([x.narrow(dim, start, stop - start) for start, stop in ranges], dim)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, move: Move) -> torch.Tensor:
        ctx.move = move
        moved = move.run(x)
        return x.view_as(x) if moved is x else moved

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.move.gradient()(gradient), None


@constant
def _as_text(*layouts: Split | None) -> str:
    """A custom operator's arguments cannot be nested tuples."""
    return repr([layout and tuple(layout) for layout in layouts])


@functools.lru_cache(maxsize=1024)
def _from_text(text: str) -> list[Split | None]:
    return [layout and Split(*layout) for layout in ast.literal_eval(text)]


@torch.library.custom_op("tpkit::exchange", mutates_args=())
def _exchange(x: torch.Tensor, group: str, name: str, layouts: str) -> torch.Tensor:
    return link_of(group).move(name, x, *_from_text(layouts))


@_exchange.register_fake
def _exchange_shape(x: torch.Tensor, group: str, name: str, layouts: str) -> torch.Tensor:
    source, target = _from_text(layouts)
    shape = list(x.shape)
    if source is not None:
        shape[source.dim] = source.size
    if target is not None:
        shape[target.dim] = length(target.shares[link_of(group).group.rank])
    return x.new_empty(shape)


# Each rank compiles its own graph. Without this, they could drop or reorder different exchanges.
_exchange.register_effect(EffectType.ORDERED)
