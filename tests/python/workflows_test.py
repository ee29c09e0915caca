"""What people do with a split model: generate, sample, train, adapt, compile, save and load."""

import copy
import functools
import resource

import diffusers
import peft
import pytest
import safetensors.torch
import tiny_decoders
import tiny_diffusers
import torch
import torch.distributed as dist
import transformers
from ranks import on_ranks, run
from torch.testing import assert_close

import tpkit

MESHES = pytest.mark.parametrize("mesh", [{"tp": 3}, {"sp": 3}], ids=["tp", "sp"])
close = functools.partial(assert_close, rtol=1e-4, atol=1e-4)


def pair(model, **mesh):
    return model, tpkit.parallelize(copy.deepcopy(model), **mesh)


@MESHES
@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral", "deepseek_v3"])
@on_ranks(3)
def test_generate(kind, mesh):
    plain, split = pair(tiny_decoders.build(kind), **mesh)
    inputs = tiny_decoders.inputs()
    padded = {key: inputs[key] for key in ("input_ids", "attention_mask")}
    for prompt, options in (
        ({"input_ids": inputs["input_ids"][:1]}, {}),
        (padded, {"do_sample": True}),
        (padded, {"num_beams": 2}),
        (padded, {"cache_implementation": "static"}),
    ):
        replies = []
        for model in (plain, split):
            torch.manual_seed(2)
            replies.append(model.generate(**prompt, **options, min_new_tokens=6, max_new_tokens=6))
        assert replies[1].equal(replies[0])


@on_ranks(3)
def test_the_cache_holds_only_a_ranks_heads():
    model = tpkit.parallelize(tiny_decoders.build("llama"))
    with torch.inference_mode():
        outputs = model(input_ids=tiny_decoders.inputs()["input_ids"], use_cache=True)
    (cache,) = (x for x in outputs.values() if isinstance(x, transformers.Cache))
    assert cache.layers[0].keys.to_local().shape == (2, [1, 2, 1][dist.get_rank()], 11, 8)


@on_ranks(3)
def test_ranks_sample_alike_though_seeded_differently():
    model = tiny_decoders.build("llama")
    torch.manual_seed(dist.get_rank())
    tpkit.parallelize(model)
    reply = model.generate(torch.tensor([[5]]), do_sample=True, min_new_tokens=8, max_new_tokens=8)
    assert reply.equal(tpkit.broadcast(reply, 0))


@MESHES
@on_ranks(3)
def test_a_diffusers_pipeline(mesh):
    clips = []
    for transformer in pair(tiny_diffusers.build("WanTransformer3DModel"), **mesh):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        pipeline = diffusers.WanPipeline(None, None, None, scheduler, transformer)
        torch.manual_seed(0)
        embeddings = {
            "prompt_embeds": torch.randn(1, 7, 12),
            "negative_prompt_embeds": torch.randn(1, 5, 12),
        }
        options = {"height": 80, "width": 32, "num_frames": 5, "num_inference_steps": 3}
        clips.append(pipeline(**embeddings, **options, output_type="latent").frames)
    close(clips[1], clips[0])


def train(model, optimizer, steps=3):
    """The losses and gradient norms of a few steps, each of two microbatches."""
    log = []
    for _ in range(steps):
        for row in range(2):
            ids = tiny_decoders.inputs()["input_ids"][row : row + 1]
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        log.append((loss.detach(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        optimizer.zero_grad()
    return log


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    "adamw": lambda weights: torch.optim.AdamW(weights, 1e-2, eps=1e-4),
    "foreach": lambda weights: torch.optim.AdamW(weights, 1e-2, eps=1e-4, foreach=True),
    "fused": lambda weights: torch.optim.AdamW(weights, 1e-2, eps=1e-4, fused=True),
    # Its update depends on whole rows and columns.
    "adafactor": lambda weights: torch.optim.Adafactor(weights, 1e-2),
}


@pytest.mark.parametrize(
    ("name", "mesh"), [*[(name, {"tp": 3}) for name in OPTIMIZERS], ("adamw", {"sp": 3})]
)
@on_ranks(3)
def test_any_optimiser_gives_the_one_rank_update(name, mesh):
    plain = tiny_decoders.build("qwen3", tie_word_embeddings=True, num_hidden_layers=2)
    split = copy.deepcopy(plain)
    optimizer = OPTIMIZERS[name](split.parameters())  # Even one that was made before the split.
    tpkit.parallelize(split, **mesh)
    close(train(split, optimizer), train(plain, OPTIMIZERS[name](plain.parameters())))
    close(tpkit.full_state_dict(split), plain.state_dict())


@pytest.mark.parametrize("name", ["adamw", "fused"])
@on_ranks(3)
def test_training_resumes_on_other_shares(name):
    plain, first = pair(tiny_decoders.build("llama", num_hidden_layers=1), tp=3)
    second = tpkit.parallelize(copy.deepcopy(plain), tp=3, shares=[1, 2, 5])
    before, after = (OPTIMIZERS[name](model.parameters()) for model in (first, second))
    log = train(first, before, 2)
    second.load_state_dict(tpkit.full_state_dict(first))
    tpkit.load_optimizer_state(after, tpkit.full_state_dict(before))
    log += train(second, after, 2)
    close(log, train(plain, OPTIMIZERS[name](plain.parameters()), 4))
    assert isinstance(after.state[second.lm_head.weight]["exp_avg"], tpkit.ShardedTensor)


@MESHES
@pytest.mark.parametrize("adapter_first", [True, False])
@on_ranks(3)
def test_lora(adapter_first, mesh, tmp_path):
    def adapted(model):
        torch.manual_seed(3)
        options = {"r": 4, "target_modules": "all-linear", "lora_dropout": 0.1}
        return peft.get_peft_model(model, peft.LoraConfig(**options))

    plain, split = adapted(tiny_decoders.build("llama")), tiny_decoders.build("llama")
    if adapter_first:
        split = tpkit.parallelize(adapted(split), **mesh)
    else:
        split = adapted(tpkit.parallelize(split, **mesh))
    logs = []
    for model in (plain, split):
        torch.manual_seed(4)
        logs.append(train(model.train(), OPTIMIZERS["adamw"](model.parameters())))
    close(logs[1], logs[0])
    tpkit.save_pretrained(split, tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    close(saved, peft.get_peft_model_state_dict(plain))
    close(tpkit.full_state_dict(split.merge_and_unload()), plain.merge_and_unload().state_dict())


@MESHES
@pytest.mark.parametrize("is_reentrant", [False, True])
@on_ranks(3)
def test_gradient_checkpointing(is_reentrant, mesh):
    plain, split = pair(tiny_decoders.build("mixtral").train(), **mesh)
    split.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    if is_reentrant and "sp" in mesh:
        with pytest.raises(tpkit.UnsupportedError, match="use_reentrant=False"):
            split(**tiny_decoders.inputs())
        return
    close(*[train(model, OPTIMIZERS["sgd"](model.parameters()), 2) for model in (split, plain)])


@MESHES
@on_ranks(3)
def test_autocast_and_dropout_keep_the_ranks_in_step(mesh):
    model = tpkit.parallelize(tiny_decoders.build("llama", attention_dropout=0.5).train(), **mesh)
    with torch.autocast("cpu"):
        first, second = (model(**tiny_decoders.inputs()) for _ in range(2))
    first.loss.backward()
    assert first.logits.dtype == torch.bfloat16 and not first.logits.equal(second.logits)
    for x in (first.logits.detach(), model.model.norm.weight.grad):
        assert x.equal(tpkit.broadcast(x, 0))


@pytest.mark.parametrize(("size", "mesh"), [(3, {"tp": 3}), (2, {"sp": 2})], ids=["tp", "sp"])
def test_compile_captures_one_graph(size, mesh):
    model = tiny_decoders.build("llama", num_hidden_layers=1)

    @on_ranks(size)
    def on_each():
        plain, split = pair(model, **mesh)
        compiled = torch.compile(split, backend="aot_eager", fullgraph=True)
        for tokens in (11, 7):
            ids = tiny_decoders.inputs()["input_ids"][:, :tokens].clone()
            losses = [m(input_ids=ids, labels=ids, use_cache=False).loss for m in (compiled, plain)]
            close(*losses)
            torch.autograd.backward(losses)
        close(*[[tpkit.gather(p.grad) for p in m.parameters()] for m in (split, plain)])

    on_each()


@pytest.mark.parametrize("kind", ["llama", "phi3", "mixtral", "gemma2", "gpt2"])
@on_ranks(3)
def test_load_shares_then_save_the_whole(kind, tmp_path):
    plain = tiny_decoders.build(kind)
    if dist.get_rank() == 0:
        plain.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    dist.barrier()
    split = tpkit.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "in", tp=3)
    close(split(**tiny_decoders.inputs()).logits, plain(**tiny_decoders.inputs()).logits)
    tpkit.save_pretrained(split, tmp_path / "out")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(saved.state_dict(), plain.state_dict(), rtol=0, atol=0)
    before = tpkit.full_state_dict(split)

    for model in (plain, split):  # The fused step finds its weights by their device, in C++.
        optimizer, scaler = OPTIMIZERS["fused"](model.parameters()), torch.amp.GradScaler("cpu")
        scaler.scale(model(**tiny_decoders.inputs()).loss).backward()
        scaler.step(optimizer)
    close(tpkit.full_state_dict(split), plain.state_dict())
    assert_close(before, saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["Flux2Transformer2DModel", "WanTransformer3DModel"])
@on_ranks(3)
def test_load_and_save_a_diffusers_model(name, tmp_path):
    family, plain = getattr(diffusers, name), tiny_diffusers.build(name)
    if dist.get_rank() == 0:
        plain.save_pretrained(tmp_path / "transformer")
    dist.barrier()
    options = {"subfolder": "transformer", "dtype": torch.bfloat16}
    split, plain = (
        tpkit.from_pretrained(family, tmp_path, **options),
        family.from_pretrained(tmp_path, **options),
    )
    tpkit.save_pretrained(split, tmp_path / "out")
    saved = family.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert_close(saved.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_close(dict(split.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0)


@on_ranks(2)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    plain, split = pair(tiny_decoders.build("llama", tie_word_embeddings=True))
    state = {key: x + 1 for key, x in plain.state_dict().items()}
    file, norm = tmp_path / f"{dist.get_rank()}.safetensors", "model.norm.weight"
    for wrong, words in (
        ({key: x for key, x in state.items() if key != norm}, f"lacks {norm}"),
        (state | {norm: torch.ones(3)}, rf"{norm} has shape \[3\]"),
        (state | {norm: state[norm].to(torch.float8_e4m3fn)}, "quantised"),
        (state | {"scale": torch.ones(1)}, "has scale"),
        (state | {"lm_head.weight": -state["lm_head.weight"]}, "ties lm_head.weight"),
    ):
        safetensors.torch.save_file(wrong, file)
        with pytest.raises(ValueError, match=words):
            tpkit.load_checkpoint(split, file)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot read"):
        tpkit.load_checkpoint(split, file)
    assert_close(tpkit.full_state_dict(split), plain.state_dict(), rtol=0, atol=0)


@on_ranks(4)
def test_data_parallel_replicas():
    rank, ids = dist.get_rank(), tiny_decoders.inputs()["input_ids"]
    replica = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    across = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    plain, split = pair(tiny_decoders.build("llama"), group=replica)
    plain(ids, labels=ids).loss.backward()
    split(ids[rank // 2][None], labels=ids[rank // 2][None]).loss.backward()
    for p, q in zip(split.parameters(), plain.parameters()):
        own = p.grad.to_local() if isinstance(p, tpkit.ShardedTensor) else p.grad
        dist.all_reduce(own, dist.ReduceOp.AVG, across)
        close(tpkit.gather(p.grad), q.grad)
    wrapped = torch.nn.parallel.DistributedDataParallel(
        split, process_group=across, init_sync=False
    )
    with pytest.raises(tpkit.UnsupportedError, match="DistributedDataParallel"):
        wrapped(ids)


def test_a_rank_needs_little_more_memory_than_its_share(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 8000, "vocab_size": 16000, "head_dim": 128}

    def save():
        tiny_decoders.build("llama", **sizes).save_pretrained(tmp_path / "large")
        tiny_decoders.build("llama").save_pretrained(tmp_path / "small")

    def load():
        tpkit.from_pretrained(transformers.LlamaForCausalLM, tmp_path / "small")  # Its imports.
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        model = tpkit.from_pretrained(transformers.LlamaForCausalLM, tmp_path / "large")
        grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
        return grown / sum(p.to_local().nbytes for p in model.parameters() if p.ndim == 2)

    run(1, save)
    assert all(0.8 < ratio < 1.2 for ratio in run(3, load))
