"""Rules for operations that give a tensor another shape or order of dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tpkit.sharded.dispatch import Call, OnShares, Rule
from tpkit.sharded.layouts import recut
from tpkit.sharded.tensor import Sharded, wrap
from tpkit.shares import (
    Shares,
    Split,
    constant,
    covering,
    held_by,
    length,
    owned,
    reshaped,
    scaled,
)


def from_end(dim: int, ndim: int) -> int:
    """`dim` as a negative index."""
    if not -ndim <= dim < ndim:
        raise IndexError(f"dimension {dim} is out of range for a tensor of {ndim} dimensions")
    return dim - ndim if dim >= 0 else dim


def _listed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The sizes of `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""
    values = (*args, *kwargs.values())
    return list(values[0] if isinstance(values[0], (list, tuple)) else values)


def reshape(x: Any, shape: Sequence[int]) -> Any:
    """`x` in another shape, divided along whichever dimension keeps each element on its rank."""
    old, new = list(x.shape), list(shape)
    if -1 in new:
        new[new.index(-1)] = math.prod(old) // max(-math.prod(new), 1)
    if math.prod(new) != math.prod(old):
        raise RuntimeError(f"shape {list(shape)} is invalid for a tensor of shape {old}")
    if not new:
        return NotImplemented
    dim, size, shares = x.cut
    before = len(old) + dim
    if new[: before + 1] == old[: before + 1]:
        cut = x.cut.along(before - len(new))
    elif new[dim:] == old[dim:]:
        cut = x.cut
    else:
        # Leading dimensions that stay are left out, so that a changing batch or length is no miss.
        same = 0
        while same < min(before, len(new) - 1) and new[same] == old[same]:
            same += 1
        found = _after_reshape(shares, tuple(old[same:]), dim, tuple(new[same:]))
        if found[0] != shares and 0 not in old:
            x = recut(x, Split(dim, size, found[0]))
        cut = Split(*found[1:])
    new[cut.dim] = length(cut.shares[x.axis.group.rank])
    return OnShares(torch.reshape, (x.local, new), {}, x, cut)


@constant
def _after_reshape(
    shares: Shares, old: tuple[int, ...], dim: int, new: tuple[int, ...]
) -> tuple[Shares, int, int, Shares]:
    """The shares that the old dimension needs, then the new dimension, its size and its shares."""

    def dimension(shape: tuple[int, ...], dim: int) -> tuple[int, int]:
        # A dimension that an outer axis has left empty counts as one.
        sizes = [max(size, 1) for size in shape[dim:]]
        return sizes[0], math.prod(sizes[1:])

    source = dimension(old, dim)
    span = math.prod(source)
    # First the dimension in the same place, such as the heads that features are split into.
    order = sorted(range(-len(new), 0), key=lambda d: (d + len(new) != dim + len(old), new[d] == 1))
    targets = [(d, dimension(new, d)) for d in order if new[d] != 0]
    targets = [
        (d, target)
        for d, target in targets
        if target[1] <= span
        and math.prod(target) >= source[1]
        and max(span, math.prod(target)) % min(span, math.prod(target)) == 0
    ]
    # If no cut falls where the shares do, they are moved to whole units, or else to the first rank.
    units = [
        stride // source[1] for _, (size, stride) in targets if size > 1 and stride > source[1]
    ]
    aligned = [
        scaled(owned(covering(shares, unit)), unit) for unit in units if old[dim] % unit == 0
    ]
    for moved in (shares, *aligned):
        for d, target in targets:
            if (result := reshaped(moved, source, target)) is not None:
                return moved, d, new[d], result
    return held_by(0, old[dim], len(shares)), -len(new), new[0], held_by(0, new[0], len(shares))


def view(call: Call, x: Any, *args: Any, **kwargs: Any) -> Any:
    shape = _listed(args, kwargs)
    if not call.axis.holds(x) or not all([isinstance(size, int) for size in shape]):
        return NotImplemented
    return reshape(x, shape)


def flatten(call: Call, input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = input.shape
    start, stop = start_dim % len(shape), end_dim % len(shape) + 1
    return reshape(input, [*shape[:start], math.prod(shape[start:stop]), *shape[stop:]])


def unflatten(call: Call, input: Any, dim: int, sizes: Sequence[int]) -> Any:
    shape, dim = input.shape, dim % input.ndim
    inferred = shape[dim] // max(-math.prod(sizes), 1)
    inner = [inferred if size == -1 else size for size in sizes]
    return reshape(input, [*shape[:dim], *inner, *shape[dim + 1 :]])


def squeeze(call: Call, input: Any, dim: Any = None) -> Any:
    shape = input.shape
    dims = range(len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    dropped = [d % len(shape) for d in dims if shape[d] == 1]
    if input.cut.dim % len(shape) in dropped:
        return reshape(input, [size for d, size in enumerate(shape) if d not in dropped])
    later = len([d for d in dropped if d > input.cut.dim % len(shape)])
    return wrap(input.local.squeeze(dropped), input.axis, input.cut.along(input.cut.dim + later))


def unsqueeze(call: Call, input: Any, dim: int) -> Any:
    cut = input.cut
    is_later = from_end(dim, input.ndim + 1) >= cut.dim
    return OnShares(torch.unsqueeze, (input.local, dim), {}, input, cut.along(cut.dim - is_later))


def transpose(call: Call, input: Any, dim0: int, dim1: int) -> Any:
    cut, first, second = input.cut, from_end(dim0, input.ndim), from_end(dim1, input.ndim)
    dim = second if cut.dim == first else first if cut.dim == second else cut.dim
    return OnShares(torch.transpose, (input.local, dim0, dim1), {}, input, cut.along(dim))


def permute(call: Call, input: Any, *args: Any, **kwargs: Any) -> Any:
    order = [from_end(dim, input.ndim) for dim in _listed(args, kwargs)]
    cut = input.cut.along(order.index(input.cut.dim) - len(order))
    return OnShares(torch.permute, (input.local, order), {}, input, cut)


def movedim(call: Call, input: Any, source: int, destination: int) -> Any:
    if not (isinstance(source, int) and isinstance(destination, int)):
        return NotImplemented
    order = list(range(-input.ndim, 0))
    order.remove(from_end(source, input.ndim))
    order.insert(from_end(destination, input.ndim) + input.ndim, source)
    return permute(call, input, order)


def expand(call: Call, x: Any, *args: Any, **kwargs: Any) -> Any:
    sizes = _listed(args, kwargs)
    if not call.axis.holds(x) or sizes[x.cut.dim] not in (-1, x.cut.size):
        return NotImplemented
    sizes[x.cut.dim] = -1
    return OnShares(call.function, (x.local, sizes), {}, x, x.cut)


def repeat(call: Call, x: Any, *args: Any, **kwargs: Any) -> Any:
    counts = _listed(args, kwargs)
    if not call.axis.holds(x) or counts[x.cut.dim] != 1:
        return NotImplemented
    return wrap(x.local.repeat(counts), x.axis, x.cut)


def new(call: Call, x: Any, *args: Any, **kwargs: Any) -> Any:
    """`new_zeros` and its kin. A result that has the divided dimension is divided alike."""
    if not args:
        return call.function(x.to_local(), **kwargs)
    is_listed = isinstance(args[0], (list, tuple))
    sizes, rest = (list(args[0]), args[1:]) if is_listed else (list(args), ())
    if len(sizes) != x.ndim or sizes[x.cut.dim] != x.cut.size or kwargs.get("requires_grad"):
        return call.function(x.to_local(), sizes, *rest, **kwargs)
    sizes[x.cut.dim] = x.local.size(x.cut.dim)
    return wrap(call.function(x.local, sizes, *rest, **kwargs), x.axis, x.cut)


def complex_view(call: Call, input: Any) -> Any:
    """`view_as_complex` and `view_as_real`, which take or add a last dimension of two."""
    change = 1 if call.name == "view_as_complex" else -1
    if input.cut.dim + change == 0:
        return NotImplemented
    # A share that is empty, or that was moved, may lack the strides that the view needs.
    local = input.local.contiguous() if change == 1 else input.local
    return wrap(call.function(local), input.axis, input.cut.along(input.cut.dim + change))


RULES: dict[str, Rule] = {
    "view": view,
    "reshape": view,
    "view_as": lambda call, x, other: x.view(other.shape),
    "reshape_as": lambda call, x, other: x.reshape(other.shape),
    "flatten": flatten,
    "unflatten": unflatten,
    "squeeze": squeeze,
    "unsqueeze": unsqueeze,
    "transpose": transpose,
    "swapaxes": transpose,
    "swapdims": transpose,
    "movedim": movedim,
    "ravel": lambda call, input: reshape(input, [-1]),
    "t": lambda call, input: input.transpose(0, -1),
    "permute": permute,
    "expand": expand,
    "expand_as": lambda call, x, other: x.expand(other.shape),
    "repeat": repeat,
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), new),
    "view_as_complex": complex_view,
    "view_as_real": complex_view,
}
Sharded.T = property(lambda x: x.permute(list(range(x.ndim))[::-1]))  # type: ignore[attr-defined]
Sharded.mT = property(lambda x: x.transpose(-2, -1))  # type: ignore[attr-defined]
