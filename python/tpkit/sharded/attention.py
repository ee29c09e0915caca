"""The rule for `scaled_dot_product_attention`: each rank attends with its own heads."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tpkit.sharded.dispatch import Call, OnShares, Rule
from tpkit.sharded.layouts import common, operand, part
from tpkit.sharded.tensor import Axis, wrap
from tpkit.shares import Split, attention_runs, covering, owned, scaled

_HEADS, _TOKENS = -3, -2


def attention(
    call: Call,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    axis = call.axis
    if not query.ndim == key.ndim == value.ndim >= 3:
        return NotImplemented
    heads, kv_heads = query.size(_HEADS), key.size(_HEADS)
    may_group = enable_gqa or kv_heads in (1, heads)
    if kv_heads != value.size(_HEADS) or not (kv_heads and may_group) or heads % kv_heads:
        return NotImplemented

    def attend(q: Any, k: Any, v: Any, mask: Any) -> Any:
        if q.numel() == 0:
            return _nothing(q, k, v, mask)
        grouped = q.size(_HEADS) != k.size(_HEADS)
        return call.function(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped)

    by_tokens = axis.holds(query) and query.cut.dim == _TOKENS
    if by_tokens and not (axis.holds(key) or axis.holds(value) or is_causal):
        # Cross-attention: every rank has all the keys, so its queries can stay where they are.
        operands = (common(key, axis), common(value, axis), operand(attn_mask, axis, query.cut))
        with _own_random_numbers(axis, query.device) if dropout_p else contextlib.nullcontext():
            return wrap(attend(query.local, *operands), axis, query.cut)

    group = heads // kv_heads
    if axis.holds(query) and query.cut.dim == _HEADS:
        cut = query.cut
    elif axis.holds(key) and key.cut.dim == _HEADS:
        cut = Split(_HEADS, heads, scaled(owned(key.cut.shares), group))
    else:
        cut = axis.split(_HEADS, heads)
    kv_cut = Split(_HEADS, kv_heads, covering(cut.shares, group))
    q, k, v = part(query, axis, cut), part(key, axis, kv_cut), part(value, axis, kv_cut)
    mask = operand(attn_mask, axis, cut)
    runs = attention_runs(cut.shares[axis.group.rank], group)
    if len(runs) == 1 and q.numel() and not (dropout_p or by_tokens) and axis.holds(query):
        options = {"is_causal": is_causal, "scale": scale, "enable_gqa": group > 1}
        return OnShares(call.function, (q, k, v, mask), options, query, cut)
    with _own_random_numbers(axis, query.device) if dropout_p else contextlib.nullcontext():
        if len(runs) <= 1:
            local = attend(q, k, v, mask)
        else:  # The share starts or ends inside a group of query heads.
            has_heads = mask is not None and mask.ndim >= 3 and mask.size(_HEADS) > 1
            outputs = [
                attend(
                    _some(q, run),
                    _some(k, kv),
                    _some(v, kv),
                    _some(mask, run) if has_heads else mask,
                )
                for run, kv in runs
            ]
            local = torch.cat(outputs, _HEADS)
    result = wrap(local, axis, cut)
    # Ulysses: from the rank's heads back to its tokens.
    return wrap(part(result, axis, query.cut), axis, query.cut) if by_tokens else result


def _some(x: Any, heads: tuple[int, int]) -> Any:
    return x.narrow(_HEADS, heads[0], heads[1] - heads[0])


def _nothing(q: Any, k: Any, v: Any, mask: Any) -> Any:
    """The empty result of an empty share. It depends on all operands, so that this rank takes part
    in their gradients' exchanges."""
    result = q[..., :1].expand(*q.shape[:-1], v.size(-1))
    for x in (k, v, mask):
        if x is not None and x.requires_grad:
            result = result + x.sum().to(q.dtype)
    device = q.device.type
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return result.to(torch.get_autocast_dtype(device)) if is_autocast else result


@contextlib.contextmanager
def _own_random_numbers(axis: Axis, device: torch.device) -> Iterator[None]:
    """Gives each rank its own dropout masks, and then leaves their generators in step."""
    seed = int(torch.randint(2**62, ())) + axis.group.rank
    is_host = device.type == "cpu"
    with torch.random.fork_rng([] if is_host else [device], device_type=device.type):
        if is_host:
            torch.default_generator.manual_seed(seed)
        else:
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed)
        yield


RULES: dict[str, Rule] = {"scaled_dot_product_attention": attention}
