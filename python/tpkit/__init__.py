"""Splits PyTorch models of any shape over any number of ranks, with the one-rank answer."""

from tpkit.checkpoint import empty_weights, full_state_dict, load_checkpoint, load_optimizer_state
from tpkit.collectives import (
    all_gather_along_dim,
    all_reduce,
    all_to_all,
    broadcast,
    reduce_scatter_along_dim,
)
from tpkit.cuts import Colwise, Features, Heads, Plan, Rowwise, Tokens
from tpkit.engine import Engine, EngineStats, Sampling, gguf_metadata
from tpkit.errors import (
    CommError,
    MismatchError,
    ParityError,
    PeerError,
    TimeoutError,
    UnsupportedError,
)
from tpkit.h3 import H3FinalLayer
from tpkit.hooks import gather
from tpkit.nvfp4 import Nvfp4Linear, Nvfp4LinearTensors, select_nvfp4_outputs, slice_nvfp4_inputs
from tpkit.parallel import parallelize
from tpkit.parity import check_parity
from tpkit.partitions import (
    aligned_balanced_ranges,
    balanced_ranges,
    localize_segments,
    range_lengths,
    weighted_ranges,
)
from tpkit.pretrained import from_pretrained, save_pretrained
from tpkit.replies import Reply, Token
from tpkit.sequence_parallel import SequenceParallelContext
from tpkit.sharded import ShardedTensor

__all__ = [
    "Colwise",
    "CommError",
    "Engine",
    "EngineStats",
    "Features",
    "H3FinalLayer",
    "Heads",
    "MismatchError",
    "Nvfp4Linear",
    "Nvfp4LinearTensors",
    "ParityError",
    "PeerError",
    "Plan",
    "Reply",
    "Rowwise",
    "Sampling",
    "SequenceParallelContext",
    "ShardedTensor",
    "TimeoutError",
    "Token",
    "Tokens",
    "UnsupportedError",
    "aligned_balanced_ranges",
    "all_gather_along_dim",
    "all_reduce",
    "all_to_all",
    "balanced_ranges",
    "broadcast",
    "check_parity",
    "empty_weights",
    "from_pretrained",
    "gguf_metadata",
    "full_state_dict",
    "gather",
    "load_checkpoint",
    "load_optimizer_state",
    "localize_segments",
    "parallelize",
    "range_lengths",
    "reduce_scatter_along_dim",
    "save_pretrained",
    "select_nvfp4_outputs",
    "slice_nvfp4_inputs",
    "weighted_ranges",
]
