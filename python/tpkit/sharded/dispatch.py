"""Sends each operation on a sharded tensor to its rule, or else runs it on the gathered tensor."""

import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tpkit import _native
from tpkit.errors import UnsupportedError
from tpkit.sharded.gathering import OPERATORS, on_whole
from tpkit.sharded.tensor import (
    Axis,
    Sharded,
    ShardedTensor,
    Traced,
    is_in_function,
    new_shell,
    wrap,
)
from tpkit.shares import Split


class Call(NamedTuple):
    """The operation that a rule is to carry out, and the axis that the rule deals with."""

    function: Callable[..., Any]
    name: str
    axis: Axis


class OnShares(NamedTuple):
    """A rule's answer that one call on the shares gives this rank's share of the result.

    `_native.Replays` repeats it for later operands, so a rule that gives it may have looked only
    at their shapes, types, cuts and need for gradients, at integers, and at whether a float is 0.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    lead: Any
    """An operand along the result's axis. It is the result if the call returns its share."""
    cut: Split

    def run(self) -> Any:
        local = self.function(*self.args, **self.kwargs)
        return self.lead if local is self.lead.local else wrap(local, self.lead.axis, self.cut)


Rule = Callable[..., Any]
"""Takes a `Call` and the operation's arguments. Returns the result, or an `OnShares`, or
`NotImplemented` to have the operands gathered."""


def install(rules: dict[str, Rule]) -> None:
    """Makes the sharded classes follow `rules`, which are keyed by PyTorch's names."""

    def decide(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = str(function) if isinstance(function, OPERATORS) else function.__name__
        if name == "__get__":  # Some attribute that `Sharded` does not list.
            name = function.__self__.__name__
            if name.startswith(("is_", "_")):
                return getattr(args[0].local, name)
        axis = _outermost(kwargs.values(), name, _outermost(args, name, None))
        assert axis is not None
        call, rule = Call(function, name, axis), rules.get(name)
        if rule is not None and "out" not in kwargs and "axis" not in kwargs:
            try:
                result = rule(call, *args, **kwargs)
            except TypeError as error:
                if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                    raise
                result = NotImplemented  # The rule does not take this form of the arguments.
            if result is not NotImplemented:
                return result
        return on_whole(function, name, axis, args, kwargs)

    def traced(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = decide(function, args, kwargs)
        return result.run() if isinstance(result, OnShares) else result

    library = types.SimpleNamespace(
        sharded=Sharded,
        tensor=torch.Tensor,
        on_shares=OnShares,
        new_shell=new_shell,
        is_grad_enabled=torch.is_grad_enabled,
        is_in_function=is_in_function,
    )
    replays = _native.Replays(decide, library)

    def replayed(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return replays.run(function, args, kwargs)  # Here, `torch.compile` never meets the object.

    def torch_function(cls: type, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (traced if is_dynamo_compiling() else replayed)(function, args, kwargs or {})

    def method(name: str) -> Callable[..., Any]:
        def function(x: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(x, name)(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            return (traced if is_dynamo_compiling() else replayed)(function, args, kwargs)

        function.__name__ = name
        return call

    for kind in (ShardedTensor, Traced):
        kind.__torch_function__ = classmethod(torch_function)  # type: ignore[method-assign, union-attr]
    # As methods, the rules skip the detour through PyTorch's C++, which would double their cost.
    for name, member in (vars(torch._C.TensorBase) | vars(torch.Tensor)).items():
        is_public = not name.startswith("_") or name in rules
        if is_public and callable(member) and not hasattr(Sharded, name):
            is_common = name in rules and not name.startswith("__r")
            setattr(Sharded if is_common else Traced, name, method(name))
    for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
        setattr(Sharded, name, method(name))


def _outermost(values: Iterable[Any], name: str, axis: Axis | None) -> Axis | None:
    for value in values:
        if isinstance(value, Sharded):
            if not is_dynamo_compiling() and (value.made_in_function or is_in_function()):
                _require_gradient_kept(value, name)
            other = value.axis
            if axis is None or other.inner == axis.group:
                axis = other
            elif other is not axis and other.group not in (axis.group, axis.inner):
                raise UnsupportedError(f"{name} of tensors that are split over different meshes")
        elif isinstance(value, (list, tuple)):
            axis = _outermost(value, name, axis)
    return axis


def _require_gradient_kept(x: Any, name: str) -> None:
    """A `torch.autograd.Function` sees only the shell of a sharded tensor, not the share inside."""
    if not isinstance(x, torch.Tensor):
        return
    with torch._C.DisableTorchFunctionSubclass():
        came_out = vars(torch._C.TensorBase)["grad_fn"].__get__(x) is not None
    went_in = is_in_function() and x.grad_fn is not None
    if came_out or went_in:
        raise UnsupportedError(
            f"a torch.autograd.Function {'takes' if went_in else 'returns'} a sharded tensor, "
            f"which {name} uses, and its gradient would be lost; apply the function to "
            "tpkit.gather(tensor), or if it is checkpointing, pass use_reentrant=False"
        )
