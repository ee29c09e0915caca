"""PyTorch on tpkit's benchmark cases: f32, gloo, one thread per rank. compare.py starts it.

    torchrun --nproc_per_node=RANKS torch_peer.py CASE...

Rank 0 prints one JSON object, with the median seconds of the slowest rank for each case.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

HIDDEN, HEADS, HEAD_DIM, FFN = 5376, 56, 128, 14336
INNER = HEADS * HEAD_DIM
WIDTH, FEATURES, EXPERTS, CHOSEN, TOKENS = 2048, 768, 32, 8, 1024  # Of a mixture of experts.
Work = Callable[[], object]


def summed_share(x: Tensor, dim: int) -> Tensor:
    front = x.transpose(0, dim).contiguous()
    share = torch.empty_like(front.chunk(dist.get_world_size())[0])
    dist.reduce_scatter_tensor(share, front)
    return share.transpose(0, dim).contiguous()


def all_rows(x: Tensor) -> Tensor:
    whole = torch.empty(dist.get_world_size() * len(x), x.shape[1])
    dist.all_gather_into_tensor(whole, x)
    return whole


def traded(x: Tensor, gather: int, scatter: int) -> Tensor:
    """From a share of dimension `gather` to a share of `scatter`."""
    parts = x.unflatten(scatter, (dist.get_world_size(), -1)).movedim(scatter, 0).contiguous()
    arrived = torch.empty_like(parts)
    dist.all_to_all_single(arrived, parts)
    return arrived.movedim(0, gather).flatten(gather, gather + 1)


def attend(qkv: list[Tensor]) -> Tensor:
    by_head = [x.unsqueeze(0).transpose(1, 2) for x in qkv]
    return functional.scaled_dot_product_attention(*by_head).transpose(1, 2).squeeze(0)


def reduce_scatter(shape: str, dim: str) -> Work:
    x = torch.randn([int(size) for size in shape.split("x")])
    return lambda: summed_share(x, int(dim.removeprefix("dim")))


def seq_to_heads(tokens: str) -> Work:
    qkv = torch.randn(3, int(tokens) // dist.get_world_size(), HEADS, HEAD_DIM)
    return lambda: [traded(x, 0, 1) for x in qkv]


def attention(sizes: str) -> Work:
    qkv = list(torch.randn(3, *(int(size) for size in sizes.split("x")), HEAD_DIM))
    return lambda: attend(qkv)


def linear(_format: str, rows: str) -> Work:
    x, weight = torch.randn(int(rows), HIDDEN), torch.randn(INNER, HIDDEN)
    return lambda: functional.linear(x, weight)


def h3_block(axis: str, _format: str, tokens: str) -> Work:
    ranks = dist.get_world_size()
    cut = ranks if axis == "tp" else 1
    x = torch.randn(int(tokens) // ranks, HIDDEN)
    to_qkv, to_inner = (nn.Linear(HIDDEN, n // cut, bias=False) for n in (3 * INNER, 2 * FFN))
    from_heads, from_inner = (nn.Linear(n // cut, HIDDEN, bias=False) for n in (INNER, FFN))
    modulation = torch.randn(2, 3, HIDDEN) / 3
    gain = torch.ones(HEAD_DIM)
    angles = torch.randn(len(x) * cut, 1, 48)
    cos, sin = angles.cos(), angles.sin()

    def prepared(heads: Tensor) -> Tensor:
        a, b, rest = functional.rms_norm(heads, [HEAD_DIM], gain).split([48, 48, 32], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    def mix_tokens(rows: Tensor) -> Tensor:
        q, k, v = to_qkv(rows).view(len(rows), 3, -1, HEAD_DIM).unbind(1)
        qkv = [prepared(q), prepared(k), v]
        mixed = (
            attend(qkv) if axis == "tp" else traded(attend([traded(t, 0, 1) for t in qkv]), 1, 0)
        )
        return from_heads(mixed.flatten(1))

    def mix_features(rows: Tensor) -> Tensor:
        gate, up = to_inner(rows).chunk(2, -1)
        return from_inner(functional.silu(gate) * up)

    def forward() -> Tensor:
        y = x
        for layer, (shift, scale, gate) in zip((mix_tokens, mix_features), modulation, strict=True):
            rows = torch.addcmul(shift, functional.rms_norm(y, [HIDDEN]), 1 + scale)
            update = summed_share(layer(all_rows(rows)), 0) if axis == "tp" else layer(rows)
            y = torch.addcmul(y, gate, update)
        return y

    return forward


def experts(implementation: str) -> Work:
    """transformers' layer, which has both cores in one process."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    torch.set_num_threads(2)
    config = Qwen3MoeConfig(
        hidden_size=WIDTH,
        moe_intermediate_size=FEATURES,
        num_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        norm_topk_prob=True,
        experts_implementation=implementation,
    )
    layer = Qwen3MoeSparseMoeBlock(config)
    for weight in layer.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    x = torch.randn(1, TOKENS, WIDTH)
    return lambda: layer(x)


def mixer(kind: str, precision: str, stage: str) -> Work:
    """transformers' layer with a cache, which has both cores in one process. See mixers.cpp."""
    from transformers import AutoConfig, AutoModel, DynamicCache

    torch.set_num_threads(2)
    small = {"num_hidden_layers": 2, "intermediate_size": 16, "vocab_size": 16}
    if kind == "delta_net":
        types = ["linear_attention", "full_attention"]
        config = AutoConfig.for_model("qwen3_5_text", hidden_size=2560, layer_types=types, **small)
    else:
        heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None}
        config = AutoConfig.for_model("deepseek_v3", hidden_size=2048, **heads, **small)
    dtype = torch.float32 if precision == "f32" else torch.bfloat16
    model = AutoModel.from_config(config, dtype=dtype).eval()

    def through(count: int) -> Callable[[object], object]:
        x = torch.randn(1, count, config.hidden_size, dtype=dtype)
        if kind == "delta_net":
            return lambda cache: model.layers[0].linear_attn(x, cache)
        rotation = model.rotary_emb(x, torch.arange(count)[None])
        return lambda cache: model.layers[0].self_attn(x, rotation, None, cache)

    if stage == "prompt":
        prompt = through(512)
        return lambda: prompt(DynamicCache(config=config))
    cache, step = DynamicCache(config=config), through(1)
    through(2048)(cache)
    return lambda: step(cache)


def dispatch_and_combine() -> Work:
    ranks = dist.get_world_size()
    x = torch.randn(TOKENS // ranks, WIDTH)
    scores, choices = torch.randn(len(x), EXPERTS).topk(CHOSEN)
    weights = scores.softmax(-1).flatten()

    def exchanged(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = torch.empty(sum(received), WIDTH)
        dist.all_to_all_single(arrived, rows, received, sent)
        return arrived

    def round_trip() -> Tensor:
        order = choices.flatten().argsort(stable=True)
        own = choices.flatten().bincount(minlength=EXPERTS)
        theirs = torch.empty_like(own)
        dist.all_to_all_single(theirs, own)
        sent, received = (counts.view(ranks, -1).sum(1).tolist() for counts in (own, theirs))
        arrived = exchanged(x.index_select(0, order // CHOSEN), sent, received)
        local = torch.arange(EXPERTS // ranks).repeat(ranks).repeat_interleave(theirs)
        by_expert = local.argsort(stable=True)
        rows = arrived.index_select(0, by_expert)

        back = exchanged(rows.index_select(0, by_expert.argsort()), received, sent)
        return torch.zeros_like(x).index_add_(0, order // CHOSEN, back.mul_(weights[order, None]))

    return round_trip


class Residual(nn.Sequential):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def pipeline_1f1b(_tracing: str) -> Work:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    model = nn.Sequential(
        Residual(nn.LayerNorm(64), nn.Linear(64, 64)),
        Residual(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)),
        *([nn.LayerNorm(64), nn.Linear(64, 64)] if rank == 1 else []),
    )
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.MSELoss(reduction="sum"), scale_grads=False)
    x = torch.randn(32, 64)

    def step() -> object:
        model.zero_grad()
        return schedule.step(x) if rank == 0 else schedule.step(target=x, losses=[])

    return step


def train(axis: str, *folder: str) -> Work:
    """An AdamW step of the Llama in `folder`, on the batch in its case.safetensors."""
    from safetensors.torch import load_file
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaForCausalLM

    path = Path("/".join(folder))
    model = LlamaForCausalLM.from_pretrained(path).train()
    ids = load_file(path / "case.safetensors")["input_ids"]
    ids = ids.chunk(dist.get_world_size())[dist.get_rank()]
    if axis == "dp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def timed(work: Work) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    slowest = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def median_seconds(case: str) -> float:
    makers: list[Callable[..., Work]] = [reduce_scatter, seq_to_heads, attention, linear, h3_block]
    makers += [experts, mixer, dispatch_and_combine]
    trainers: list[Callable[..., Work]] = [pipeline_1f1b, train]
    kind, *arguments = case.split("/")
    maker = next(maker for maker in makers + trainers if maker.__name__ == kind)
    with torch.inference_mode(maker in makers):
        work = maker(*arguments)
        timed(work)
        seconds = [timed(work) for _ in range(3)]
        while sum(seconds) < 1 and len(seconds) < 300:
            seconds.append(timed(work))
    return statistics.median(seconds)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    results = {case: median_seconds(case) for case in sys.argv[1:]}
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
