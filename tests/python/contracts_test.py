"""The partitions, collectives and layers that tpkit was commissioned with, at their own sizes."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks, over_both_transports, seeded
from torch import nn
from torch.testing import assert_close

import tpkit
from tpkit import SequenceParallelContext


def test_partitions():
    ranges = tpkit.balanced_ranges(56, 6)
    assert tpkit.range_lengths(ranges) == (10, 10, 9, 9, 9, 9)
    assert (ranges[0], ranges[-1]) == ((0, 10), (47, 56))
    with pytest.raises(ValueError, match="non-empty"):
        tpkit.balanced_ranges(3, 4)
    assert tpkit.range_lengths(tpkit.balanced_ranges(3, 4, allow_empty=True)) == (1, 1, 1, 0)
    assert tpkit.range_lengths(tpkit.aligned_balanced_ranges(224, 6, 32)) == (64, *[32] * 5)
    assert tpkit.aligned_balanced_ranges(70, 2, 32) == ((0, 64), (64, 70))
    assert tpkit.weighted_ranges(9, [2, 1]) == ((0, 6), (6, 9))
    segments = [(0, 4, 1), (4, 10, 2), (10, 15, 3), (15, 20, 4)]
    assert tpkit.localize_segments(segments, 3, 12) == [(0, 1, 1), (1, 7, 2), (7, 9, 3)]
    for bad in ((-1, 2), (4, 0)):
        with pytest.raises(ValueError, match="cannot cut"):
            tpkit.balanced_ranges(*bad)


@over_both_transports(2, 4, 6, 8)
def test_ulysses_round_trip():
    context = SequenceParallelContext.create(17, 56, 3)
    tokens, heads = slice(*context.local_token_range), slice(*context.local_head_range)
    assert (
        context.local_token_range
        == tpkit.balanced_ranges(17, dist.get_world_size())[dist.get_rank()]
    )
    wholes = [seeded(1, 17, 56, 3, seed=seed) for seed in range(3)]
    for whole, moved in zip(wholes, context.seq_to_heads(*[x[:, tokens] for x in wholes])):
        assert moved.shape[2] == context.local_head_count
        assert moved.equal(whole[:, :, heads])
        assert context.heads_to_seq(moved).equal(whole[0, tokens])


def attend(q, k, v):
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    return F.scaled_dot_product_attention(*heads_first).transpose(1, 2)


@over_both_transports(2)
def test_ulysses_attention_and_its_gradient():
    context = SequenceParallelContext.create(19, 56, 8)
    tokens = slice(*context.local_token_range)
    wholes = [seeded(1, 19, 56, 8, seed=seed).requires_grad_() for seed in range(3)]
    own = [x.detach()[:, tokens].requires_grad_() for x in wholes]
    expected, found = attend(*wholes)[0], context.heads_to_seq(attend(*context.seq_to_heads(*own)))
    assert_close(found, expected[tokens], rtol=1e-5, atol=1e-6)
    expected.square().sum().backward()
    found.square().sum().backward()
    for whole, mine in zip(wholes, own):
        assert_close(mine.grad, whole.grad[:, tokens])


@over_both_transports(3)
def test_ulysses_with_shares_and_kv_groups():
    context = SequenceParallelContext.create(2, 8, 4, kv_heads=2, shares=[3, 1, 0])
    assert context.head_ranges == ((0, 6), (6, 8), (8, 8))
    q, k = seeded(2, 2, 8, 4), seeded(2, 2, 2, 4)
    tokens = slice(*context.local_token_range)
    own_q, own_k, _ = context.seq_to_heads(q[:, tokens], k[:, tokens], k[:, tokens])
    assert own_k.equal(k[:, :, [[0, 1], [1], []][dist.get_rank()]])
    assert context.heads_to_seq(own_q).equal(q[:, tokens])


@over_both_transports(6)
def test_rows():
    context = SequenceParallelContext.create(17, 56, 3)
    whole = torch.arange(85.0).view(17, 5)
    own = whole[slice(*context.local_token_range)]
    assert context.all_gather_rows(own).equal(whole)
    assert context.reduce_scatter_rows(whole * (dist.get_rank() + 1)).equal(21 * own)
    with pytest.raises(ValueError, match="whose share"):
        context.all_gather_rows(whole)
    with pytest.raises(ValueError, match="needs all 17 tokens"):
        context.reduce_scatter_rows(own)


@pytest.mark.parametrize("is_zero", [True, False])
@on_ranks(2)
def test_h3_final_layer(is_zero):
    shapes = [(1025, 2), (4,), (8, 2), (8,), (3, 4), (3,), (2, 4), (2,)]
    weights = [seeded(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    for at in (0, 2, 3) if is_zero else ():
        weights[at].zero_()
    layer = tpkit.H3FinalLayer(*weights, hidden_size=4)
    hidden, arguments = seeded(9, 4), (torch.tensor([0.25, 0.75]), (3, 9, 0), (0, 3, 1))
    expected = layer(hidden, *arguments)

    table, norm, modulation, bias, *heads = (x.double() for x in weights)
    normed = norm * hidden.double() / (hidden.double().square().mean(1, True) + 1e-5).sqrt()
    for output, row, tokens, at in zip(expected, (256, 768), (slice(3, 9), slice(0, 3)), (0, 2)):
        shift, scale = (modulation @ table[row] + bias).chunk(2)
        plain = (normed[tokens] * (1 + scale) + shift) @ heads[at].T + heads[at + 1]
        assert_close(output, plain.float())

    context = SequenceParallelContext.create(9, 2, 2)
    own = hidden[slice(*context.local_token_range)]
    found = layer.forward_sequence_parallel(own, *arguments, context)
    assert_close(found, expected, rtol=1.3e-6, atol=1e-5)


class FusedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 3 * 56, bias=False), nn.Linear(56, 16)

    def forward(self, x):
        return self.out(attend(*self.qkv(x).view(1, 17, 3, 14, 4).unbind(2)).reshape(17, 56))


class FusedSwiGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.out = nn.Linear(16, 2 * 224, bias=False), nn.Linear(224, 16)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.out(F.silu(gate) * up)


@pytest.mark.parametrize(
    ("layer", "first", "segments", "unit", "bounds"),
    [
        (FusedAttention, "qkv", [tpkit.Heads(14)] * 3, 4, (2e-5, 2e-5)),
        (FusedSwiGlu, "gate_up", [tpkit.Features(alignment=32)] * 2, 32, (1e-4, 2e-4)),
    ],
)
@on_ranks(2, 6)
def test_tensor_parallel_layers(layer, first, segments, unit, bounds):
    torch.manual_seed(0)
    model, x = layer(), seeded(17, 16)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    expected, exact = model(x), model.double()(x.double())
    plan = {first: tpkit.Colwise(*segments), "out": tpkit.Rowwise(segments[0])}
    found = tpkit.parallelize(model.float(), plan=plan)(x)
    assert_close(found, expected, rtol=bounds[0], atol=bounds[1])
    assert (found - exact).abs().max() <= 1e-5 * exact.abs().max()
    ranges = tpkit.aligned_balanced_ranges(model.out.in_features, dist.get_world_size(), unit)
    own = tpkit.range_lengths(ranges)[dist.get_rank()]
    assert model.get_submodule(first).weight.to_local().shape == (len(segments) * own, 16)


def test_nvfp4_shards():
    torch.manual_seed(0)
    codes, scales = torch.randint(256, (96, 32), dtype=torch.uint8), torch.randint(120, (96, 4))
    whole = tpkit.Nvfp4LinearTensors(
        weight=codes,
        weight_scale=scales.byte().view(torch.float8_e4m3fn),
        weight_scale_2=torch.tensor(0.5),
        bias=seeded(96),
        pre_quant_scale=seeded(64),
        full_precision_matrix_mult=False,
        in_features=64,
        out_features=96,
    )
    linear = tpkit.Nvfp4Linear(whole)
    rows = [*range(16), *range(32, 48)]
    outputs = tpkit.select_nvfp4_outputs(linear, [(0, 16), (32, 48)])
    assert (outputs.out_features, outputs.in_features) == (32, 64)
    assert outputs.weight.equal(codes[rows]) and outputs.bias.equal(whole.bias[rows])
    assert outputs.weight_scale.view(torch.uint8).equal(scales[rows].byte())

    inputs, bias = tpkit.slice_nvfp4_inputs(linear, 32, 64)
    assert (inputs.out_features, inputs.in_features, inputs.bias) == (96, 32, None)
    assert inputs.weight.equal(codes[:, 16:]) and bias.equal(whole.bias)
    assert inputs.weight_scale.view(torch.uint8).equal(scales[:, 2:].byte())
    assert inputs.pre_quant_scale.equal(whole.pre_quant_scale[32:])
    for part in (outputs, inputs):
        assert part.weight_scale.dtype == torch.float8_e4m3fn
        assert part.weight_scale_2 == 0.5 and not part.full_precision_matrix_mult
    with pytest.raises(ValueError, match="16"):
        tpkit.slice_nvfp4_inputs(linear, 8, 64)


SHAPES = [(8, 16, 32), (16, 64, 128), (4, 1024, 512), (16, 3, 128), (64, 5, 512), (128, 7, 512)]


@on_ranks(2, 4, 8)
def test_reduce_scatter_along_every_dim():
    rank, size = dist.get_rank(), dist.get_world_size()
    for shape in SHAPES:
        values = torch.randint(16, shape, generator=torch.Generator().manual_seed(rank)).float()
        total = values.clone()
        dist.all_reduce(total)
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            x, sums = values.to(dtype), total.to(dtype)
            for dim, _ in itertools.product(range(-3, 3), range(8)):
                start, stop = tpkit.balanced_ranges(shape[dim], size, allow_empty=True)[rank]
                found = tpkit.reduce_scatter_along_dim(x, dim)
                assert found.dtype == dtype and found.equal(sums.narrow(dim, start, stop - start))
