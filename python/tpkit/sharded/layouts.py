"""Changing how the ranks of an axis hold a tensor. The rules are written with these few steps."""

import zlib
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tpkit.errors import UnsupportedError
from tpkit.group import link_of
from tpkit.moves import Move, take
from tpkit.sharded.tensor import Axis, Sharded, wrap
from tpkit.shares import Shares, Split, constant, located, owned


def is_tensor(x: object) -> bool:
    return isinstance(x, (torch.Tensor, Sharded))


def whole(x: Any, axis: Axis) -> Any:
    """`x`, with all of it on every rank of `axis`."""
    if not axis.holds(x):
        return x
    local, cut = without_copies(x)
    return _exchange(Move("all_gather", axis.group, cut, None, True, False), local, axis)


def part(x: Any, axis: Axis, cut: Split) -> Any:
    """This rank's share of `x` under `cut`. It communicates only if some rank lacks its share."""
    if not axis.holds(x):
        return _apply(Move("a slice", axis.group, None, cut, False, True), x)
    if x.cut == cut:
        return x.local
    # Ranks that hold all of one dimension hold any share of another.
    held = x.cut.shares if x.cut.dim == cut.dim else _as_whole(x.cut, cut.size)
    ranges = located(held, cut.shares, axis.group.rank)
    if ranges is not None and (x.cut.dim == cut.dim or x.local.shape[x.cut.dim] == x.cut.size):
        return take(x.local, cut.dim, ranges)
    if ranges is not None:  # This rank lacks part of the old dimension, and wants nothing.
        shape = list(x.shape)
        shape[cut.dim] = 0
        return x.local.narrow(x.cut.dim, 0, 0).reshape(shape)
    local, source = without_copies(x)
    return _exchange(Move("all_to_all", axis.group, source, cut), local, axis)


def sharded_copy(x: Any, axis: Axis, cut: Split) -> Any:
    """`x` divided by `cut`, in memory of its own."""
    return wrap(part(x, axis, cut).clone(), axis, cut)


def _as_whole(cut: Split, size: int) -> Shares:
    return tuple([((0, size),) if share == ((0, cut.size),) else () for share in cut.shares])


def common(x: Any, axis: Axis) -> Any:
    """All of `x`, as an operand of work that the ranks divide. Its gradient is summed over them."""
    if not is_tensor(x):
        return x
    x = whole(x, axis)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return _apply(Move("a common operand", axis.group, None, None, False, True), x)


def operand(x: Any, axis: Axis, cut: Split) -> Any:
    """What this rank needs of `x` to compute its share of a result that `x` is broadcast to."""
    if not is_tensor(x):
        return x
    if isinstance(x, Sharded) and x.cut == cut and x.axis is axis:
        return x.local
    if x.ndim < -cut.dim or x.shape[cut.dim] == 1 != cut.size:
        return common(x, axis)
    if x.shape[cut.dim] != cut.size:
        raise RuntimeError(
            f"a tensor of shape {list(x.shape)} must match size {cut.size} at dimension {cut.dim}"
        )
    return part(x, axis, cut)


def total(partial: Any, axis: Axis) -> Any:
    """The sum of the ranks' terms, on every rank."""
    return _exchange(Move("all_reduce", axis.group, None, None, True, False), partial, axis)


def without_copies(x: Any) -> tuple[Any, Split]:
    """This rank's share and the cut, when each element is left to the first rank that holds it."""
    shares = owned(x.cut.shares)
    if shares == x.cut.shares:
        return x.local, x.cut
    cut = Split(x.cut.dim, x.cut.size, shares)
    return part(x, x.axis, cut), cut


def recut(x: Any, cut: Split) -> Any:
    """Moves `x` to a `cut` of which some view can be taken.

    It is moved in place if autograd allows, so that writing to the view still changes it. If it or
    another view of it is left behind, `require_writable` notices.
    """
    moved = sharded_copy(x, x.axis, cut)
    if not torch.compiler.is_dynamo_compiling():
        mark_as_twins(x, moved)
    if not (x.requires_grad or isinstance(x, torch.nn.Parameter)):
        x.local, x.cut = moved.local, cut
    return moved


def memory_of(x: Any) -> Any:
    return (x.to_local() if isinstance(x, Sharded) else x).untyped_storage()


def mark_as_twins(a: Any, b: Any) -> None:
    """Notes that two tensors are copies, where on one rank they would share their memory."""
    first, second = memory_of(a), memory_of(b)
    first.tpkit_twin, second.tpkit_twin = StorageWeakRef(second), StorageWeakRef(first)


def require_writable(x: Any, name: str) -> None:
    """Refuses to change `x` if it should share its memory with a live tensor, but is a copy."""
    if torch.compiler.is_dynamo_compiling():
        return
    twin = getattr(memory_of(x), "tpkit_twin", None)
    if twin is not None and not twin.expired():
        raise UnsupportedError(
            f"{name} writes to a view that had to be moved between ranks, so the tensor that it "
            "views would not change; use the operation that is not in place"
        )


def _exchange(move: Move, local: Any, axis: Axis) -> Any:
    """`move` on shares. Since their sizes differ, an inner axis may have come to divide them
    differently, in which case it gathers them first."""
    if axis.inner is None:
        return _apply(move, local)
    inner = _digest(tuple(local.cut) if isinstance(local, Sharded) else ())
    if torch.compiler.is_dynamo_compiling():
        # A graph cannot negotiate, so a difference is an error.
        return _apply(Move(f"{move.name} of tokens cut as {inner}", *move[1:]), local)
    if len(set(link_of(axis.group).agree(move.name, "", inner))) > 1 and isinstance(local, Sharded):
        local = whole(local, local.axis)
    return _apply(move, local)


@constant
def _digest(cut: tuple[Any, ...]) -> int:
    return zlib.crc32(repr(cut).encode())


def _apply(move: Move, x: Any) -> Any:
    """`move` on an `x` that another axis may divide, in the same way on all the move's ranks."""
    if not isinstance(x, Sharded):
        return move(x)
    if x.axis.inner == move.group:  # An outer axis, such as that of a weight which sp leaves whole.
        return wrap(_apply(move, x.local), x.axis, x.cut)
    if any([cut is not None and cut.dim == x.cut.dim for cut in (move.source, move.target)]):
        return move(whole(x, x.axis))
    return wrap(move(x.local), x.axis, x.cut)
