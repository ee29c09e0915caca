"""Runs an operation that has no rule on the gathered tensors."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tpkit.errors import UnsupportedError
from tpkit.sharded.layouts import is_tensor, mark_as_twins, memory_of, part, require_writable, whole
from tpkit.sharded.tensor import Axis, Sharded

OPERATORS = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)
_AUGMENTED = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_WRITING = frozenset(["__setitem__", *(f"__i{name}__" for name in _AUGMENTED)])


def writes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether the function changes its first tensor."""
    return name in _WRITING or (name[-1] == "_" and name[-2] != "_") or bool(kwargs.get("inplace"))


def _written(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operation changes."""
    values = [kwargs.get("out")]
    schema = getattr(function, "default", function) if isinstance(function, OPERATORS) else None
    if isinstance(schema, torch._ops.OpOverload):
        for at, argument in enumerate(schema._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                values.append(args[at] if at < len(args) else kwargs.get(argument.name))
    elif writes_in_place(name, kwargs):
        values.append(args[0] if args else [x for x in kwargs.values() if is_tensor(x)][0])
    return [x for x in tree_leaves(values) if is_tensor(x)]


def on_whole(
    function: Any, name: str, axis: Axis, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Gathers the operands along `axis`, runs the operation, and copies back what it wrote to."""
    if (getattr(function, "__module__", None) or "").startswith("torch.distributed"):
        raise UnsupportedError(f"torch.distributed.{name} of a sharded tensor; pass its to_local()")
    whole_args, whole_kwargs = tree_map(lambda x: whole(x, axis), (args, kwargs))
    result = function(*whole_args, **whole_kwargs)
    written = _written(function, name, args, kwargs)
    for x, gathered in zip(written, _written(function, name, whole_args, whole_kwargs)):
        if axis.holds(x):
            _copy_back(x, gathered, name)
            result = x if result is gathered else result
    if written or torch.compiler.is_dynamo_compiling() or not (args and axis.holds(args[0])):
        return result
    if name in ("numpy", "__array__"):
        result.setflags(write=False)
    return _with_views_guarded(result, whole_args[0], args[0])


def _copy_back(x: Any, gathered: Any, name: str) -> None:
    require_writable(x, name)
    if gathered.shape != x.shape:
        raise UnsupportedError(f"{name}, which changes a sharded tensor's shape")
    # torch.nn.init writes to parameters, and has not turned gradients off yet.
    with torch.set_grad_enabled(torch.is_grad_enabled() and not (x.is_leaf and x.requires_grad)):
        x.local.copy_(part(gathered, x.axis, x.cut))


def _with_views_guarded(result: Any, gathered: Any, original: Any = None) -> Any:
    """Makes any views of `gathered` in `result` refuse writes, which `original` would not see."""

    def guarded(x: Any) -> Any:
        if x.layout != torch.strided or memory_of(x) is not memory_of(gathered):
            return x
        if isinstance(x, Sharded):
            mark_as_twins(x, original)
            return x
        return x.as_subclass(GatheredView)

    is_of_tensors = (
        is_tensor(result) or type(result) in (tuple, list) and any(map(is_tensor, result[:1]))
    )
    return tree_map_only(torch.Tensor, guarded, result) if is_of_tensors else result


class GatheredView(torch.Tensor):
    """A view of a gathered copy of a sharded tensor. It can be read but not written."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if any(isinstance(x, cls) for x in _written(func, name, args, kwargs or {})):
            raise UnsupportedError(
                f"{name} writes to a view of a gathered copy, so the sharded tensor would not "
                "change; assign to an index of that tensor instead"
            )
        plain_args, plain_kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        is_of_view = args and isinstance(args[0], cls)
        return _with_views_guarded(result, plain_args[0]) if is_of_view else result

    def plain(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(torch.Tensor)
