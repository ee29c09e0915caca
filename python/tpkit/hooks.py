"""What a split model does on the way into and out of its modules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils._pytree import tree_leaves, tree_map

from tpkit.cuts import Tokens
from tpkit.sharded import Axis, Sharded
from tpkit.sharded.gathering import GatheredView
from tpkit.sharded.layouts import common, is_tensor, part, sharded_copy, whole
from tpkit.sharded.tensor import wrap
from tpkit.shares import Split, held_by

Tree = TypeVar("Tree")


def gather(tree: Tree) -> Tree:
    """`tree` with each sharded tensor in it made a plain, whole one. All ranks must call it."""
    if not any([isinstance(x, (Sharded, GatheredView)) for x in tree_leaves(tree)]):
        return tree
    gathered: Tree = tree_map(_plain, tree)
    return gathered


def _plain(x: Any) -> Any:
    if isinstance(x, GatheredView):
        return x.plain()
    return _plain(whole(x, x.axis)) if isinstance(x, Sharded) else x


def gather_output(module: nn.Module) -> None:
    module.register_forward_hook(lambda _module, _args, output: gather(output))


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *bound: Any) -> None:
    """Not a hook, since PEFT calls `forward` itself. A partial, so that it can be deep-copied."""
    forward = module.forward
    module.forward = functools.update_wrapper(functools.partial(wrapper, forward, *bound), forward)


def split_tokens(module: nn.Module, axis: Axis, tokens: Tokens) -> None:
    """Makes `module` divide the `tokens` of its inputs along `axis`."""
    names = list(inspect.signature(module.forward).parameters)
    places = {name: names.index(name) for name in tokens.arguments or names[:1]}
    wrap_forward(module, _run_on_tokens, axis, places, tokens.dim)


def _run_on_tokens(
    forward: Any, axis: Axis, places: dict[str, int], dim: int | None, /, *args: Any, **kwargs: Any
) -> Any:
    listed = list(args)
    for name, place in places.items():
        if place < len(listed):
            listed[place] = _divided(listed[place], axis, dim)
        elif name in kwargs:
            kwargs[name] = _divided(kwargs[name], axis, dim)
    return forward(*listed, **kwargs)


def _divided(x: Any, axis: Axis, dim: int | None) -> Any:
    if isinstance(x, Sharded) or not is_tensor(x) or x.ndim < 2:
        return x
    if dim is None:
        sizes = list(x.shape[:-1])
        dim = 1 if x.ndim == 3 else sizes.index(max(sizes))
    cut = axis.split(dim % x.ndim - x.ndim, x.shape[dim])
    return sharded_copy(x, axis, cut)


def route_alike(experts: nn.Module, axis: Axis) -> None:
    """Gives all ranks the first rank's choice of experts. Unlike devices may break a near tie
    differently, and the ranks would then add up the terms of different tokens."""
    wrap_forward(experts, _run_on_first_choices, axis)


def _run_on_first_choices(forward: Any, axis: Axis, /, *args: Any, **kwargs: Any) -> Any:
    def of_first_rank(x: Any) -> Any:
        if not is_tensor(x) or x.is_floating_point() or x.ndim == 0:
            return x
        size = x.shape[-1]
        cut = Split(-1, size, held_by(0, size, axis.group.size))
        return whole(wrap(part(x, axis, cut), axis, cut), axis)

    named = {key: of_first_rank(x) for key, x in kwargs.items()}
    return forward(*[of_first_rank(x) for x in args], **named)


def keep_tokens_local(experts: nn.Module, axis: Axis) -> None:
    """Makes transformers' experts work on a rank's own tokens. They sort their tokens by expert,
    for which the tokens would otherwise be gathered."""
    wrap_forward(experts, _run_experts, experts, axis)


def _run_experts(forward: Any, experts: nn.Module, axis: Axis, /, *args: Any, **kwargs: Any) -> Any:
    tokens = args[0] if len(args) == 3 and not kwargs else None
    has_others = is_parametrized(experts) or len(list(experts.parameters())) > len(
        experts._parameters
    )
    if tokens is None or not axis.holds(tokens) or tokens.cut.dim != -2 or has_others:
        return forward(*args, **kwargs)
    if any([x.ndim != 2 for x in args]) or not all(tokens.cut.shares):
        return forward(*args)
    own = dict(experts._parameters)
    experts._parameters.update({name: common(weight, axis) for name, weight in own.items()})
    try:
        return wrap(forward(*[part(x, axis, tokens.cut) for x in args]), axis, tokens.cut)
    finally:
        experts._parameters.update(own)
