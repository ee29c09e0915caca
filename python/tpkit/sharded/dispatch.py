"""Sends each operation on a sharded tensor to its rule, or else runs it on the gathered tensor."""

import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves, tree_map

from tpkit import _native
from tpkit.errors import UnsupportedError
from tpkit.sharded.layouts import is_tensor, part, require_writable, whole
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

_AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITING = frozenset(["__setitem__", *(f"__i{name}__" for name in _AUGMENTED)])
_OPERATORS = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)


def writes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether the operation changes its first tensor."""
    return name in _WRITING or (name[-1] == "_" and name[-2] != "_") or bool(kwargs.get("inplace"))


def install(rules: dict[str, Rule]) -> None:
    """Makes the sharded classes follow `rules`, which are keyed by PyTorch's names."""

    def decide(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = str(function) if isinstance(function, _OPERATORS) else function.__name__
        if name == "__get__":  # Some attribute that `Sharded` does not list.
            name = function.__self__.__name__
            if name.startswith(("is_", "_")):
                return getattr(args[0].local, name)
        axis = _outermost(kwargs.values(), name, _outermost(args, name, None))
        assert axis is not None
        call, rule = Call(function, name, axis), rules.get(name)
        if rule is not None and "out" not in kwargs and "axis" not in kwargs:
            result = rule(call, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return _on_whole(call, args, kwargs)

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


def _on_whole(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the operation on gathered tensors, and copies back whatever it wrote to."""
    axis = call.axis
    whole_args, whole_kwargs = tree_map(lambda x: whole(x, axis), (args, kwargs))
    written, changed = kwargs.get("out"), whole_kwargs.get("out")
    if writes_in_place(call.name, kwargs):
        written, changed = _first((args, kwargs)), _first((whole_args, whole_kwargs))
    result = call.function(*whole_args, **whole_kwargs)
    for x, gathered in zip(tree_leaves(written), tree_leaves(changed)):
        if axis.holds(x):
            require_writable(x, call.name)
            if gathered.shape != x.shape:
                raise UnsupportedError(f"{call.name}, which changes a sharded tensor's shape")
            # torch.nn.init writes to parameters without being under no_grad yet.
            with torch.set_grad_enabled(
                torch.is_grad_enabled() and not (x.is_leaf and x.requires_grad)
            ):
                x.local.copy_(part(gathered, axis, x.cut))
    return written if result is changed and written is not None else result


def _first(arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    args, kwargs = arguments
    return args[0] if args else next(value for value in kwargs.values() if is_tensor(value))
