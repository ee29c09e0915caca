"""Reading a rank's share of a safetensors checkpoint, and gathering the whole state to save."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from tpkit.hooks import gather
from tpkit.namings import State, as_stored
from tpkit.sharded import Sharded
from tpkit.sharded.layouts import sharded_copy
from tpkit.stored import StoredTensors


def full_state_dict(
    owner: nn.Module | torch.optim.Optimizer, *, only_rank: int | None = None
) -> State:
    """A copy of the `state_dict()` of a split model or of its optimiser, whole and on the host.

    All ranks must call it. With `only_rank`, the other ranks keep nothing and get an empty dict.
    """
    keeps = only_rank is None or torch.distributed.get_rank() == only_rank
    gathered: dict[int, Any] = {}  # Tied weights stay tied.

    def on_host(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) not in gathered:
            whole = gather(x.detach())
            gathered[id(x)] = whole.to("cpu", copy=not isinstance(x, Sharded)) if keeps else None
        return gathered[id(x)]

    state = owner.state_dict(keep_vars=True) if isinstance(owner, nn.Module) else owner.state_dict()
    whole_state: State = tree_map(on_host, state)
    return whole_state if keeps else {}


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: State) -> None:
    """Loads an optimiser's `full_state_dict`, of which each rank keeps only its shares."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    numbers = [number for group in state["param_groups"] for number in group["params"]]

    def share(x: Any, parameter: Any) -> Any:
        if not isinstance(parameter, Sharded) or getattr(x, "shape", None) != parameter.shape:
            return x
        return sharded_copy(x, parameter.axis, parameter.cut)

    shares = {
        number: {key: share(x, parameter) for key, x in state["state"][number].items()}
        for number, parameter in zip(numbers, parameters)
        if number in state["state"]
    }
    optimizer.load_state_dict({**state, "state": shares})


@contextlib.contextmanager
def empty_weights() -> Iterator[None]:
    """Modules that are built in this context get parameters with no memory, for `load_checkpoint`.

    Unlike under `torch.device("meta")`, their buffers keep the values that they are built with.
    """

    def on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):
        yield


def load_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    strict: bool = True,
) -> None:
    """Fills `model` from a safetensors file or folder. Of a divided weight it reads only the share.

    Parameters that have no memory yet get it on `device`. Values are converted to the model's
    types. It does not communicate.

    Raises:
        ValueError: A tensor is missing or has another shape, or if `strict`, the checkpoint has one
            that the model lacks. The model is left as it was.
    """
    stored = StoredTensors(Path(path))
    state = model.state_dict(keep_vars=True)
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in state:
            raise ValueError(f"the buffer {name} has no values; build the model in empty_weights()")
    ties = _ties(state, stored)
    read = {key: x for key, x in state.items() if key not in ties}
    wanted = as_stored(model, read, stored.files.keys())
    for key, target in wanted.items():
        stored.require_fit(key, target)
    if strict and (unused := sorted(stored.files.keys() - wanted.keys() - ties.keys())):
        raise ValueError(f"{path} has {unused[0]}, which {type(model).__name__} lacks")

    with torch.no_grad():
        for x in state.values():
            _allocate(x, device)
        for key, target in as_stored(model, read, stored.files.keys()).items():
            stored.read_into(key, target)


def _ties(state: State, stored: StoredTensors) -> dict[str, str]:
    """The names that need no reading, each with the name of the same tensor that is read."""
    first: dict[int, str] = {}
    for key in sorted(state, key=lambda key: key not in stored.files):
        first.setdefault(id(state[key]), key)
    ties = {key: first[id(x)] for key, x in state.items() if first[id(x)] != key}
    for key, twin in ties.items():
        if key in stored.files and not stored.are_equal(key, twin):
            raise ValueError(f"the model ties {key} to {twin}, but they differ in {stored.path}")
    return ties


def _allocate(x: Any, device: torch.device | str) -> None:
    if not x.is_meta:
        return
    requires_grad = x.requires_grad
    if isinstance(x, Sharded):
        x.local = torch.empty_like(x.local, device=device)
        x.requires_grad_(requires_grad)
    else:
        empty = torch.empty_like(x, device=device)
        is_parameter = isinstance(x, nn.Parameter)
        torch.utils.swap_tensors(x, nn.Parameter(empty, requires_grad) if is_parameter else empty)
