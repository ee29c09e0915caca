"""The link between the ranks of a process group: agreement checks, deadlines and data."""

import datetime
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.dlpack import to_dlpack

from tpkit import _native, routes
from tpkit.errors import CommError, PeerError, TimeoutError
from tpkit.shares import Split


class Group(NamedTuple):
    """A process group as a plain value, which `torch.compile` and `copy.deepcopy` can hold."""

    name: str
    rank: int
    size: int


class Link:
    """Moves tensors between the ranks of a process group, after checking that their calls agree.

    Host tensors go through shared memory if the ranks are on one host, and all others over the
    process group. The checks use that memory too, or else a gloo connection of their own, so they
    never wait for a GPU or meet the program's own messages.
    """

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self.process_group = process_group
        self.group = Group(process_group.group_name, process_group.rank(), process_group.size())
        self.members = dist.get_process_group_ranks(process_group)
        self.subgroups: dict[tuple[tuple[int, ...], ...], Group] = {}
        seconds = min(_native.default_timeout(), 1e8)
        store = dist.PrefixStore("tpkit", process_group.get_group_store())
        start = time.monotonic()
        try:
            timeout = datetime.timedelta(seconds=seconds)
            gloo = dist.ProcessGroupGloo(store, self.group.rank, self.group.size, timeout)
        except RuntimeError as error:
            kind = TimeoutError if time.monotonic() - start >= seconds else CommError
            raise kind(f"rank {dist.get_rank()} could not join the other ranks: {error}") from error
        post = functools.partial(_post, gloo, seconds)
        self._native = _native.ProcessGroup(self.group.rank, self.members, post)
        self._shares_memory = self._native.shares_memory

    def agree(self, name: str, details: str = "", value: int = 0) -> tuple[int, ...]:
        """Returns every rank's `value`. Raises `MismatchError` unless all gave the same texts."""
        return self._native.agree(name, details, value)

    def move(
        self, name: str, x: torch.Tensor, source: Split | None, target: Split | None
    ) -> torch.Tensor:
        """This rank's part under `target` of the tensor whose part under `source` is `x`.

        None stands for the whole tensor. An element that several ranks hold is summed.
        """
        shape = list(x.shape)
        if source is not None:
            shape[source.dim] = source.size
        before = source and (source.dim % len(shape), source.shares)
        after = target and (target.dim % len(shape), target.shares)
        is_complex = x.is_complex()
        if is_complex:
            x, shape = torch.view_as_real(x.resolve_conj()), [*shape, 2]
        if x.is_cpu and self._shares_memory:
            moved = self._native.move(name, to_dlpack(x.resolve_neg()), shape, before, after)
            result = torch.from_dlpack(moved)
        else:
            route = routes.find(tuple(shape), before, after, self.group.rank, self.group.size)
            route.require_input(name, x)
            self.agree(f"{name} of {x.device.type} {x.dtype} {shape}", repr((before, after)))
            try:
                result = route.run(x.detach(), self.process_group, sums_all=not (before or after))
            except dist.DistError as error:
                raise PeerError(f"rank {dist.get_rank()} failed in {name}: {error}") from error
        return torch.view_as_complex(result) if is_complex else result

    def subgroup(self, groups: tuple[tuple[int, ...], ...]) -> Group:
        """Divides the ranks into `groups`, and returns this rank's. All ranks must call it."""
        if len(groups) == 1:
            return self.group
        if groups not in self.subgroups:
            for ranks in groups:
                made = dist.new_group(
                    [self.members[rank] for rank in ranks],
                    backend=dist.get_backend_config(self.process_group),
                    use_local_synchronization=self.group.size < dist.get_world_size(),
                )
                if self.group.rank in ranks:
                    mine: Any = made
            self.subgroups[groups] = group_of(mine)
        return self.subgroups[groups]


def _post(
    gloo: Any, seconds: float, sends: list[tuple[int, Any]], receives: list[tuple[int, Any]]
) -> Callable[[], tuple[int, bool] | None]:
    """Starts messages for `_native.ProcessGroup`, and returns the function that waits for them."""
    works = []
    for start, messages in ((gloo.recv, receives), (gloo.send, sends)):
        for peer, data in messages:
            try:
                works.append((peer, start([torch.from_dlpack(data)], peer, 0)))
            except RuntimeError:
                return functools.partial(tuple, (peer, False))  # type: ignore[return-value]

    def wait() -> tuple[int, bool] | None:
        deadline = time.monotonic() + seconds
        for peer, work in works:
            try:
                # gloo rounds down to milliseconds, and takes zero for no deadline.
                work.wait(datetime.timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.002))
            except RuntimeError:
                return peer, time.monotonic() >= deadline
        return None

    return wait


# Like PyTorch's own list of process groups, by name: a compiled graph can only hold the name.
_links: dict[str, Link] = {}


def link_of(group: Group | str) -> Link:
    """The link of a group that `group_of` has returned."""
    return _links[group if isinstance(group, str) else group.name]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _join(process_group: dist.ProcessGroup | None) -> Group:
    if process_group is None:
        process_group = dist.group.WORLD
    if process_group is None:
        raise ValueError("call torch.distributed.init_process_group first, under torchrun")
    if not isinstance(process_group, dist.ProcessGroup):
        raise ValueError(f"this rank is not in the process group {process_group!r}")
    link = _links.get(process_group.group_name)
    if link is None or link.process_group is not process_group:
        link = _links[process_group.group_name] = Link(process_group)
    return link.group


def group_of(process_group: dist.ProcessGroup | None) -> Group:
    """The given process group, or the default one. The first call waits for all of its ranks."""
    group: Group = _join(process_group)
    return group
