"""`parallelize`: divides a model's weights and tokens over the ranks."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from tpkit import _native, hooks, plans
from tpkit.agreement import seed_alike
from tpkit.cuts import Plan, Rowwise, Segments, Tokens
from tpkit.errors import UnsupportedError
from tpkit.group import Group, group_of, link_of
from tpkit.guard import Guard
from tpkit.moves import take
from tpkit.sharded import Axis, Sharded
from tpkit.sharded.tensor import shard_in_place
from tpkit.shares import Split

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    tp: int | None = None,
    sp: int | None = None,
    shares: Sequence[float] | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    plan: Plan | None = None,
) -> Model:
    """Splits `model` over the ranks of `group`, in place, and returns it. All ranks must call it.

    Afterwards every rank passes the whole inputs and gets the whole outputs. If every rank computes
    the same loss, `backward` and an optimiser's step give the one-rank update.

    Args:
        tp: Over how many ranks the weights are divided. If neither size is given, over all.
        sp: Over how many ranks the tokens are divided. `tp * sp` is the group's size.
        shares: One weight for each rank, such as its speed. By default all are equal.
        plan: How to divide a model of your own; see `Plan`. An axis that it has no entry for uses
            the plan that the model's library ships, and the usual names of modules.

    Raises:
        UnsupportedError: The model cannot be split. It is left as it was.
        MismatchError: The ranks' arguments or weights differ.
    """
    ranks = group_of(group)
    weights = [] if shares is None else [float(share) for share in shares]
    link_of(ranks).agree(f"parallelize({type(model).__name__}, tp={tp}, sp={sp})", repr(weights))
    tp_axis, sp_axis = mesh_axes(ranks, tp, sp, weights)
    inner: Any = model
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner  # PEFT's wrapper.
    _require_supported(inner, plan or {})

    of_tokens = {key: style for key, style in (plan or {}).items() if isinstance(style, Tokens)}
    of_weights = {key: style for key, style in (plan or {}).items() if key not in of_tokens}
    linears = plans.TensorPlan(inner, of_weights) if tp_axis else None
    cuts = _weight_cuts(inner, linears, tp_axis, not of_weights) if linears and tp_axis else {}
    entries = plans.token_plan(inner, of_tokens) if sp_axis else {}
    for axis, name, found in ((tp_axis, "tp", cuts), (sp_axis, "sp", entries)):
        if axis and not found:
            raise UnsupportedError(
                f"{type(inner).__name__} ships no plan for {name}, and its modules do not have the "
                "usual names; pass plan="
            )
    link_of(ranks).agree("parallelize with a plan", repr([*cuts.values(), entries]))
    guard = Guard(inner, ranks, tp_axis)
    guard.compare_weights()

    seed_alike(ranks)
    if linears and tp_axis:
        for parameter, cut in cuts.items():
            share = take(parameter.detach(), cut.dim, cut.shares[tp_axis.group.rank])
            shard_in_place(
                parameter, share.clone(memory_format=torch.contiguous_format), tp_axis, cut
            )
        for name in linears.gathered:
            hooks.gather_output(inner.get_submodule(name))
        for experts in plans.experts_of(inner).values():
            hooks.route_alike(experts, tp_axis)
    if sp_axis:
        for name, tokens in entries.items():
            hooks.split_tokens(inner.get_submodule(name), sp_axis, tokens)
        for experts in plans.experts_of(inner).values():
            if hasattr(experts, "is_transposed"):  # Those that follow transformers' interface.
                hooks.keep_tokens_local(experts, sp_axis)
    if (head := plans.embedding_of(inner, "output")) is not None:
        hooks.gather_output(head)  # Once, for both the loss and the logits that are returned.
    guard.install()
    inner._tpkit_is_split = True
    return model


def mesh_axes(
    ranks: Group, tp: int | None, sp: int | None, shares: list[float]
) -> tuple[Axis | None, Axis | None]:
    """The tp and sp axes of this rank. One of size 1 is None."""
    if tp is None:
        tp = ranks.size if sp is None else 1
    sizes = (tp, 1 if sp is None else sp)
    if min(sizes) < 1 or sizes[0] * sizes[1] != ranks.size:
        raise ValueError(
            f"tp={sizes[0]} and sp={sizes[1]} do not make the group's {ranks.size} ranks"
        )

    def axis(name: str, inner: Axis | None) -> Axis | None:
        groups, weights = _native.mesh_axis(*sizes, shares, name)
        if len(weights) == 1:
            return None
        return Axis(link_of(ranks).subgroup(groups), weights, inner.group if inner else None)

    sp_axis = axis("sp", None)
    return axis("tp", sp_axis), sp_axis


def _require_supported(model: Any, plan: Plan) -> None:
    kind = type(model).__name__
    for pattern in plan:
        if not plans.matches(model, pattern):
            raise UnsupportedError(f"the plan's entry {pattern!r} matches no module of {kind}")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, Sharded) or type(parameter).__name__ == "DTensor":
            raise UnsupportedError(f"{name} is divided over ranks already")
    for name, module in model.named_modules():
        if getattr(module, "_tpkit_is_split", False) or getattr(module, "_parallel_config", None):
            raise UnsupportedError(f"{name or kind} is split already")
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise UnsupportedError(f"{name or kind} is offloaded, so its weights cannot be read")
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedError(f"{name or kind} is TorchScript, which tpkit cannot see into")
        config = getattr(getattr(module, "config", None), "__dict__", {})
        attention = config.get("_attn_implementation_internal")
        if attention not in (None, "sdpa", "eager"):
            raise UnsupportedError(
                f'{kind} uses attn_implementation="{attention}"; load it with "sdpa" or "eager"'
            )


def _weight_cuts(
    model: nn.Module, linears: plans.TensorPlan, axis: Axis, with_experts: bool
) -> dict[Any, Split]:
    """Each parameter that tp divides, and its cut. A tied one keeps the first."""
    wanted: list[tuple[str, Any, int, Segments]] = []
    for name, segments in linears.cuts.items():
        module = plans.weighted(model.get_submodule(name))
        is_rowwise = isinstance(segments, Rowwise)
        wanted.append((name, module.weight, plans.feature_dims(module)[is_rowwise], segments))
        if not is_rowwise and getattr(module, "bias", None) is not None:
            wanted.append((name, module.bias, -1, segments))
    for name, experts in plans.experts_of(model).items() if with_experts else ():
        for key, (dim, segments) in plans.expert_cuts(experts).items():
            wanted.append((f"{name}.{key}", getattr(experts, key), dim, segments))

    cuts: dict[Any, Split] = {}
    distinct: dict[Split, Split] = {}  # Layers with the same cut objects share their replays.
    for name, parameter, dim, segments in wanted:
        if (
            type(parameter) is not nn.Parameter
            or not parameter.is_floating_point()
            or parameter.itemsize < 2
        ):
            raise UnsupportedError(
                f"tp cannot divide {name}, whose weight is quantised or computed "
                f"({type(parameter).__name__} of {parameter.dtype})"
            )
        size = parameter.shape[dim]
        try:
            cut = Split(dim, size, segments.shares(size, axis.weights))
        except ValueError as error:
            raise UnsupportedError(f"the plan does not fit {name}: {error}") from None
        cuts.setdefault(parameter, distinct.setdefault(cut, cut))
    return cuts
