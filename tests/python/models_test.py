"""A varied sample of transformers' and diffusers' models, split, against one rank.

every_model.py tries all of them.
"""

import collections

import pytest
import tiny_decoders
import tiny_diffusers
import torch
import torch.distributed as dist
from ranks import on_ranks, outcomes, seeded
from torch import nn

import tpkit
from tpkit.group import Link

DECODERS = [
    "llama",
    "gemma2",  # Windows, capped logits and a tied head.
    "qwen3",  # A norm for each head.
    "olmo2",  # Norms across heads.
    "phi3",  # Fused QKV, and fused gate and up.
    "gpt_neox",  # QKV interleaved by head.
    "mixtral",
    "gpt_oss",  # Sinks, and interleaved experts with biases.
    "deepseek_v3",  # Latent attention and shared experts.
    "qwen3_next",  # A delta net.
    "gpt2",  # No shipped plan, and transposed weights.
]
DIFFUSERS = [
    "Flux2Transformer2DModel",
    "WanTransformer3DModel",
    "QwenImageTransformer2DModel",
    "MiniMaxH3Transformer3DModel",
    "LTX2VideoTransformer3DModel",
    "SD3Transformer2DModel",
]


def case(name):
    if name in tiny_diffusers.MODELS:
        return tiny_diffusers.build(name), tiny_diffusers.inputs(name)
    return tiny_decoders.build(name), tiny_decoders.inputs()


@pytest.mark.parametrize("name", DIFFUSERS + DECODERS)
def test_three_ranks_give_the_one_rank_answer(name):
    model, inputs = case(name)

    @on_ranks(3)
    def on_each():
        for mesh in ({"tp": 3}, {"sp": 3}):
            assert tpkit.check_parity(model, inputs, **mesh) <= 1e-4

    on_each()


@pytest.mark.parametrize("name", ["Flux2Transformer2DModel", "llama", "mixtral", "olmo2"])
@pytest.mark.parametrize(
    ("size", "mesh", "shared_bytes"),
    [
        (6, {"tp": 2, "sp": 3}, "1000000"),
        (4, {"tp": 2, "sp": 2, "shares": [1, 0, 3, 0]}, "0"),
        (2, {"sp": 2, "shares": [2, 1]}, "0"),
        (3, {"tp": 3, "shares": [20, 1, 5]}, "1000000"),
    ],
)
def test_other_meshes(name, size, mesh, shared_bytes):
    model, inputs = case(name)

    @on_ranks(size, TPKIT_SHARED_BYTES=shared_bytes)
    def on_each():
        assert tpkit.check_parity(model, inputs, **mesh) <= 1e-4

    on_each()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@on_ranks(5)
def test_more_ranks_than_heads_and_tokens(attention):
    model = tiny_decoders.build("llama", num_attention_heads=2, num_key_value_heads=1, vocab_size=4)
    model.set_attn_implementation(attention)
    for mesh in ({"tp": 5}, {"sp": 5}):
        for ids in ([[3, 0, 2]], [[2]]):
            assert tpkit.check_parity(model, {"input_ids": torch.tensor(ids)}, **mesh) <= 1e-4


@on_ranks(3)
def test_bfloat16(capfd):
    model, inputs = case("Flux2Transformer2DModel")
    inputs = {key: x.bfloat16() for key, x in inputs.items()}
    for mesh in ({"tp": 3}, {"sp": 3}):
        assert tpkit.check_parity(model.bfloat16(), inputs, backward=False, **mesh) <= 2e-2
    if dist.get_rank() == 0:
        assert "3 ranks, output [2, 20, 4]: largest difference" in capfd.readouterr().out


def exchanges(model, inputs):
    """How often a forward and backward pass makes each exchange."""
    names, move = collections.Counter(), Link.move
    Link.move = lambda link, name, *rest: names.update([name]) or move(link, name, *rest)
    model(**inputs).loss.backward()
    Link.move = move
    return names


@on_ranks(3)
def test_tp_divides_the_weights_and_exchanges_no_more_than_megatron():
    model, inputs = case("llama")
    tpkit.parallelize(model, tp=3)
    attention, rank = model.model.layers[0].self_attn, dist.get_rank()
    # 3, 3 and 2 heads of 8. Rank 1 reads both KV heads.
    assert attention.q_proj.weight.to_local().shape == ([24, 24, 16][rank], 64)
    assert attention.k_proj.weight.to_local().shape == ([8, 16, 8][rank], 64)
    assert attention.o_proj.weight.to_local().shape == (64, [24, 24, 16][rank])
    assert all(isinstance(p, tpkit.ShardedTensor) for p in model.parameters() if p.ndim == 2)
    assert exchanges(model, inputs) == {
        "all_reduce": 2 * 4 + 1,
        "all_gather": 1,
        "the gradient of a common operand": 2 * 4 + 1,
        "the sum over copies of a weight": 2 * 4,
    }


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@on_ranks(3)
def test_sp_divides_the_tokens(name):
    model, inputs = case(name)
    tpkit.parallelize(model, sp=3, shares=[6, 4, 1])
    seen = []
    model.model.layers[-1].mlp.register_forward_hook(lambda *call: seen.append(call[2].to_local()))
    counts = exchanges(model, inputs)
    assert seen[0].shape == (2, [6, 4, 1][dist.get_rank()], 64)
    assert (counts["all_to_all"], counts["all_gather"]) == (4 * 4, 1)


@on_ranks(2)
def test_a_rank_that_routes_differently_follows_the_first():
    model, inputs = case("mixtral")
    expected = model(**inputs).logits
    if dist.get_rank() == 1:
        router = model.model.layers[0].mlp.gate
        router.register_forward_hook(lambda *call: (*call[2][:2], call[2][2].roll(1, 0)))
    found = tpkit.parallelize(model)(**inputs).logits
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


class Mixer(nn.Module):
    """A model with names of its own, which mixes tokens by other means than attention."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(6, 10), nn.Linear(10, 6)
        self.along_tokens = nn.Conv1d(6, 6, 3, padding=1)

    def forward(self, x):
        x = x + self.narrow(self.wide(x).softmax(-1)).cumsum(1)
        return self.along_tokens(x.mT).mT - x.mean(1, keepdim=True)


OWN_PLAN = {"*.wide": "colwise", "*.narrow": "rowwise", "*": tpkit.Tokens(("x",))}


def own_model():
    return nn.Sequential(Mixer(), Mixer())


@on_ranks(4)
def test_a_plan_of_ones_own():
    for mesh in ({"tp": 4}, {"sp": 4}, {"tp": 2, "sp": 2}):
        assert tpkit.check_parity(own_model, seeded(2, 7, 6), plan=OWN_PLAN, **mesh) <= 1e-4


def test_a_wrong_shard_fails_the_parity_check_on_every_rank():
    def swapping(model, group):
        tpkit.parallelize(model, group=group)
        if dist.get_rank() == 1:
            share = model.transformer_blocks[0].attn.to_q.weight.to_local().detach()
            share.copy_(share.flip(0))
        return model

    model, inputs = case("Flux2Transformer2DModel")
    for failure in outcomes(2, lambda: tpkit.check_parity(model, inputs, split=swapping)):
        assert failure.args[0] == "ParityError" and "output.sample differs" in failure.args[1]


def quantised():
    model = tiny_decoders.build("llama")
    linear = model.model.layers[3].mlp.down_proj
    linear.weight = nn.Parameter(linear.weight.to(torch.float8_e4m3fn), requires_grad=False)
    return model


def with_flex_attention():
    model = tiny_decoders.build("llama")
    model.set_attn_implementation("flex_attention")
    return model


@pytest.mark.parametrize(
    ("build", "options", "words"),
    [
        (own_model, {"tp": 2}, "Sequential ships no plan for tp"),
        (own_model, {"sp": 2}, "Sequential ships no plan for sp"),
        (own_model, {"tp": 3}, "do not make the group's 2 ranks"),
        (own_model, {"shares": [1, 2, 3]}, "3 shares were given for 2 ranks"),
        (own_model, {"shares": [1, -1]}, "not negative"),
        (own_model, {"plan": {"*.wid": "colwise"}}, "'\\*.wid' matches no module"),
        (own_model, {"plan": {"*.wide": "diagonal"}}, "'diagonal'"),
        (own_model, {"plan": {"*.along_tokens": "colwise"}}, "0.along_tokens is a Conv1d"),
        (own_model, {"plan": {**OWN_PLAN, "1.wide": tpkit.Colwise(tpkit.Heads(3))}}, "1.wide"),
        (own_model, {"sp": 2, "plan": {"1": tpkit.Tokens(("y",))}}, "no argument 'y'"),
        (quantised, {}, "model.layers.3.mlp.down_proj, whose weight is quantised"),
        (with_flex_attention, {}, "flex_attention"),
    ],
)
@on_ranks(2)
def test_refusals_leave_the_model_as_it_was(build, options, words):
    model = build()
    with pytest.raises(ValueError, match=words):
        tpkit.parallelize(model, **options)
    assert all(type(p) is nn.Parameter and p.numel() for p in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


@on_ranks(2)
def test_ranks_that_disagree_are_named():
    rank = dist.get_rank()
    with pytest.raises(tpkit.MismatchError, match="tp=2.*sp=2"):
        tpkit.parallelize(own_model(), **{["tp", "sp"][rank]: 2})
    with pytest.raises(tpkit.MismatchError, match="with a plan"):
        tpkit.parallelize(own_model(), plan={"*.wide": ["colwise", "rowwise"][rank]})
    torch.manual_seed(rank)
    with pytest.raises(tpkit.MismatchError, match="0.wide.weight differs"):
        tpkit.parallelize(own_model(), plan=OWN_PLAN)

    model = tpkit.parallelize(tiny_decoders.build("llama", attention_dropout=0.1))
    with pytest.raises(tpkit.UnsupportedError, match="already"):
        tpkit.parallelize(model)
    with pytest.raises(tpkit.MismatchError, match="input_ids differs"):
        model(input_ids=torch.tensor([[5, 6, 7 + rank]]))
    with pytest.raises(tpkit.MismatchError, match=r"\[1, 2\].*\[1, 3\]"):
        model(input_ids=torch.tensor([[5] * (2 + rank)]))
    with pytest.raises(tpkit.MismatchError, match="args.0 differs"):
        model.model(torch.tensor([[5 + rank]]))
    with pytest.raises(tpkit.MismatchError, match="logits_to_keep differs"):
        model(torch.tensor([[5, 6]]), logits_to_keep=rank)
    with pytest.raises(IndexError):
        model(input_ids=torch.tensor([[101]]))
    torch.manual_seed(rank)
    with pytest.raises(tpkit.MismatchError, match="manual_seed"):
        model.train()(input_ids=torch.tensor([[5, 6, 7]]))
    model.scale = nn.Parameter(torch.full([1], 1 + rank / 100))
    with pytest.raises(tpkit.MismatchError, match="scale differs"):
        model(torch.tensor([[5]]))
