"""From a model's tensors to its checkpoint's, which transformers may name and cut otherwise."""

from collections.abc import Iterator, Set
from typing import Any

import torch

from tpkit.sharded.layouts import memory_of

State = dict[str, Any]


def as_stored(model: Any, state: State, keys: Set[str]) -> State:
    """Views that cover the tensors of `state`, by their names among a checkpoint's `keys`."""
    missing: list[list[str]] = []
    for views in _candidates(model, {key: x.detach() for key, x in state.items()}):
        missing.append([key for key in views if key not in keys])
        if not missing[-1]:
            return views
    fewest = min(missing, key=len)
    raise ValueError(
        f"the checkpoint lacks {fewest[0]} ({len(fewest)} tensors in all); if the model's "
        "library can load it, do that and then call parallelize"
    )


def _candidates(model: Any, state: State) -> Iterator[State]:
    yield state
    prefix = getattr(model, "base_model_prefix", None)
    if not prefix:
        return
    from transformers.core_model_loading import revert_weight_conversion

    with _KeepViews():
        reverted = revert_weight_conversion(model, state)  # Such as one tensor for each expert.
    memories = {_memory(x) for x in state.values()}
    are_views = all(_memory(x) in memories for x in reverted.values())
    for views in (state, reverted) if are_views else (state,):
        # A base model's checkpoint has no prefix, and a multimodal one's has a longer one.
        for stored in (f"{prefix}.", "", f"{prefix}.language_model."):
            yield {
                stored + key.removeprefix(f"{prefix}.") if key.startswith(f"{prefix}.") else key: x
                for key, x in views.items()
            }


def _memory(x: Any) -> int:
    return int(memory_of(x)._cdata)


class _KeepViews(torch.overrides.TorchFunctionMode):
    """Turns `contiguous` off, so that writing to a conversion's results fills the parameters."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **kwargs or {})
