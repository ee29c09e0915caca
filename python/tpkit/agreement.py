"""Checks that all ranks hold the same weights and inputs, and draw the same random numbers.

Every rank computes the undivided parts of a model for itself. If the ranks' copies differed, the
result would be no rank's answer.
"""

import ctypes
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from tpkit.errors import MismatchError
from tpkit.group import Group, link_of
from tpkit.moves import Move
from tpkit.shares import Split, proportional

_SAMPLES = 64


def named_values(tree: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """What nested lists, tuples and mappings hold, each with its path."""
    if not isinstance(tree, (Mapping, list, tuple)):
        yield name, tree
        return
    for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from named_values(item, f"{name}.{key}" if name else str(key))


def require_same(group: Group, what: str, named: Iterable[tuple[str, Any]], hint: str) -> None:
    """Raises `MismatchError` on all ranks unless their plain tensors, numbers and texts agree.

    A tensor of more than 64 floats is compared at 64 places, and may differ by 2%, since unlike
    devices round differently. All else must be equal.
    """
    tensors = {}
    for name, x in named:
        if type(x) in (torch.Tensor, torch.nn.Parameter):
            tensors[name] = x.detach()
        elif isinstance(x, (int, float, str)):
            tensors[name] = torch.tensor(zlib.crc32(repr(x).encode()), device="cpu")
    summaries = {name: _summary(x) for name, x in tensors.items()}
    digests = [
        _digest(f"{name} {x.dtype} {x.shape}", summaries[name]) for name, x in tensors.items()
    ]
    link = link_of(group)
    if len(set(link.agree(what, "", zlib.crc32(repr(digests).encode())))) == 1:
        return
    for (name, x), digest in zip(tensors.items(), digests):
        try:
            values = link.agree(f"{name} of {x.dtype} {list(x.shape)}", "", digest)
        except MismatchError as error:
            raise MismatchError(f"in {what}, {error}; {hint}") from None
        if len(set(values)) > 1 and not (
            x.is_floating_point() and x.numel() > _SAMPLES and _are_close(group, summaries[name])
        ):
            other = next(rank for rank, value in enumerate(values) if value != values[0])
            raise MismatchError(
                f"ranks disagree: in {what}, {name} differs between rank {link.members[0]} and "
                f"rank {link.members[other]}; {hint}"
            )
    link.agree(f"the end of {what}")


def _summary(x: torch.Tensor) -> torch.Tensor:
    if x.is_meta or x.layout != torch.strided or x.numel() == 0:
        return torch.empty(0)
    if not x.is_floating_point():
        return x
    places = torch.arange(_SAMPLES, device=x.device) * (x.numel() - 1) // (_SAMPLES - 1)
    flat = x.reshape(-1)
    return (flat.float() if x.itemsize == 1 else flat)[places].float()


def _digest(text: str, x: torch.Tensor) -> int:
    # A copy on the host and with no gaps.
    data = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)
    return zlib.crc32(ctypes.string_at(data.data_ptr(), data.nbytes), zlib.crc32(text.encode()))


def _are_close(group: Group, samples: torch.Tensor) -> bool:
    rows = Split(-2, group.size, proportional(group.size, (1.0,) * group.size))
    each = Move("comparing samples", group, rows, None)(samples[None]).nan_to_num()
    return bool((each - each[0]).norm(dim=1).max() <= 2e-2 * each[0].norm())


def random_states(device: torch.device) -> list[torch.Tensor]:
    """The states of the host's generator and of the device's."""
    if device.type in ("cpu", "meta"):
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


def seed_alike(group: Group) -> None:
    """Unless the ranks' generators are in step already, seeds them all from rank 0's."""
    link = link_of(group)
    states = link.agree("comparing random generators", "", _digest("", torch.get_rng_state()))
    if len(set(states)) > 1:
        torch.manual_seed(link.agree("sharing a seed", "", int(torch.randint(2**62, ())))[0])
