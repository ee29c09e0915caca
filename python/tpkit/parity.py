"""Checks a split model against the same model on one rank."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from tpkit.agreement import named_values
from tpkit.errors import ParityError
from tpkit.group import group_of, link_of
from tpkit.hooks import gather
from tpkit.parallel import parallelize

Results = dict[str, torch.Tensor]


def check_parity(
    model: nn.Module | Callable[[], nn.Module],
    inputs: Mapping[str, Any] | Sequence[Any] | torch.Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str = "cpu",
    backward: bool = True,
    tolerance: float | None = None,
    split: Callable[..., nn.Module] = parallelize,
    **options: Any,
) -> float:
    """Runs `model` whole on the host and then split on `device`, and compares the results.

    All ranks must call it. Rank 0 prints the rank count, the output's shape and the largest
    differences. Dropout is turned off.

    Args:
        model: A model on the host, which is left as it is, or a function that builds one. The
            function is called under one seed on all ranks.
        inputs: The model's keyword arguments, its positional ones, or its one tensor.
        backward: Whether to compare the parameters' gradients too, of a random loss.
        tolerance: Each element may differ by `tolerance * (1 + abs(expected))`. For a gradient, its
            largest element takes the place of the 1. By default 1e-4, or 2e-2 in 16 bits.
        split: What splits the model. It is called as `split(model, group=group, **options)`.

    Returns:
        The largest difference on this rank, as a multiple of what `tolerance` multiplies.

    Raises:
        ParityError: On every rank, if any rank's shapes differ, or its values are not finite or
            not close.
    """
    ranks = group_of(group)
    if isinstance(model, nn.Module):
        built = copy.deepcopy(model)
    else:
        torch.manual_seed(0)
        built = model()
    if tolerance is None:
        is_narrow = any(p.is_floating_point() and p.itemsize < 4 for p in built.parameters())
        tolerance = 2e-2 if is_narrow else 1e-4
    expected = _run(built.eval(), inputs, "cpu", backward)
    found = _run(split(built, group=group, **options).to(device), inputs, device, backward)

    failure, absolute, relative, worst = _compare(found, expected, tolerance)
    link = link_of(ranks)
    failed = [
        link.members[r]
        for r, bad in enumerate(link.agree("check_parity", "", bool(failure)))
        if bad
    ]
    if ranks.rank == 0:
        print(
            f"{ranks.size} ranks, output {list(next(iter(expected.values())).shape)}: largest "
            f"difference {absolute:.2e} absolute, {relative:.2e} relative"
        )
    if failed:
        raise ParityError(f"parity fails on ranks {failed}" + (f": {failure}" if failure else ""))
    return worst


def _run(model: nn.Module, inputs: Any, device: torch.device | str, backward: bool) -> Results:
    """The model's outputs of floats and its gradients, on the host."""
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), inputs)
    inputs = [inputs] if isinstance(inputs, torch.Tensor) else inputs
    with torch.set_grad_enabled(backward):
        outputs = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    results = {
        name: x
        for name, x in named_values(outputs, "output")
        if torch.is_tensor(x) and x.is_floating_point()
    }
    if not results:
        raise ValueError(f"{type(model).__name__} returned no tensor of floats to compare")
    generator = torch.Generator().manual_seed(0)
    terms = [
        (x * torch.randn(x.shape, generator=generator).to(x)).sum() / max(x.numel(), 1) ** 0.5
        for x in results.values()
        if x.requires_grad
    ]
    if terms:
        model.zero_grad()
        torch.autograd.backward(terms)
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                results["the gradient of " + name] = gather(parameter.grad)
        model.zero_grad()
    return {name: x.detach().cpu() for name, x in results.items()}


def _compare(
    found: Results, expected: Results, tolerance: float
) -> tuple[str, float, float, float]:
    """The first failure, if any; the largest absolute, relative and scaled differences."""
    failures = [f"{name} is on one side only" for name in sorted(found.keys() ^ expected.keys())]
    absolute = relative = worst = 0.0
    # A gradient that should be zero is rounding noise, so it is measured against the others.
    peaks = [
        float(x.abs().max()) for name, x in expected.items() if "gradient" in name and x.numel()
    ]
    least_scale = min(1.0, max([1e-30, *peaks]) / 10)
    for name in (name for name in expected if name in found):
        got, want = found[name].double(), expected[name].double()
        if got.shape != want.shape:
            failures.append(f"{name} has shape {list(got.shape)}, expected {list(want.shape)}")
        elif not (got.isfinite().all() and want.isfinite().all()):
            failures.append(f"{name} is not finite")
        elif want.numel():
            difference, largest = (got - want).abs(), float(want.abs().max())
            floor = 1.0 if name.startswith("output") else max(least_scale, largest)
            scaled = float((difference / (floor + want.abs())).max())
            absolute, worst = max(absolute, float(difference.max())), max(worst, scaled)
            relative = max(relative, float(difference.max()) / max(largest, tolerance))
            if scaled > tolerance:
                failures.append(f"{name} differs by up to {float(difference.max()):.2e}")
    return failures[0] if failures else "", absolute, relative, worst
