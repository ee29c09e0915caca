"""Rules for matrix products and embeddings."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tpkit.errors import UnsupportedError
from tpkit.sharded.dispatch import Call, OnShares, Rule
from tpkit.sharded.layouts import common, operand, part, total, whole
from tpkit.sharded.tensor import Axis, wrap
from tpkit.shares import Split, has_copies, owned


def _inner_product(
    multiply: Callable[[Any, Any], Any], axis: Axis, a: Any, b: Any, b_dim: int, cut: Split
) -> Any:
    """A product whose summed dimension, a's last and `b_dim`, is divided by `cut`."""
    if a.size(-1) != b.size(b_dim):
        return NotImplemented  # PyTorch words the error.
    cut = Split(-1, cut.size, owned(cut.shares))
    return total(multiply(part(a, axis, cut), part(b, axis, cut.along(b_dim))), axis)


def _common_input(x: Any, axis: Axis) -> Any:
    """`common`, once for all the projections of an input, so that they share one all-reduce."""
    if not (torch.is_grad_enabled() and x.requires_grad) or torch.compiler.is_dynamo_compiling():
        return common(x, axis)
    last = axis.last_input
    if last is None:
        return common(x, axis)
    if last[0] is not x or last[1] != x._version:
        last = axis.last_input = (x, x._version, common(x, axis))
    return last[2]


def linear(call: Call, input: Any, weight: Any, bias: Any = None) -> Any:
    axis = call.axis
    lead = weight if axis.holds(weight) else input
    if weight.ndim != 2 or not axis.holds(lead):
        return NotImplemented
    cut = lead.cut
    if cut.dim == -1:
        result = _inner_product(F.linear, axis, input, weight, -1, cut)
        return (
            result if bias is None or result is NotImplemented else result + bias.to(result.dtype)
        )
    if lead is input:
        operands = (input.local, common(weight, axis), common(bias, axis))
        return OnShares(F.linear, operands, {}, input, cut)
    cut = cut.along(-1)
    operands = (_common_input(input, axis), weight.local, operand(bias, axis, cut))
    return OnShares(F.linear, operands, {}, weight, cut)


def addmm(call: Call, input: Any, mat1: Any, mat2: Any, **scales: Any) -> Any:
    return NotImplemented if scales or input.ndim != 1 else F.linear(mat1, mat2.t(), input)


def _product(multiply: Callable[[Any, Any], Any], axis: Axis, a: Any, b: Any, lead: Any) -> Any:
    """`a @ b`, divided so that `lead`, which is one of the two, stays where it is."""
    cut = lead.cut
    if cut.dim < -2:
        if cut.size == 1:
            return NotImplemented  # It may be broadcast.
        return wrap(multiply(operand(a, axis, cut), operand(b, axis, cut)), axis, cut)
    if lead is a and cut.dim == -2:
        return wrap(multiply(a.local, common(b, axis)), axis, cut)
    if lead is not a and cut.dim == -1:
        return wrap(multiply(common(a, axis), b.local), axis, cut)
    return _inner_product(multiply, axis, a, b, -2, cut)


def matmul(call: Call, input: Any, other: Any = None, mat2: Any = None) -> Any:
    other = mat2 if other is None else other
    if input.ndim < 2 or other.ndim < 2:
        return NotImplemented
    lead = input if call.axis.holds(input) else other
    return _product(torch.matmul, call.axis, input, other, lead)


def grouped_mm(call: Call, a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    """Each expert's tokens times its matrix, with every expert's features divided."""
    axis = call.axis
    if (a.ndim, b.ndim) != (2, 3) or not axis.holds(b) or b.cut.dim == -3:
        return NotImplemented
    if kwargs.get("bias") is not None or len(args) > 1:
        return NotImplemented

    def multiply(x: Any, weights: Any) -> Any:
        if weights.numel() == 0:  # The kernel refuses the strides of an empty share.
            return x @ weights[0]
        return call.function(x.contiguous(), weights, *args, **kwargs)

    return _product(multiply, axis, a, b, b)


def embedding(
    call: Call,
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    axis = call.axis
    if call.function is not F.embedding or not axis.holds(weight):
        return NotImplemented
    if max_norm is not None or sparse:
        raise UnsupportedError("a divided embedding with max_norm or sparse gradients")
    if scale_grad_by_freq:
        return NotImplemented
    ids, cut = whole(input, axis), weight.cut
    if cut.dim == -1:
        return wrap(F.embedding(ids, weight.local, padding_idx), axis, cut)
    if has_copies(cut.shares) or any([len(share) > 1 for share in cut.shares]):
        return NotImplemented
    start, stop = (cut.shares[axis.group.rank] or ((0, 0),))[0]
    if start == stop:
        return total(weight.local.sum(0).expand(*ids.shape, -1), axis)
    padding = -1 if padding_idx is None else padding_idx % cut.size - start
    # An id outside the vocabulary stays outside, so that PyTorch reports it as on one rank.
    is_foreign = ((ids >= 0) & (ids < start)) | ((stop <= ids) & (ids < cut.size))
    local_ids = (ids - start).masked_fill(is_foreign, 0)
    rows = F.embedding(local_ids, weight.local, padding if 0 <= padding < stop - start else None)
    return total(rows.masked_fill(is_foreign.unsqueeze(-1), 0), axis)


RULES: dict[str, Rule] = {
    "linear": linear,
    "addmm": addmm,
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), matmul),
    **dict.fromkeys(("_grouped_mm", "grouped_mm", "transformers.grouped_mm_fallback"), grouped_mm),
    "embedding": embedding,
}
