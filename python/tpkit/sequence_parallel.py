"""Ulysses sequence parallelism, for attention that you write yourself."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from tpkit import _native
from tpkit.group import Group, group_of
from tpkit.moves import Move
from tpkit.partitions import Range, Ranges, weighted_ranges
from tpkit.shares import Split, one_each


@dataclass(frozen=True)
class SequenceParallelContext:
    """A rank holds some tokens with all heads, and during attention all tokens with some heads.

    Nothing is padded, and shares may be empty. All ranks must call the methods that take tensors,
    which pass gradients.
    """

    group: Group
    token_ranges: Ranges
    head_ranges: Ranges
    kv_head_ranges: Ranges
    head_dim: int

    @classmethod
    def create(
        cls,
        sequence: int,
        heads: int,
        head_dim: int,
        group: dist.ProcessGroup | None = None,
        *,
        kv_heads: int | None = None,
        shares: Sequence[float] | None = None,
    ) -> "SequenceParallelContext":
        """Divides `sequence` tokens and the heads over the ranks, in proportion to `shares`."""
        ranks = group_of(group)
        weights = [1.0] * ranks.size if shares is None else shares
        if len(weights) != ranks.size:
            raise ValueError(f"{len(weights)} shares were given for {ranks.size} ranks")
        if head_dim < 1:
            raise ValueError(f"head_dim must be positive, got {head_dim}")
        query, kv = _native.split_heads(heads, heads if kv_heads is None else kv_heads, weights)
        return cls(ranks, weighted_ranges(sequence, weights), query, kv, head_dim)

    @property
    def local_token_range(self) -> Range:
        """The tokens that this rank holds outside attention."""
        return self.token_ranges[self.group.rank]

    @property
    def local_head_range(self) -> Range:
        """The query heads that this rank holds during attention."""
        return self.head_ranges[self.group.rank]

    @property
    def local_kv_head_range(self) -> Range:
        """The KV heads that those query heads read."""
        return self.kv_head_ranges[self.group.rank]

    @property
    def local_head_count(self) -> int:
        """The size of `local_head_range`, which may be zero."""
        return self.local_head_range[1] - self.local_head_range[0]

    def seq_to_heads(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """[batch, own tokens, heads, head_dim] -> [batch, tokens, own heads, head_dim]"""
        tokens = _split(-3, self.token_ranges)
        queries = Move("seq_to_heads", self.group, tokens, _split(-2, self.head_ranges))
        keys = Move("seq_to_heads", self.group, tokens, _split(-2, self.kv_head_ranges))
        for x, ranges in (
            (q, self.head_ranges),
            (k, self.kv_head_ranges),
            (v, self.kv_head_ranges),
        ):
            self._require_heads(x, ranges[-1][1])
        return queries(q), keys(k), keys(v)

    def heads_to_seq(self, x: torch.Tensor) -> torch.Tensor:
        """[batch, tokens, own heads, head_dim] -> [batch, own tokens, heads, head_dim].

        A batch of one is dropped from the result.
        """
        self._require_heads(x, self.local_head_count)
        heads, tokens = _split(-2, self.head_ranges), _split(-3, self.token_ranges)
        self._require_tokens("heads_to_seq", x, -3)
        moved = Move("heads_to_seq", self.group, heads, tokens)(x)
        return moved.squeeze(0) if x.ndim == 4 else moved

    def all_gather_rows(self, x: torch.Tensor) -> torch.Tensor:
        """[..., own tokens, width] -> [..., tokens, width]"""
        return Move("all_gather_rows", self.group, _split(-2, self.token_ranges), None)(x)

    def reduce_scatter_rows(self, x: torch.Tensor) -> torch.Tensor:
        """[..., tokens, width] on every rank -> [..., own tokens, width] of their sum."""
        self._require_tokens("reduce_scatter_rows", x, -2)
        return Move("reduce_scatter_rows", self.group, None, _split(-2, self.token_ranges))(x)

    def _require_heads(self, x: torch.Tensor, heads: int) -> None:
        if x.ndim < 3 or x.shape[-2:] != (heads, self.head_dim):
            raise ValueError(
                f"expected [..., tokens, {heads}, {self.head_dim}], got shape {list(x.shape)}"
            )

    def _require_tokens(self, name: str, x: torch.Tensor, dim: int) -> None:
        tokens = self.token_ranges[-1][1]
        if x.ndim < -dim or x.shape[dim] != tokens:
            raise ValueError(f"{name} needs all {tokens} tokens, got shape {list(x.shape)}")


def _split(dim: int, ranges: Ranges) -> Split:
    return Split(dim, ranges[-1][1], one_each(ranges))
