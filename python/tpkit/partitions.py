"""Cutting [0, total) into the ranks' shares. A range is a half-open `(start, stop)`."""

from collections.abc import Sequence

from tpkit import _native

Range = tuple[int, int]
Ranges = tuple[Range, ...]
Segment = tuple[int, int, int]


def balanced_ranges(total: int, parts: int, *, allow_empty: bool = False) -> Ranges:
    """Consecutive ranges whose lengths differ by at most one, the longer ones first."""
    return aligned_balanced_ranges(total, parts, 1, allow_empty=allow_empty)


def aligned_balanced_ranges(
    total: int, parts: int, unit: int, *, allow_empty: bool = False
) -> Ranges:
    """Consecutive ranges of whole units, as even as can be. A short last unit ends the last one."""
    return _native.aligned_balanced_ranges(total, parts, unit, allow_empty)


def weighted_ranges(total: int, weights: Sequence[float], unit: int = 1) -> Ranges:
    """Consecutive ranges of whole units, in proportion to `weights`. Some may be empty."""
    return _native.weighted_ranges(total, weights, unit)


def range_lengths(ranges: Sequence[Range]) -> tuple[int, ...]:
    """The number of indices in each range."""
    return _native.range_lengths(ranges)


def localize_segments(segments: Sequence[Segment], start: int, stop: int) -> list[Segment]:
    """Clips each `(start, stop, tag)` to the tokens [start, stop), and counts it from `start`."""
    return list(_native.localize_segments(segments, start, stop))
