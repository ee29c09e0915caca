"""A tensor that acts as a whole one while each rank holds only its share.

A model sees whole shapes, so its code needs no change. An operation with a rule runs on the shares.
Any other runs on the gathered tensor, which costs time but gives the same answer.

Gradients follow one convention. A plain tensor is the same on all ranks, and so is its gradient.
A share's gradient is that of its own elements, summed over the ranks if several hold them.
"""

from tpkit.sharded import attention, dispatch, indexing, pointwise, products, reductions, views
from tpkit.sharded.tensor import Axis, Sharded, ShardedTensor

__all__ = ["Axis", "Sharded", "ShardedTensor"]

dispatch.install(
    {
        **attention.RULES,
        **indexing.RULES,
        **pointwise.RULES,
        **products.RULES,
        **reductions.RULES,
        **views.RULES,
    }
)
