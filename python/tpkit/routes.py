"""Carries out a route of the C++ library with PyTorch's copies, on any device and back end."""

import functools
import math
from typing import NamedTuple

import torch
import torch.distributed as dist

from tpkit import _native
from tpkit.shares import Shares

Sizes = tuple[int, ...]


class Route(NamedTuple):
    """What one rank sends, receives and assembles to go from one layout to another."""

    input_shape: Sizes
    output_shape: Sizes
    outgoing: tuple[tuple[int, Sizes, tuple[tuple[Sizes, Sizes, Sizes], ...]], ...]
    """Each message's peer and shape, and its boxes: a size, and a start in the input and in it."""
    incoming: tuple[tuple[int, Sizes], ...]
    """Each message's peer and shape."""
    cells: tuple[tuple[Sizes, Sizes, tuple[tuple[int, Sizes], ...]], ...]
    """The result's boxes: a size, a start, and the peer and start of each term of its sum."""

    def require_input(self, name: str, x: torch.Tensor) -> None:
        if x.shape != self.input_shape:
            raise ValueError(
                f"{name} was given shape {list(x.shape)} on rank {dist.get_rank()}, "
                f"whose share is {list(self.input_shape)}"
            )

    def run(self, x: torch.Tensor, group: dist.ProcessGroup, *, sums_all: bool) -> torch.Tensor:
        """The result, from one `all_reduce` if the route `sums_all`, or one `all_to_all_single`."""
        if sums_all:
            total = x.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=group)
            return total

        sent, send_bytes, outboxes = _buffer(x, [parcel[:2] for parcel in self.outgoing], group)
        for peer, _, boxes in self.outgoing:
            for size, in_input, in_message in boxes:
                _box(outboxes[peer], in_message, size).copy_(_box(x, in_input, size))
        received, receive_bytes, inboxes = _buffer(x, list(self.incoming), group)
        dist.all_to_all_single(received, sent, receive_bytes, send_bytes, group=group)

        inboxes[group.rank()] = x
        result = x.new_empty(self.output_shape)
        for size, start, sources in self.cells:
            terms = [_box(inboxes[peer], at, size) for peer, at in sources]
            if len(terms) > 1 and x.is_floating_point() and x.itemsize < 4:
                terms[0] = terms[0].float()  # So that the sum is rounded once.
            _box(result, start, size)[...] = sum(terms[1:], terms[0]) if terms else 0
        return result


@functools.lru_cache(maxsize=1024)
def find(
    shape: Sizes,
    source: tuple[int, Shares] | None,
    target: tuple[int, Shares] | None,
    rank: int,
    ranks: int,
) -> Route:
    """The route of `rank`. Each layout is a dimension and its shares, or None for the whole."""
    return Route(*_native.route(shape, source, target, rank, ranks))


def _box(x: torch.Tensor, start: Sizes, size: Sizes) -> torch.Tensor:
    return x[tuple(slice(first, first + count) for first, count in zip(start, size))]


def _buffer(
    like: torch.Tensor, messages: list[tuple[int, Sizes]], group: dist.ProcessGroup
) -> tuple[torch.Tensor, list[int], dict[int, torch.Tensor]]:
    """One buffer of bytes for `messages`, the bytes for each rank, and each peer's message."""
    counts = [0] * group.size()
    for peer, shape in messages:
        counts[peer] = math.prod(shape)
    buffer = like.new_empty(sum(counts))
    parts = buffer.split(counts)
    views = {peer: parts[peer].view(shape) for peer, shape in messages}
    return buffer.view(torch.uint8), [count * like.itemsize for count in counts], views
