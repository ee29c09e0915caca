"""The entries of a plan, and the shares of a weight that each stands for."""

from collections.abc import Mapping
from dataclasses import dataclass

from tpkit import _native
from tpkit.shares import Shares, joined, one_each, scaled


@dataclass(frozen=True)
class Heads:
    """A segment of `count` attention heads. KV heads name the `queries` heads that read them."""

    count: int
    queries: int | None = None
    width: int = 1
    """A head's size, in proportion to the other segments."""

    @property
    def proportion(self) -> int:
        return self.count * self.width

    def shares(self, size: int, weights: tuple[float, ...]) -> Shares:
        if size % self.count:
            raise ValueError(f"{size} features are not {self.count} heads")
        _, kv_heads = _native.split_heads(self.queries or self.count, self.count, weights)
        return scaled(one_each(kv_heads), size // self.count)


@dataclass(frozen=True)
class Features:
    """A segment that can be cut at any multiple of `alignment`, such as an MLP's features."""

    proportion: int = 1
    """The segment's size, in proportion to the other segments."""
    alignment: int = 1

    def shares(self, size: int, weights: tuple[float, ...]) -> Shares:
        return one_each(_native.split_features(size, weights, self.alignment))


class Segments:
    """A dimension of a weight as segments that lie end to end. A rank gets its share of each.

    With none given, it is plain features. A fused QKV weight has three: `Heads(8)` and then
    `Heads(2, queries=8)` twice.
    """

    def __init__(self, *segments: Heads | Features) -> None:
        self.segments = segments or (Features(),)

    def shares(self, size: int, weights: tuple[float, ...]) -> Shares:
        proportions = [segment.proportion for segment in self.segments]
        if min(proportions) < 1 or any(size * part % sum(proportions) for part in proportions):
            raise ValueError(f"{size} features cannot be divided in the proportions {proportions}")
        sizes = tuple(size * part // sum(proportions) for part in proportions)
        parts = tuple(segment.shares(n, weights) for segment, n in zip(self.segments, sizes))
        return joined(parts, sizes)


class Interleaved(Segments):
    """Two copies of the segments whose features alternate, as gpt-oss's gate and up do."""

    def shares(self, size: int, weights: tuple[float, ...]) -> Shares:
        return scaled(super().shares(size // 2, weights), 2)


class Colwise(Segments):
    """Divides a linear's outputs over tp."""


class Rowwise(Segments):
    """Divides a linear's inputs, or an embedding's vocabulary, over tp."""


@dataclass(frozen=True)
class Tokens:
    """Divides a module's input over sp: the `arguments` by name, or else the first."""

    arguments: tuple[str, ...] = ()
    dim: int | None = None
    """The tokens' dimension. By default 1 of 3 dimensions, or else the longest but the last."""


Plan = Mapping[str, str | Colwise | Rowwise | Tokens]
"""Modules' names, in which `*` stands for one part, and how each is divided. The text "colwise" or
"rowwise" leaves the segments to be worked out from the module."""
