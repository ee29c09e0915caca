"""Seeded random programs on sharded tensors, against the same programs on plain float64."""

import copy
import io
import math
import os
import random

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks, seeded
from torch.testing import assert_close

import tpkit
from tpkit.group import group_of
from tpkit.parallel import mesh_axes
from tpkit.sharded.layouts import part
from tpkit.sharded.tensor import wrap
from tpkit.shares import Split

TRIALS = int(os.environ.get("TPKIT_TRIALS", "250"))


def random_shares(rng, size, ranks):
    """Runs of indices, each given to one rank or to two. Some ranks may get nothing."""
    held, start = [[] for _ in range(ranks)], 0
    while start < size:
        stop = min(size, start + rng.randint(1, size))
        for rank in rng.sample(range(ranks), rng.choice([1, 1, 2])):
            joins = held[rank] and held[rank][-1][1] == start
            held[rank].append((held[rank].pop()[0] if joins else start, stop))
        start = stop
    return tuple(map(tuple, held))


def sharded(x, axes, rng):
    """`x` with a random dimension divided along each of some axes, the innermost first."""
    if not axes:
        return x
    axis, dim = axes[0], rng.randrange(-x.ndim, 0)
    cut = Split(dim, x.shape[dim], random_shares(rng, x.shape[dim], axis.group.size))
    others = [d for d in range(-x.ndim, 0) if d != dim]
    if len(axes) == 2 and others:
        inner = rng.choice(others)
        inner_cut = axes[1].split(inner, x.shape[inner])
        x = wrap(part(x, axes[1], inner_cut), axes[1], inner_cut)
    return wrap(part(x, axis, cut).clone(), axis, cut)


def factors(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return [*shape, count]


def random_index(rng, shape):
    def item(size):
        start = rng.randrange(size)
        choices = [slice(None), start, slice(start, None), slice(0, start + 1, rng.randint(1, 2))]
        return rng.choice(choices)

    return (*[item(size) for size in shape[:-1]], *rng.choice([[], [None]]), slice(0, None, 2))


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def through_a_view(x, shape):
    x = x.detach().clone(memory_format=torch.contiguous_format)
    x.view(shape)[0].mul_(3)
    return x


def step(rng, shape, other):
    """A random operation on a tensor of `shape`. `other(*shape)` makes a further operand."""
    ndim, dim, last = len(shape), rng.randrange(len(shape)), shape[-1]
    broadcast = [rng.choice([1, size]) for size in shape[rng.randrange(ndim) :]]
    order, new = rng.sample(range(ndim), ndim), factors(rng, math.prod(shape))
    index, keep, n = random_index(rng, shape), ndim == 1 or rng.random() < 0.5, rng.randint(1, 3)
    picks = torch.tensor([rng.randrange(shape[dim]) for _ in range(3)])
    at = (slice(None),) * dim
    return rng.choice(
        [
            lambda x: other(*broadcast) - x,
            lambda x: x * other(2, *[3 if size == 1 else size for size in shape]),
            lambda x: x.clone().add_(other(*broadcast), alpha=2),
            lambda x: other(*shape).clone().mul_(x),
            lambda x: torch.where(x > 0, x, other(*broadcast)),
            lambda x: 1 - F.silu(x) / 2,
            lambda x: x.reshape(new),
            lambda x: x.flatten(dim).unsqueeze(dim).squeeze(0).unsqueeze(0),
            lambda x: x.permute(order).transpose(0, dim).movedim(dim, -1),
            lambda x: x.tensor_split([1, n], dim)[0].narrow(dim, -1, 1).ravel(),
            lambda x: x.unfold(dim, 1, 1).squeeze(-1),
            lambda x: x.expand(2, *shape).repeat(1, *[n if d == dim else 1 for d in range(ndim)]),
            lambda x: x.repeat_interleave(n, dim),
            lambda x: x[index],
            lambda x: x[(*at, picks)],
            lambda x: x.index_select(dim, picks),
            lambda x: written(x, index, other(1)),
            lambda x: written(x, (*at, picks[:1]), 2.0),
            lambda x: through_a_view(x, [*new, 1]),
            lambda x: x.chunk(n, dim)[-1],
            lambda x: x.split(n, dim=dim)[0].narrow(dim, 0, 1),
            lambda x: torch.stack(x.unbind(dim)[::-1], -1),
            lambda x: torch.cat([other(*shape), x, x], dim),
            lambda x: F.pad(x, (1, 2)),
            lambda x: x.sum(dim, keepdim=keep),
            lambda x: x.mean([dim], keep),
            lambda x: x.norm(dim=dim, keepdim=keep),
            lambda x: x.softmax(dim).cumsum(dim).flip(dim).roll(1, dim),
            lambda x: x.gather(dim, (x + other(*shape)).topk(1, dim).indices),
            lambda x: F.layer_norm(x, [last], other(last), other(last), 0.1),
            lambda x: F.rms_norm(x, shape[dim:], other(*shape[dim:]), 0.1),
            lambda x: F.linear(x, other(4, last), other(4)),
            lambda x: x @ other(*shape[:-2], last, 3) if ndim > 1 else x,
            lambda x: other(2, shape[-2]) @ x if ndim > 1 else x,
            lambda x: torch.einsum("...i,ij->...j", x, other(last, 2)),
            lambda x: x.new_ones(shape) + x.new_zeros(1),
        ]
    )


def compare(program, axes, seed):
    """Runs `program(rng, operand)` plain and then sharded, and compares results and gradients."""
    results = []
    for is_sharded in (False, True):
        leaves, cuts = [], random.Random(seed)

        def operand(*shape, leaves=leaves, cuts=cuts, is_sharded=is_sharded):
            leaves.append(seeded(*shape, seed=len(leaves), dtype=torch.float64).requires_grad_())
            along = [axis for axis in axes if is_sharded and cuts.random() < 0.75]
            return sharded(leaves[-1], along, cuts)

        result = tpkit.gather(program(random.Random(seed), operand))
        if result.requires_grad:
            (result * seeded(*result.shape)).sum().backward()
        results.append((result, [x.grad if x.grad is not None else 0 * x for x in leaves]))
    assert_close(results[1], results[0], msg=lambda text: f"seed {seed}: {text}")


def chain(rng, operand):
    x = operand(*[rng.randint(1, 6) for _ in range(rng.randint(1, 4))])
    for _ in range(3):
        x = step(rng, list(x.shape), operand)(x)
    return x


def attention(rng, operand):
    kv_heads, group, queries = rng.randint(1, 3), rng.randint(1, 4), rng.randint(1, 5)
    keys, heads = rng.choice([queries, 4]), kv_heads * group
    q, k, v = (
        operand(2, heads, queries, 4),
        operand(2, kv_heads, keys, 4),
        operand(2, kv_heads, keys, 3),
    )
    mask = rng.choice([None, None, (2, 1, 1, keys), (heads, queries, keys), (queries, keys)])
    is_causal = mask is None and rng.random() < 0.5
    mask = mask and operand(*mask)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)


def embedding(rng, operand):
    ids = torch.tensor([rng.randrange(5) for _ in range(6)]).view(2, 3)
    return F.embedding(ids, operand(5, 3), padding_idx=rng.choice([None, 0, 3, -1]))


def replayed(program):
    """The program's second run without gradients, on other values of the same shapes and cuts."""

    def twice(rng, operand):
        state, first = rng.getstate(), []
        with torch.no_grad():
            program(rng, lambda *shape: first.append(operand(*shape)) or first[-1])
            rng.setstate(state)
            return program(rng, lambda *_: first.pop(0).cos())

    return twice


PROGRAMS = {
    "chain": (chain, TRIALS),
    "replayed chain": (replayed(chain), TRIALS),
    "attention": (attention, TRIALS // 4),
    "replayed attention": (replayed(attention), TRIALS // 4),
    "embedding": (embedding, TRIALS // 10),
}


@pytest.mark.parametrize(("size", "sp", "shares"), [(3, 1, [3, 0, 1]), (4, 2, [])])
@pytest.mark.parametrize("name", PROGRAMS)
def test_random_programs(name, size, sp, shares):
    program, trials = PROGRAMS[name]

    @on_ranks(size)
    def on_each():
        axes = [axis for axis in mesh_axes(group_of(None), size // sp, sp, shares) if axis]
        for seed in range(trials):
            try:
                compare(program, axes, seed)
            except Exception as error:
                error.add_note(f"with seed {seed}")
                raise

    on_each()


def split_linear():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5))
    return copy.deepcopy(model)[0], tpkit.parallelize(model, plan={"0": "colwise"})[0]


@on_ranks(2)
def test_a_parameter_acts_as_the_whole():
    plain, split = split_linear()
    assert isinstance(split.weight, torch.nn.Parameter) and split.weight.shape == (5, 4)
    assert split.weight.to_local().shape == (3 - dist.get_rank(), 4)
    assert "own=" in repr(split.weight)
    for linear in (plain, split):
        torch.manual_seed(1)
        torch.nn.init.orthogonal_(linear.weight)
        torch.nn.init.normal_(linear.bias)
        linear.weight.register_hook(lambda gradient: 2 * gradient)
        linear.double().weight.data[1:4] += 1
    twin = copy.deepcopy(split)
    for linear in (plain, split, twin):
        linear(seeded(3, 4).double()).square().sum().backward()
    assert_close(tpkit.gather(split.weight.grad), plain.weight.grad)
    assert_close(tpkit.gather(2 * twin.weight.grad), plain.weight.grad)
    (gradient,) = torch.autograd.grad(split(seeded(3, 4).double()).square().sum(), [split.bias])
    assert_close(tpkit.gather(gradient), plain.bias.grad)


@on_ranks(2)
def test_writes_and_sizes_in_unusual_forms():
    def program(y):
        torch.ops.aten.mul_.Tensor(y, torch.tensor(3.0))
        y.narrow(-1, -2, 2).zero_()
        y.movedim(0, 1)[1].add_(1)
        sizes = [torch.tensor(2), torch.tensor(3), numpy.int64(2), numpy.int64(4)]
        views = [y[:1].expand(size, -1) for size in sizes]
        others = [y.squeeze(0, 1), torch.reshape(input=y, shape=[-1]), y.type_as(other=y)]
        return tpkit.gather([*views, *others, torch.cat([torch.tensor([]), y.bfloat16()])])

    with torch.no_grad():
        assert_close(*[program(linear(seeded(3, 4))) for linear in split_linear()])


@on_ranks(2)
def test_an_activation_keeps_its_gradient_when_a_view_moves_it():
    gradients = []
    for linear in split_linear():
        y = linear(seeded(3, 4))[:, :4]
        loss = y.square().sum() + y.reshape(3, 2, 2).sin().sum()
        gradients.append(tpkit.gather(torch.autograd.grad(loss, y)))
    assert_close(*gradients)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


@on_ranks(2)
def test_what_would_see_only_a_share_is_refused():
    _, split = split_linear()
    y = split(seeded(3, 4))
    for call, words in (
        (lambda: torch.save(split.state_dict(), io.BytesIO()), "full_state_dict"),
        (lambda: y[1:].view(2, 1, 5).transpose(0, 2).reshape(2, 5).zero_(), "had to be moved"),
        (lambda: split.bias.data[3].fill_(5), "view of a gathered copy"),
        (lambda: y.diagonal()[1:].zero_(), "view of a gathered copy"),
        (lambda: dist.all_reduce(y), "to_local"),
        (lambda: y.data_ptr(), "no rank has all"),
        (lambda: Doubling.apply(y), "torch.autograd.Function takes"),
        (lambda: Doubling.apply(split.bias) + 1, "torch.autograd.Function returns"),
        (lambda: torch.as_tensor(y, dtype=torch.float64), "does not see"),
    ):
        with pytest.raises(tpkit.UnsupportedError, match=words):
            call()
    with torch.no_grad():
        assert_close(tpkit.gather(Doubling.apply(y.detach())), 2 * tpkit.gather(y))
