"""Rules for operations that work along some dimensions: sums, norms, softmax and their kin."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tpkit.sharded.dispatch import Call, Rule
from tpkit.sharded.layouts import common, is_tensor, whole, without_copies
from tpkit.sharded.pointwise import pointwise
from tpkit.sharded.tensor import wrap
from tpkit.sharded.views import from_end
from tpkit.shares import Split, proportional, scaled

# Each operation's `dim` argument: its position and its default. None stands for all dimensions.
_DIM_ARGUMENTS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "cumprod", "index_select"), (1, None)),
    **dict.fromkeys(("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin"), (1, None)),
    **dict.fromkeys(("var", "std", "logsumexp", "any", "all", "flip"), (1, None)),
    **dict.fromkeys(("norm", "linalg_vector_norm", "roll", "repeat_interleave"), (2, None)),
    **dict.fromkeys(("sort", "argsort", "glu"), (1, -1)),
    "topk": (2, -1),
    "normalize": (2, 1),
}


def _argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], at: int, name: str, default: Any
) -> Any:
    return args[at] if at < len(args) else kwargs.get(name, default)


def along(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Runs on the shares, unless it works along the dimension that is divided."""
    axis = call.axis
    others = (*args[1:], *kwargs.values())
    if not args or any([axis.holds(y) or is_tensor(y) and y.requires_grad for y in others]):
        return NotImplemented
    x, (at, default) = args[0], _DIM_ARGUMENTS[call.name]
    given = _argument(args, kwargs, at, "dim", kwargs.get("dims", default))
    listed = given if isinstance(given, (list, tuple)) else [] if given is None else [given]
    if not all([type(dim) is int for dim in listed]) or (call.name == "flip" and len(args) > 2):
        return NotImplemented
    dims = [from_end(dim, x.ndim) for dim in listed or range(x.ndim)]
    if x.cut.dim in dims:
        across = _ACROSS.get(call.name)
        return across(call, x, dims, args, kwargs) if across else NotImplemented

    def rewrap(local: Any) -> Any:
        dropped = len([dim for dim in dims if dim > x.cut.dim]) if local.ndim < x.ndim else 0
        return wrap(local, axis, x.cut.along(x.cut.dim + dropped))

    result = call.function(x.local, *args[1:], **kwargs)
    return rewrap(result) if is_tensor(result) else type(result)([rewrap(y) for y in result])


def _one(x: Any) -> torch.Tensor:
    """An element like those of `x`, on which an operation shows the type that autocast gives it."""
    one: torch.Tensor = x.to_local().new_ones(1)
    return one


def _in_two_stages(x: Any, dims: list[int], keepdim: bool, reduce: Any) -> Any:
    """Reduces each share in float32 or better, and then the ranks' results."""
    local, cut = without_copies(x)
    if local.is_floating_point() and local.itemsize < 4:
        local = local.float()
    mine = reduce(local, dims, True) if local.numel() else local.sum(dims, True)
    ranks = x.axis.group.size
    results = wrap(mine, x.axis, Split(cut.dim, ranks, proportional(ranks, (1.0,) * ranks)))
    result = reduce(whole(results, x.axis), dims, keepdim)
    return result.to(reduce(_one(x), [0], True).dtype)


def _sum(call: Call, x: Any, dims: list[int], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not kwargs.keys() <= {"dim", "keepdim"} or (
        call.name == "mean" and not x.is_floating_point()
    ):
        return NotImplemented
    keepdim = _argument(args, kwargs, 2, "keepdim", False)
    if call.name == "sum":
        return _in_two_stages(x, dims, keepdim, torch.sum)
    wide = x.float() if x.itemsize < 4 else x
    count = math.prod([x.shape[dim] for dim in dims])
    return (_in_two_stages(wide, dims, keepdim, torch.sum) / count).to(x.dtype)


def _norm(
    call: Call, x: Any, dims: list[int], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    order = _argument(args, kwargs, 1, "ord", kwargs.get("p", 2))
    order = 2 if order in ("fro", None) else order
    if isinstance(order, str) or order < 1 or kwargs.get("dtype") or args[4:] or x.is_complex():
        return NotImplemented
    keepdim = _argument(args, kwargs, 3, "keepdim", False)
    return _in_two_stages(
        x, dims, keepdim, lambda y, *rest: torch.linalg.vector_norm(y, order, *rest)
    )


def _repeat_interleave(
    call: Call, x: Any, dims: list[int], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    repeats = _argument(args, kwargs, 1, "repeats", None)
    if not isinstance(repeats, int) or len(dims) > 1:
        return NotImplemented
    cut = Split(x.cut.dim, x.cut.size * repeats, scaled(x.cut.shares, repeats))
    return wrap(x.local.repeat_interleave(repeats, cut.dim), x.axis, cut)


_ACROSS = {
    "sum": _sum,
    "mean": _sum,
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "repeat_interleave": _repeat_interleave,
}


def _normalization(
    call: Call, x: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float | None
) -> Any:
    axis = call.axis
    if not axis.holds(x) or x.shape[-len(shape) :] != tuple(shape):
        return NotImplemented
    if x.cut.dim < -len(shape):
        affine = (weight,) if call.name == "rms_norm" else (weight, bias)
        return wrap(
            call.function(x.local, shape, *[common(y, axis) for y in affine], eps), axis, x.cut
        )
    # A norm across heads: only each token's sums travel.
    dims = list(range(-len(shape), 0))
    y = x.float() if x.itemsize < 4 else x
    if call.name == "layer_norm":
        y = y - y.mean(dims, keepdim=True)
    eps = torch.finfo(y.dtype).eps if eps is None else eps
    y = y * (y.square().mean(dims, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(call.function(_one(x), [1]).dtype)


def layer_norm(
    call: Call,
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    return _normalization(call, input, normalized_shape, weight, bias, eps)


def rms_norm(
    call: Call, input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Any:
    return _normalization(call, input, normalized_shape, weight, None, eps)


def gather(call: Call, input: Any, dim: int, index: Any, **kwargs: Any) -> Any:
    lead = input if call.axis.holds(input) else index
    cut = lead.cut
    if from_end(dim, lead.ndim) == cut.dim or input.shape[cut.dim] != index.shape[cut.dim]:
        return NotImplemented
    if any([call.axis.holds(x) and x.cut.dim != cut.dim for x in (input, index)]):
        return NotImplemented
    return pointwise(call, input, dim, index, **kwargs)


def pad(
    call: Call, input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Any:
    at = 2 * (-1 - input.cut.dim)
    if mode != "constant" or any(pad[at : at + 2]):
        return NotImplemented
    return wrap(call.function(input.local, pad, mode, value), input.axis, input.cut)


def foreach_norm(call: Call, tensors: Sequence[Any], ord: float = 2, dtype: Any = None) -> Any:
    return tuple([torch.linalg.vector_norm(x, ord, dtype=dtype) for x in tensors])


RULES: dict[str, Rule] = {
    **dict.fromkeys(_DIM_ARGUMENTS, along),
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "gather": gather,
    "pad": pad,
    "_foreach_norm": foreach_norm,
}
