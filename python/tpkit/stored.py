"""A safetensors checkpoint, from which a rank reads its shares."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch

from tpkit.errors import UnsupportedError
from tpkit.partitions import Ranges
from tpkit.sharded import Sharded

# The pages of a file count as a rank's memory until it is closed, so it is reopened this often.
_CHUNK_ELEMENTS = 2 << 20
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _rows_at_once(shape: Sequence[int]) -> int:
    return max(_CHUNK_ELEMENTS // max(math.prod(shape[1:]), 1), 1)


class StoredTensors:
    """The tensors of a checkpoint: a file, a folder with an index, or a folder of one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        self.types: dict[str, str] = {}
        for file in self._files(path):
            with self._open(file) as opened:
                for key in opened.keys():  # noqa: SIM118
                    part = opened.get_slice(key)
                    self.files[key] = file
                    self.shapes[key], self.types[key] = part.get_shape(), part.get_dtype()

    @staticmethod
    def _files(path: Path) -> Iterable[Path]:
        if not path.is_dir():
            return [path]
        for stem in ("model", "diffusion_pytorch_model"):
            if (single := path / f"{stem}.safetensors").exists():
                return [single]
            if (index := path / f"{stem}.safetensors.index.json").exists():
                names = json.loads(index.read_bytes())["weight_map"].values()
                return [path / name for name in sorted(set(names))]
        raise FileNotFoundError(f"{path} has no model.safetensors, and no index of such files")

    @staticmethod
    def _open(file: Path) -> Any:
        try:
            return safetensors.safe_open(file, "pt")
        except safetensors.SafetensorError as error:
            raise ValueError(f"cannot read {file}: {error}") from None

    def require_fit(self, key: str, target: Any) -> None:
        if self.shapes[key] != list(target.shape):
            raise ValueError(f"{key} has shape {self.shapes[key]}, expected {list(target.shape)}")
        if target.is_floating_point() and self.types[key] not in _FLOATS:
            raise UnsupportedError(f"{key} is quantised, as {self.types[key]}")

    def are_equal(self, key: str, other: str) -> bool:
        shape = self.shapes[key]
        if shape != self.shapes[other] or not shape:
            return shape == self.shapes[other]
        rows = _rows_at_once(shape)
        for start in range(0, shape[0], rows):
            chunk = slice(start, min(start + rows, shape[0]))
            with self._open(self.files[key]) as first, self._open(self.files[other]) as second:
                if not first.get_slice(key)[chunk].equal(second.get_slice(other)[chunk]):
                    return False
        return True

    def float_type(self) -> torch.dtype | None:
        """The type of the first tensor of floats."""
        return next((_FLOATS[kind] for kind in self.types.values() if kind in _FLOATS), None)

    def read_into(self, key: str, target: Any) -> None:
        if target.ndim == 0:
            with self._open(self.files[key]) as opened:
                target.copy_(opened.get_tensor(key))
            return
        shape, dim, local = target.shape, 0, target
        ranges: Ranges = ((0, len(target)),)
        if isinstance(target, Sharded):
            dim, local = target.cut.dim % len(shape), target.local
            ranges = target.cut.shares[target.axis.group.rank]
        rows = _rows_at_once(shape)
        pieces = local.split([stop - start for start, stop in ranges], dim) if ranges else ()
        for (start, stop), piece in zip(ranges, pieces):
            index = [slice(0, len(piece)), *[slice(None)] * (len(shape) - 1)]
            index[dim] = slice(start, stop)
            for done in range(0, len(piece), rows):
                chunk = piece[done : done + rows]
                first = index[0].start + done
                with self._open(self.files[key]) as opened:
                    chunk.copy_(
                        opened.get_slice(key)[(slice(first, first + len(chunk)), *index[1:])]
                    )
