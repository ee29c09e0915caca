"""Rules for operations in which an element of the result depends on one element of each operand."""

from typing import Any

import torch
from torch.utils._pytree import tree_map

from tpkit.errors import UnsupportedError
from tpkit.sharded.dispatch import Call, OnShares, Rule
from tpkit.sharded.gathering import writes_in_place
from tpkit.sharded.layouts import is_tensor, operand, require_writable, whole
from tpkit.sharded.tensor import Sharded, wrap

_FUNCTIONS = """
abs add addcdiv addcmul atan2 bfloat16 bitwise_and bitwise_not bitwise_or bitwise_xor bool ceil celu
clamp clamp_max clamp_min clip clone conj contiguous copy cos cosh cpu cuda detach div double elu
empty_like eq erf exp exp2 expm1 fill float floor full_like ge gelu gt half hardsigmoid hardswish
hardtanh int isfinite isinf isnan le leaky_relu lerp log log1p log2 log_sigmoid logical_and
logical_not logical_or long lt masked_fill maximum minimum mish mul multiply nan_to_num ne neg
ones_like pow reciprocal relu relu6 round rsqrt rsub selu sigmoid sign silu sin sinh softplus sqrt
square sub tanh true_divide where xlogy zero zeros_like
""".split()  # noqa: SIM905
_ARITHMETIC = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")
_COMPARISONS = ("neg", "invert", "abs", "eq", "ne", "lt", "le", "gt", "ge")


def pointwise(call: Call, *args: Any, **kwargs: Any) -> Any:
    """The result is divided as its first sharded operand is. The others are sliced to match."""
    axis = call.axis
    operands = [x for x in (*args, *kwargs.values()) if is_tensor(x)]
    lead, is_writing = operands[0], writes_in_place(call.name, kwargs)
    if len(operands) > 1:
        if is_writing:
            operands = operands[:1]
        leads = [x for x in operands if axis.holds(x) and not _is_broadcast(x, operands)]
        if not leads:
            return NotImplemented
        lead = leads[0]
    elif call.name == "where" and len(args) + len(kwargs) == 1:
        return NotImplemented  # With only a condition, it lists indices.
    cut = lead.cut
    kwargs = {key: operand(x, axis, cut) for key, x in kwargs.items()}
    work = OnShares(call.function, tuple([operand(x, axis, cut) for x in args]), kwargs, lead, cut)
    if not is_writing:
        return work
    require_writable(lead, call.name)
    return work.run()


def _is_broadcast(x: Any, operands: list[Any]) -> bool:
    dim = x.cut.dim
    return x.cut.size == 1 and any([y.ndim >= -dim and y.shape[dim] != 1 for y in operands])


def _own(x: Any) -> Any:
    return x.to_local() if isinstance(x, Sharded) else x


def conversion(call: Call, x: Any, *args: Any, **kwargs: Any) -> Any:
    """`to` and its kin, whose other tensor only gives a type and a device."""
    args = tuple([_own(y) for y in args])
    kwargs = {key: _own(y) for key, y in kwargs.items()}
    if not call.axis.holds(x):
        return call.function(x, *args, **kwargs)
    if not args and not kwargs:  # `type()` names the type.
        return call.function(x.local) if call.name == "type" else x
    return OnShares(call.function, (x.local, *args), kwargs, x, x.cut)


def metadata(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Questions about types and devices, which the share can answer."""
    return call.function(*[_own(x) for x in args], **kwargs)


def dropout(
    call: Call,
    input: Any,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    **kwargs: Any,
) -> Any:
    """Every rank draws the whole mask, so that their random generators stay in step."""
    if not kwargs.get("train", training) or p == 0:
        return input
    mask = torch.nn.functional.dropout(input.to_local().new_ones(input.shape), p)
    return input.mul_(mask) if inplace else input * mask


def foreach(call: Call, *args: Any, **kwargs: Any) -> Any:
    """The `_foreach_` and `_fused_` operations that optimisers use, on lists of tensors."""
    axis, lists = call.axis, [x for x in args if isinstance(x, (list, tuple)) and len(x) > 0]
    cuts = [x.cut if axis.holds(x) else None for x in args[0]]
    pairs = [(x, cut) for items in lists for x, cut in zip(items, cuts) if is_tensor(x) and x.ndim]
    if any([(x.cut if axis.holds(x) else None) != cut for x, cut in pairs]):
        if call.name.startswith("_fused_"):
            raise UnsupportedError(f"{call.name} needs divided state; use load_optimizer_state")
        return NotImplemented
    if torch.is_grad_enabled() and any([x.requires_grad for x, _ in pairs]):
        return NotImplemented
    locals_ = tree_map(lambda x: x.local if axis.holds(x) else x, args)
    results = call.function(*locals_, **kwargs)
    if call.name.endswith("_"):
        return args[0]
    return tuple([x if cut is None else wrap(x, axis, cut) for x, cut in zip(results, cuts)])


def gradients(call: Call, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.autograd.grad`, with respect to the shares."""
    axis = call.axis
    for x in inputs:
        if axis.holds(x):
            x.require_whole_gradient("torch.autograd.grad")
    outputs, args, kwargs = tree_map(lambda x: whole(x, axis), (outputs, args, kwargs))
    found = call.function(
        outputs, [x.local if axis.holds(x) else x for x in inputs], *args, **kwargs
    )
    return tuple(
        [
            wrap(gradient, axis, x.cut) if axis.holds(x) and gradient is not None else gradient
            for x, gradient in zip(inputs, found)
        ]
    )


def backward(call: Call, *args: Any, inputs: Any = None, **kwargs: Any) -> Any:
    """`backward`, whose `inputs` are to get gradients."""
    axis = call.axis
    with torch.enable_grad():
        args, kwargs = tree_map(lambda x: whole(x, axis), (args, kwargs))
    inputs = tree_map(lambda x: x.local if axis.holds(x) else x, inputs)
    return call.function(*args, inputs=inputs, **kwargs)


RULES: dict[str, Rule] = {
    **{name + ending: pointwise for name in _FUNCTIONS for ending in ("", "_")},
    **{f"__{kind}{name}__": pointwise for name in _ARITHMETIC for kind in ("", "r", "i")},
    **{f"__{name}__": pointwise for name in _COMPARISONS},
    **{f"_foreach_{name}{ending}": foreach for name in _FUNCTIONS for ending in ("", "_")},
    **{f"_fused_{name}_": foreach for name in ("adam", "adamw", "adagrad", "sgd")},
    **dict.fromkeys(("to", "type", "type_as"), conversion),
    **dict.fromkeys(
        ("is_floating_point", "is_complex", "result_type", "_has_compatible_shallow_copy_type"),
        metadata,
    ),
    "numel": lambda call, input: input.numel(),
    "dropout": dropout,
    "grad": gradients,
    "backward": backward,
}
