"""What tpkit raises, besides `ValueError` for a bad argument."""

from tpkit._native import CommError, MismatchError, PeerError, TimeoutError

__all__ = [
    "CommError",
    "MismatchError",
    "ParityError",
    "PeerError",
    "TimeoutError",
    "UnsupportedError",
]


class UnsupportedError(ValueError):
    """A model or a call that tpkit cannot split. The message names it."""


class ParityError(AssertionError):
    """A split model's results differ from those of one rank."""
