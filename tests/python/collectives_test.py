"""The collectives' shares, strides, types, groups and gradients, and how they fail."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, outcomes, over_both_transports, seeded
from torch.testing import assert_close

import tpkit

SHARES = [(0, 4), (4, 4), (4, 5)]


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
)
@over_both_transports(3)
def test_types_and_strides(dtype):
    rank = dist.get_rank()
    whole = (4 * seeded(7, 2, 10)).to(dtype).permute(2, 0, 1)[::2].expand(3, -1, -1, -1)
    own = whole[:, slice(*SHARES[rank])]
    assert tpkit.all_gather_along_dim(own, 1).equal(whole)
    assert tpkit.all_gather_along_dim(own, -3, shares=SHARES).equal(whole)
    assert tpkit.all_to_all(own, 1, -1).equal(whole[..., rank : rank + 1])
    assert tpkit.all_to_all(own, 1, 1).equal(whole[:, 2 * rank : 2 * rank + 2])
    assert tpkit.broadcast(whole if rank == 2 else torch.zeros_like(whole), 2).equal(whole)


@over_both_transports(1, 3)
def test_sums():
    rank, size = dist.get_rank(), dist.get_world_size()
    for shape in ((), (0, 3), (5,), (700, 1001)):
        x = (4 * seeded(*shape)).round()
        assert tpkit.all_reduce(x * (rank + 1)).equal(x * size * (size + 1) / 2)


@over_both_transports(3)
def test_gradients_are_those_of_the_summed_losses():
    rank = dist.get_rank()
    rows = [slice(*share) for share in SHARES]
    terms = [seeded(5, 4, seed=r).double().requires_grad_() for r in range(3)]
    joined = torch.cat([x[own] for x, own in zip(terms, rows)])
    columns = [slice(*share) for share in tpkit.balanced_ranges(4, 3)]
    cases = [
        (lambda x: tpkit.all_gather_along_dim(x[rows[rank]], 0), lambda r: joined),
        (
            lambda x: tpkit.reduce_scatter_along_dim(x, 0, shares=SHARES),
            lambda r: sum(terms)[rows[r]],
        ),
        (lambda x: tpkit.all_to_all(x[rows[rank]], 0, 1), lambda r: joined[:, columns[r]]),
        (tpkit.all_reduce, lambda r: sum(terms)),
        (lambda x: tpkit.broadcast(x, 1), lambda r: terms[1] + 0 * sum(terms)),
    ]
    for collective, plain in cases:
        (found,) = torch.autograd.grad(
            ((rank + 1) * collective(terms[rank])).sin().sum(), terms[rank]
        )
        losses = sum(((r + 1) * plain(r)).sin().sum() for r in range(3))
        assert_close(found, torch.autograd.grad(losses, terms[rank], retain_graph=True)[0])


@over_both_transports(3)
def test_a_group_of_some_ranks():
    group = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="not in the process group"):
            tpkit.all_reduce(torch.ones(1), group)
    else:
        assert tpkit.all_gather_along_dim(torch.tensor([dist.get_rank()]), 0, group).tolist() == [
            0,
            2,
        ]


@on_ranks(2)
def test_a_late_rank_changes_nothing():
    tpkit.all_reduce(torch.ones(1))
    time.sleep(0.3 * dist.get_rank())
    assert tpkit.all_reduce(seeded(300_000)).equal(2 * seeded(300_000))


def test_no_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        tpkit.all_reduce(torch.ones(1))


def errors(wrong_rank, shared_bytes):
    """The errors of ranks 0 and 2, which call `all_reduce` while rank 1 does `wrong_rank`."""

    def body():
        tpkit.all_reduce(torch.ones(3))
        return wrong_rank() if dist.get_rank() == 1 else tpkit.all_reduce(torch.ones(3))

    first, _, last = outcomes(3, body, TPKIT_TIMEOUT="4", TPKIT_SHARED_BYTES=shared_bytes)
    return first.args[:2], last.args[:2]


@pytest.mark.parametrize("shared_bytes", ["1000000", "0"])
@pytest.mark.parametrize(
    ("wrong_rank", "kind", "words"),
    [
        (lambda: tpkit.all_reduce(torch.ones(4)), "MismatchError", "[4]"),
        (lambda: tpkit.all_reduce(torch.ones(3).double()), "MismatchError", "64"),
        (
            lambda: tpkit.reduce_scatter_along_dim(torch.ones(3), 0),
            "MismatchError",
            "reduce_scatter",
        ),
        (lambda: os.kill(os.getpid(), 9), "PeerError", "ended"),
        (lambda: 1 / 0, "PeerError", "ended"),
        (lambda: time.sleep(5), "TimeoutError", "for rank 1 in all_reduce"),
    ],
)
def test_failures_are_named(wrong_rank, kind, words, shared_bytes):
    for found, message in errors(wrong_rank, shared_bytes):
        assert found == kind and words in message and "rank 1" in message
