"""What a split model does around each call: it compares the ranks, and gathers its outputs."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tpkit.agreement import named_values, random_states, require_same
from tpkit.errors import UnsupportedError
from tpkit.group import Group
from tpkit.hooks import gather, wrap_forward
from tpkit.sharded import Axis


class Guard:
    """Guards a model, and its parts that are called directly, as an encoder is by `generate`."""

    def __init__(self, model: nn.Module, group: Group, tp: Axis | None) -> None:
        self._model, self._group, self._tp = model, group, tp
        self._is_running = False
        self._parameter_count = 0

    def compare_weights(self) -> None:
        """Raises `MismatchError` if the ranks' undivided parameters or their buffers differ."""
        parameters = list(self._model.named_parameters())
        if len(parameters) != self._parameter_count:
            hint = "load the same checkpoint, or set the same seed before building the model"
            tensors = [*parameters, *self._model.named_buffers()]
            require_same(self._group, "the model's weights", tensors, hint)
            self._parameter_count = len(parameters)

    def install(self) -> None:
        model: Any = self._model
        encoder = model.get_encoder() if hasattr(model, "get_encoder") else model
        for module in dict.fromkeys([model, getattr(model, "base_model", model), encoder]):
            if isinstance(module, nn.Module):
                wrap_forward(module, _run, self, module is model)

    def run(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_running:
            return forward(*args, **kwargs)
        name = type(self._model).__name__
        if self._tp and DistributedDataParallel._get_active_ddp_module() is not None:
            raise UnsupportedError(
                "DistributedDataParallel cannot sum the gradients of tp's shares"
            )
        if torch.is_grad_enabled():
            self.compare_weights()  # An adapter may have been added.
        inputs = list(named_values({"args": args, **dict(sorted(kwargs.items()))}))
        hint = "every rank must pass the same whole inputs"
        require_same(self._group, f"a call of {name}", inputs, hint)

        devices = (x.device for _, x in inputs if isinstance(x, torch.Tensor))
        device = next(devices, torch.device("cpu"))
        before = random_states(device)
        self._set_running(True)
        try:
            outputs = gather(forward(*args, **kwargs))
        finally:
            self._set_running(False)
        after = random_states(device)
        if drawn := [("the generator's state", a) for a, b in zip(after, before) if not a.equal(b)]:
            hint = "give torch.manual_seed the same seed on every rank"
            require_same(self._group, f"the random numbers of {name}", drawn, hint)
        return outputs

    def _set_running(self, is_running: bool) -> None:
        self._is_running = is_running
        if self._tp:
            self._tp.last_input = (None, 0, None) if is_running else None


def _run(forward: Any, guard: Guard, is_model: bool, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return guard.run(forward, args, kwargs)
    if not is_model:
        return forward(*args, **kwargs)
    with _TuplesAsLists():
        return gather(forward(*args, **kwargs))


class _TuplesAsLists(torch.overrides.TorchFunctionMode):
    """`torch.compile` sees sharded tensors in `cat([a, b])`, but not in `cat((a, b))`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.cat, torch.concat, torch.stack) and args:
            args = (list(args[0]), *args[1:])
        return func(*args, **kwargs or {})
