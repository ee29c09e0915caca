"""Cutting an NVFP4 linear for tensor parallelism, without requantising it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from tpkit import _native
from tpkit.moves import take
from tpkit.partitions import Range


@dataclasses.dataclass(frozen=True, kw_only=True)
class Nvfp4LinearTensors:
    """The tensors of an NVFP4 linear, as a checkpoint names them."""

    weight: torch.Tensor
    """uint8 [out_features, in_features / 2]: two codes in each byte."""
    weight_scale: torch.Tensor
    """float8_e4m3fn [out_features, in_features / 16], row-major."""
    weight_scale_2: torch.Tensor
    """The scale of the whole weight."""
    bias: torch.Tensor | None = None
    pre_quant_scale: torch.Tensor | None = None
    """[in_features]. Multiplies the input."""
    full_precision_matrix_mult: bool = True
    in_features: int
    out_features: int


class Nvfp4Linear(torch.nn.Module):
    """Holds `Nvfp4LinearTensors` as buffers of the same names, for an NVFP4 kernel to multiply."""

    weight: torch.Tensor
    weight_scale: torch.Tensor
    weight_scale_2: torch.Tensor
    bias: torch.Tensor | None
    pre_quant_scale: torch.Tensor | None

    def __init__(self, tensors: Nvfp4LinearTensors) -> None:
        super().__init__()
        self.in_features, self.out_features = tensors.in_features, tensors.out_features
        self.full_precision_matrix_mult = tensors.full_precision_matrix_mult
        for name in ("weight", "weight_scale", "weight_scale_2", "bias", "pre_quant_scale"):
            self.register_buffer(name, getattr(tensors, name))
        for name, size in (
            ("weight", self.out_features),
            ("bias", self.out_features),
            ("pre_quant_scale", self.in_features),
        ):
            tensor = getattr(tensors, name)
            if tensor is not None and tensor.shape[:1] != (size,):
                raise ValueError(f"{name} has shape {list(tensor.shape)}, expected [{size}, ...]")

    @property
    def tensors(self) -> Nvfp4LinearTensors:
        """The linear's tensors and sizes."""
        fields = dataclasses.fields(Nvfp4LinearTensors)
        return Nvfp4LinearTensors(**{field.name: getattr(self, field.name) for field in fields})


def select_nvfp4_outputs(linear: Nvfp4Linear, ranges: Sequence[Range]) -> Nvfp4Linear:
    """The linear that gives the outputs in `ranges`, in that order."""
    packed = _native.select_nvfp4_outputs(_on_host(linear), ranges)
    bias = None if linear.bias is None else take(linear.bias, 0, tuple(ranges)).clone()
    return _with(linear, packed, bias=bias, out_features=sum(_native.range_lengths(ranges)))


def slice_nvfp4_inputs(
    linear: Nvfp4Linear, start: int, stop: int
) -> tuple[Nvfp4Linear, torch.Tensor | None]:
    """The linear over the inputs [start, stop), and the bias, to add once after the ranks' sum."""
    packed = _native.slice_nvfp4_inputs(_on_host(linear), start, stop)
    scale = None if linear.pre_quant_scale is None else linear.pre_quant_scale[start:stop].clone()
    part = _with(linear, packed, bias=None, pre_quant_scale=scale, in_features=stop - start)
    return part, linear.bias


def _on_host(linear: Nvfp4Linear) -> tuple[Any, Any, int]:
    codes, scales = (to_dlpack(x.cpu().contiguous()) for x in (linear.weight, linear.weight_scale))
    return codes, scales, linear.in_features


def _with(linear: Nvfp4Linear, packed: tuple[Any, Any], **changes: Any) -> Nvfp4Linear:
    # Copied, so that a share does not keep the whole weight alive.
    codes, scales = (
        torch.from_dlpack(x).to(linear.weight.device, copy=True).contiguous() for x in packed
    )
    return Nvfp4Linear(
        dataclasses.replace(linear.tensors, weight=codes, weight_scale=scales, **changes)
    )
