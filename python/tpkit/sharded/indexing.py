"""Rules for operations that take a tensor apart, or join several."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from tpkit.sharded.dispatch import Call, OnShares, Rule
from tpkit.sharded.layouts import is_tensor, operand, part, recut, require_writable
from tpkit.sharded.tensor import Sharded, wrap
from tpkit.sharded.views import from_end
from tpkit.shares import Split, joined, position, sliced


def _is_basic(item: Any) -> bool:
    if isinstance(item, slice):
        return not (is_tensor(item.start) or is_tensor(item.stop) or is_tensor(item.step))
    return item is None or item is Ellipsis or type(item) is int


def _place_of_cut(items: list[Any], x: Any) -> int:
    """Spells out the dimensions that an index skips, and finds its item for the divided one."""
    places = [at for at, item in enumerate(items) if item is Ellipsis] or [len(items)]
    rest = x.ndim - len([item for item in items if item is not None and item is not Ellipsis])
    if rest < 0 or len(places) > 1:
        raise IndexError(f"too many indices for a tensor of {x.ndim} dimensions")
    items[places[0] : places[0] + 1] = [slice(None)] * rest
    return [at for at, item in enumerate(items) if item is not None][int(x.cut.dim)]


def getitem(call: Call, x: Any, index: Any) -> Any:
    """Slices, integers, new dimensions, and one tensor of indices into an undivided dimension."""
    items = list(index) if isinstance(index, tuple) else [index]
    advanced = [item for item in items if not _is_basic(item)]
    if not call.axis.holds(x) or len(advanced) > 1:
        return NotImplemented
    if advanced and (type(advanced[0]) is not torch.Tensor or advanced[0].dtype != torch.int64):
        return NotImplemented

    place = _place_of_cut(items, x)
    later = [
        item.ndim if is_tensor(item) else int(not isinstance(item, int))
        for item in items[place + 1 :]
    ]
    dim, item, size = -1 - sum(later), items[place], x.cut.size
    if is_tensor(item):
        return NotImplemented
    if isinstance(item, int):
        if not -size <= item < size:
            raise IndexError(f"index {item} is out of bounds for a dimension of size {size}")
        items[place] = slice(item % size, item % size + 1)
        return x[tuple(items)].squeeze(dim)
    if item.start is None and item.stop is None and item.step is None:
        return OnShares(operator.getitem, (x.local, tuple(items)), {}, x, x.cut.along(dim))

    start, stop, step = item.indices(size)
    if step > 1 and any([len(share) > 1 for share in x.cut.shares]):
        x = recut(x, x.axis.split(x.cut.dim, size))
    shares = sliced(x.cut.shares, (start, max(start, stop)), step)
    held, kept = x.cut.shares[x.axis.group.rank], shares[x.axis.group.rank]
    first = position(held, start + kept[0][0] * step) if kept else 0
    items[place] = slice(first, position(held, stop) if kept else 0, step)
    cut = Split(dim, len(range(start, stop, step)), shares)
    return OnShares(operator.getitem, (x.local, tuple(items)), {}, x, cut)


def setitem(call: Call, x: Any, index: Any, value: Any) -> Any:
    items = list(index) if isinstance(index, tuple) else [index]
    if not call.axis.holds(x) or not all([_is_basic(item) for item in items]):
        return NotImplemented
    for divided in (x, x.local) if isinstance(x.local, Sharded) else (x,):
        place = _place_of_cut(items, divided)
        if not isinstance(items[place], slice) or items[place].step not in (None, 1):
            return NotImplemented  # The view might be of a moved copy.
    target = x[index]
    require_writable(target, "assigning to an index")
    target.local[...] = operand(value, x.axis, target.cut)
    return None


def _at(x: Any, dim: int, item: Any) -> Any:
    return x[(Ellipsis, item, *[slice(None)] * (-1 - from_end(dim, x.ndim)))]


def narrow(call: Call, input: Any, dim: int, start: int, length: int) -> Any:
    size = input.shape[dim]
    first = start + size if start < 0 else start
    if is_tensor(start) or not 0 <= first <= first + length <= size:
        return NotImplemented
    return _at(input, dim, slice(first, first + length))


def split(call: Call, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """`split`, `split_with_sizes` and `chunk`."""
    dim = from_end(
        kwargs.pop("dim") if "dim" in kwargs else args[1] if args[1:] else 0, tensor.ndim
    )
    sizes = (*args, *kwargs.values())[0]
    axis, cut = tensor.axis, tensor.cut
    if dim != cut.dim:
        return tuple([wrap(x, axis, cut) for x in call.function(tensor.local, sizes, dim)])
    if isinstance(sizes, int):
        step = max(-(-cut.size // sizes) if call.name == "chunk" else sizes, 1)
        sizes = [min(step, cut.size - start) for start in range(0, cut.size, step)]
    if sum(sizes) != cut.size or not sizes:
        return NotImplemented
    windows = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
    held = cut.shares[axis.group.rank]
    pieces = tensor.local.split([position(held, b) - position(held, a) for a, b in windows], dim)
    return tuple(
        [
            wrap(piece, axis, Split(dim, stop - start, sliced(cut.shares, (start, stop), 1)))
            for piece, (start, stop) in zip(pieces, windows)
        ]
    )


def tensor_split(call: Call, input: Any, indices: Any, dim: int = 0) -> Any:
    if not isinstance(indices, (list, tuple)):
        return NotImplemented
    return tuple(
        [_at(input, dim, slice(*ends)) for ends in itertools.pairwise([None, *indices, None])]
    )


def unbind(call: Call, input: Any, dim: int = 0) -> Any:
    dim, cut = from_end(dim, input.ndim), input.cut
    if dim == cut.dim:
        return (
            NotImplemented
            if input.ndim == 1
            else tuple([x.squeeze(dim) for x in input.split(1, dim)])
        )
    cut = cut.along(cut.dim + int(dim > cut.dim))
    return tuple([wrap(x, input.axis, cut) for x in input.local.unbind(dim)])


def cat(call: Call, tensors: Sequence[Any], dim: int = 0) -> Any:
    axis = call.axis
    lead = [x for x in tensors if axis.holds(x)][0]
    # A cache starts from an empty vector, which `cat` takes whatever the other shapes.
    tensors = [
        x for x in tensors if x.ndim == lead.ndim or x.shape != (0,) or x.dtype != lead.dtype
    ]
    dim = from_end(dim, lead.ndim)
    if any([x.ndim != lead.ndim for x in tensors]):
        return NotImplemented
    if dim != lead.cut.dim:
        if any([x.size(lead.cut.dim) != lead.cut.size for x in tensors]):
            return NotImplemented
        parts = [part(x, axis, lead.cut) for x in tensors]
        return OnShares(torch.cat, (parts, dim), {}, lead, lead.cut)
    cuts = [
        x.cut if axis.holds(x) and x.cut.dim == dim else axis.split(dim, x.shape[dim])
        for x in tensors
    ]
    sizes = tuple([cut.size for cut in cuts])
    local = torch.cat([part(x, axis, cut) for x, cut in zip(tensors, cuts)], dim)
    return wrap(local, axis, Split(dim, sum(sizes), joined(tuple([c.shares for c in cuts]), sizes)))


RULES: dict[str, Rule] = {
    "__getitem__": getitem,
    "__setitem__": setitem,
    "narrow": narrow,
    "select": lambda call, input, dim, index: _at(input, dim, index),
    **dict.fromkeys(("split", "split_with_sizes", "chunk"), split),
    "tensor_split": tensor_split,
    "unbind": unbind,
    **dict.fromkeys(("cat", "concat", "concatenate"), cat),
    "stack": lambda call, tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
}
