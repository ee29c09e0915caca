"""The sharded tensor's classes: what it holds, and what it answers without communicating."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from tpkit.errors import UnsupportedError
from tpkit.group import Group
from tpkit.moves import Move
from tpkit.shares import Split, has_copies, proportional


class Axis:
    """The ranks that divide a tensor, and each one's weight.

    A tensor can be divided along two axes. Its share along the outer one, tp, is then itself a
    sharded tensor along the `inner` one, sp.
    """

    def __init__(self, group: Group, weights: tuple[float, ...], inner: Group | None) -> None:
        self.group, self.weights, self.inner = group, weights, inner
        # While a model runs: a linear's input, its version, and its `common` view. Else None.
        self.last_input: tuple[Any, int, Any] | None = None

    def split(self, dim: int, size: int) -> Split:
        """Consecutive shares of a dimension, in proportion to the ranks' weights."""
        return Split(dim, size, proportional(size, self.weights))

    def holds(self, x: object) -> bool:
        """Whether `x` is divided along this axis."""
        return isinstance(x, Sharded) and x.axis.group == self.group

    def __deepcopy__(self, memo: object) -> "Axis":
        return self


class Sharded:
    """A tensor of which this rank holds `local`: its share of one dimension, by `cut`."""

    local: Any
    axis: Axis
    cut: Split
    shape = torch.Size()  # The whole tensor's.
    made_in_function = False  # In the `forward` of a `torch.autograd.Function`.

    def to_local(self) -> torch.Tensor:
        """The elements that this rank holds, as a plain tensor that shares their memory."""
        local: torch.Tensor = (
            self.local.to_local() if isinstance(self.local, Sharded) else self.local
        )
        return local

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel() * int(self.local.itemsize)

    def __len__(self) -> int:
        return self.shape[0]

    def stride(self, dim: int | None = None) -> Any:
        shape = self.shape
        strides = tuple([math.prod(shape[after:]) for after in range(1, len(shape) + 1)])
        return strides if dim is None else strides[dim]

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        """The same on all ranks, whatever their shares' strides, so that all take one branch."""
        return memory_format == torch.contiguous_format

    @property
    def data(self) -> Any:
        return wrap(self.local.data, self.axis, self.cut)

    @data.setter
    def data(self, value: Any) -> None:
        self.local.data = self._part_of(value)
        self.match_shell()

    def match_shell(self) -> None:
        """Gives the shell the share's device and type, by which optimisers' C++ groups weights."""
        with torch._C.DisableTorchFunctionSubclass():
            shell = (vars(torch._C.TensorBase)[name].__get__(self) for name in ("device", "dtype"))
            if tuple(shell) != (self.local.device, self.local.dtype):
                fresh = new_shell(device=self.local.device, dtype=self.local.dtype)
                torch._C._swap_tensor_impl(self, fresh)  # type: ignore[arg-type]
            # A gradient for the shell, from a function that tpkit did not see, is then an error.
            torch.Tensor.requires_grad_(self, self.requires_grad and self.local.is_leaf)  # type: ignore[arg-type]

    @property
    def grad(self) -> Any:
        gradient = self.local.grad
        return None if gradient is None else wrap(gradient, self.axis, self.cut)

    @grad.setter
    def grad(self, value: Any) -> None:
        self.local.grad = None if value is None else self._part_of(value)

    @property
    def requires_grad(self) -> bool:
        return bool(self.local.requires_grad)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.local.requires_grad_(requires_grad)
        if not self.local.is_leaf or not isinstance(self, torch.Tensor):
            return self
        self.match_shell()
        if requires_grad and has_copies(self.cut.shares) and not self.local._backward_hooks:
            # Each copy of a KV head's weights gets the whole gradient, and so the same update.
            summing = Move("the sum over copies of a weight", self.axis.group, self.cut, self.cut)
            self.local.register_hook(
                lambda gradient: gradient if gradient is None else summing(gradient)
            )
        return self

    def require_whole_gradient(self, name: str) -> None:
        if not self.local.is_leaf and has_copies(self.cut.shares):
            raise UnsupportedError(f"{name} for keys or values, whose heads two ranks hold")

    def retain_grad(self) -> None:
        self.require_whole_gradient("retain_grad")
        self.local.retain_grad()

    def register_hook(self, hook: Callable[[Any], Any]) -> Any:
        self.require_whole_gradient("register_hook")
        axis, cut = self.axis, self.cut
        template = wrap(self.local.new_empty(()).expand(self.local.shape), axis, cut)

        def on_share(gradient: Any) -> Any:
            changed = hook(wrap(gradient, axis, cut))
            return None if changed is None else template._part_of(changed)

        return self.local.register_hook(on_share)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], None]) -> Any:
        return self.local.register_post_accumulate_grad_hook(lambda _: hook(self))

    def _part_of(self, value: Any) -> Any:
        from tpkit.sharded.layouts import part  # It builds on this module.

        if value.shape != self.shape:
            raise UnsupportedError(
                f"a sharded tensor cannot take the shape {list(value.shape)}; "
                "resize it before the split"
            )
        with torch.no_grad():
            mine = part(value, self.axis, self.cut)
        return mine if self.axis.holds(value) else mine.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        local = copy.deepcopy(self.local, memo)
        twin = wrap(local, self.axis, self.cut).requires_grad_(local.requires_grad)
        twin._is_param = isinstance(self, torch.nn.Parameter)
        return twin

    def __repr__(self) -> str:  # It must not communicate, since one rank may print alone.
        share = self.cut.shares[self.axis.group.rank]
        return f"ShardedTensor({list(self.shape)}, dim={self.cut.dim}, own={share}, {self.local})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def _refuse_memory(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            f"the memory of a sharded tensor {list(self.shape)} was asked for, but no rank has all "
            "of it; save with tpkit.save_pretrained or tpkit.full_state_dict, and give a kernel "
            "tpkit.gather(tensor)"
        )

    data_ptr = untyped_storage = storage = as_strided = __dlpack__ = __reduce_ex__ = _refuse_memory
    nelement = numel
    __hash__ = object.__hash__


def _ask_local(name: str) -> property:
    return property(lambda self: getattr(self.local, name))


for _name in (
    *("dtype", "device", "layout", "itemsize", "is_cpu", "is_cuda", "is_meta", "is_sparse"),
    *("is_nested", "is_quantized", "is_leaf", "grad_fn", "retains_grad", "_version"),
    *("dim", "ndimension", "element_size", "is_floating_point", "is_complex", "get_device"),
    *("new_tensor", "is_pinned", "is_inference"),
):
    setattr(Sharded, _name, _ask_local(_name))


class ShardedTensor(Sharded, torch.Tensor):  # type: ignore[misc, override]
    """The `torch.Tensor` that a split model's parameters and activations are.

    It has the whole tensor's shape, and any operation on it gives the whole tensor's result,
    provided that all ranks make the call. `to_local()` is this rank's share. PyTorch's C++ sees
    only its shell: a tensor with no elements.
    """

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise UnsupportedError(
            f"{operator} was reached by a way that tpkit does not see, such as torch.tensor(), "
            "TorchScript or DistributedDataParallel; give it tpkit.gather(tensor)"
        )


class Traced(Sharded):
    """A sharded tensor inside `torch.compile`, which can build an object but no tensor subclass."""


new_shell = functools.partial(torch.Tensor._make_wrapper_subclass, ShardedTensor, (0,))


def is_in_function() -> bool:
    """Whether this is the `forward` of a `torch.autograd.Function`, which turns forward AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def wrap(local: Any, axis: Axis, cut: Split) -> Any:
    """The sharded tensor of which this rank holds `local`."""
    if torch.compiler.is_dynamo_compiling():
        whole: Sharded = Traced()
    else:
        whole = new_shell(device=local.device, dtype=local.dtype)
        if is_in_function():
            whole.made_in_function = True
    shape = list(local.shape)
    shape[cut.dim] = cut.size
    whole.local, whole.axis, whole.cut, whole.shape = local, axis, cut, torch.Size(shape)
    return whole


def shard_in_place(parameter: Any, local: torch.Tensor, axis: Axis, cut: Split) -> None:
    """Turns a parameter into a `ShardedTensor`. Tied weights and optimisers keep seeing it."""
    requires_grad, shape = parameter.requires_grad, parameter.shape
    parameter.grad = None
    parameter.data = parameter.new_empty(0)
    parameter.__class__, parameter._is_param = ShardedTensor, True
    parameter.local, parameter.axis, parameter.cut, parameter.shape = local, axis, cut, shape
    parameter.requires_grad_(requires_grad)
