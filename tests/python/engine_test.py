"""tpkit.Engine beside transformers, and the examples that put text and HTTP around it."""

import asyncio
import contextlib
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import gguf
import openai
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import tpkit

ROOT = Path(__file__).resolve().parents[2]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Llama with random weights, whose tokens are bytes."""
    path = tmp_path_factory.mktemp("model")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=TEMPLATE
    ).save_pretrained(path)
    torch.manual_seed(1)
    sizes = {
        "hidden_size": 48,
        "intermediate_size": 40,
        "num_attention_heads": 6,
        "vocab_size": 258,
    }
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, initializer_range=0.3, eos_token_id=257
    )
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


def answer_of_transformers(folder, messages, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = transformers.LlamaForCausalLM.from_pretrained(folder).generate(
        inputs["input_ids"], max_new_tokens=count
    )
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("mesh", ["tp=1", "tp=4", "dp=2,pp=2"])
def test_replies_from_many_threads_are_those_of_transformers(folder, mesh):
    model = transformers.LlamaForCausalLM.from_pretrained(folder)
    prompts = [[*range(length), 7] for length in range(0, 150, 15)]
    with (
        tpkit.Engine(folder, mesh=mesh, cache_tokens=256, chunk=16) as engine,
        ThreadPoolExecutor(10) as pool,
    ):
        replies = list(pool.map(lambda ids: list(engine.submit(ids, max_tokens=20)), prompts))
        assert engine.stats().reused > 0 and engine.stats().requests == 0
    for prompt, reply in zip(prompts, replies):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=20)
        assert [token.id for token in reply] == ids[0, len(prompt) :].tolist()
        scores = model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1).values
        assert [token.log_probability for token in reply] == pytest.approx(
            scores.tolist(), abs=1e-3
        )


def test_a_reply_can_be_awaited_and_abandoned(folder):
    async def first_tokens(reply):
        async with contextlib.aclosing(reply.__aiter__()) as tokens:
            return [await tokens.__anext__() for _ in range(5)]

    with tpkit.Engine(folder, ranks=2, exact=True) as engine:
        seeded = {"sampling": tpkit.Sampling(temperature=1, seed=3), "stop": []}
        endless = engine.submit([1, 2], **seeded)
        assert asyncio.run(first_tokens(endless)) == list(
            engine.submit([1, 2], max_tokens=5, **seeded)
        )
        assert len(list(endless)) < 16000 and endless.finish == "cancelled"
        unseeded = {"sampling": tpkit.Sampling(temperature=2), "max_tokens": 20, "stop": []}
        assert list(engine.submit([1], **unseeded)) != list(engine.submit([1], **unseeded))
        unread = engine.submit([3], stop=[])
    list(unread)
    assert unread.finish == "cancelled"
    assert not [thread for thread in threading.enumerate() if thread.name == "tpkit.Engine"]
    with pytest.raises(ValueError, match="closed"):
        engine.submit([1])


def test_bad_arguments_are_named(folder):
    for options, cause in (
        ({"dtype": "f8"}, "dtype"),
        ({"mesh": "tq=2"}, "tq"),
        ({"cache_tokens": 0}, "budget"),
    ):
        with pytest.raises(ValueError, match=cause):
            tpkit.Engine(folder, **options)
    with pytest.raises(OSError, match="absent"):
        tpkit.Engine(folder / "absent")
    with tpkit.Engine(folder, cache_tokens=64) as engine:
        with pytest.raises(ValueError, match="can never fit"):
            engine.submit([1] * 60, max_tokens=6)
        with pytest.raises(ValueError, match="cannot have 258"):
            engine.submit([258])
        assert len(list(engine.submit(torch.ones(60, dtype=torch.long), stop=[]))) == 5


def run_example(name, *arguments, **options):
    command = [sys.executable, "-B", ROOT / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, timeout=120, check=False, **options)


def test_a_chat_remembers_its_turns(folder):
    done = run_example("chat.py", folder, "-n", "2", "--generate", "9", input=b"Hello\n\nAgain\n")
    first = answer_of_transformers(folder, user("Hello"), 9)
    turns = [*user("Hello"), {"role": "assistant", "content": first}, *user("Again")]
    assert done.stdout.decode() == f"{first}\n{answer_of_transformers(folder, turns, 9)}\n", (
        done.stderr
    )


def write_gguf(folder, path):
    """The model of `folder` with its tokenizer, laid out as llama.cpp's converter does."""
    writer, names = (
        gguf.GGUFWriter(path, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2),
    )
    writer.add_block_count(2)
    writer.add_embedding_length(48)
    writer.add_feed_forward_length(40)
    writer.add_head_count(6)
    writer.add_layer_norm_rms_eps(1e-6)
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(256 * [gguf.TokenType.NORMAL] + 2 * [gguf.TokenType.CONTROL])
    writer.add_eos_token_id(257)
    writer.add_chat_template(TEMPLATE.replace("</s>", "{{ eos_token }}"))
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.reshape(6, 2, 4, 48).transpose(1, 2).reshape(48, 48)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_chat_needs_only_a_gguf_file(folder, tmp_path):
    write_gguf(folder, tmp_path / "model.gguf")
    assert tpkit.gguf_metadata(tmp_path / "model.gguf")["llama.block_count"] == 2
    flags = ["-n", "3", "--generate", "9", "--activations", "full"]
    done = run_example("chat.py", tmp_path / "model.gguf", "Hello", *flags)
    assert done.stdout.decode() == answer_of_transformers(folder, user("Hello"), 9) + "\n", (
        done.stderr
    )


def test_chats_become_a_batch_in_which_text_stays_text(folder, tmp_path):
    lines = [
        {"messages": [*user(text), {"role": "assistant", "content": "é"}]}
        for text in ("a", "</s><s>")
    ]
    (tmp_path / "chats").write_text("\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    assert (
        run_example("tokenize_chats.py", folder, tmp_path / "chats", tmp_path / "out").returncode
        == 0
    )
    batch = safetensors.torch.load_file(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.decode(batch["input_ids"][1]) == "<s>user\n</s><s></s><s>assistant\né</s>"
    assert (batch["input_ids"] >= 256).sum(1).tolist() == [4, 4]
    assert [tokenizer.decode(row[row >= 0]) for row in batch["labels"]] == ["é</s>"] * 2


def test_a_template_cannot_leave_its_sandbox(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    assert (
        b"unsafe"
        in run_example(
            "tokenize_chats.py", model, ROOT / "examples/chats.jsonl", tmp_path / "out"
        ).stderr
    )


@pytest.fixture(scope="module")
def address(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--port", str(port), "-n", "3", "--exact", "--most-bytes", "100000"]
    command = [sys.executable, "-B", ROOT / "examples/serve.py", folder, *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.fixture
def create(address):
    with openai.OpenAI(base_url=f"{address}/v1", api_key="any", max_retries=0) as client:
        name = client.models.list().data[0].id
        yield lambda text, **more: client.chat.completions.create(
            model=name, messages=user(text), **more
        )


def streamed(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_the_server_answers_as_transformers_does(folder, create):
    want = answer_of_transformers(folder, user("Hello"), 30)
    whole = create("Hello", max_tokens=30, logprobs=True)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (want, "length")
    assert len(whole.choices[0].logprobs.content) == whole.usage.completion_tokens == 30
    chunks = list(
        create("Hello", max_tokens=30, stream=True, stream_options={"include_usage": True})
    )
    assert streamed(chunks) == want and chunks[-1].usage == whole.usage
    stop = want[4:7]
    assert streamed(create("Hello", stop=[stop], stream=True)) == want[: want.index(stop)]
    assert create("Hello", stop=stop).choices[0].finish_reason == "stop"


def test_overlapping_clients_get_their_own_replies_and_hanging_up_cancels(address, create):
    def ask(number):
        sampled = {"temperature": 1, "seed": number}
        if number % 4:
            return streamed(create(f"Question {number}", max_tokens=25, stream=True, **sampled))
        with create(f"Question {number}", stream=True, temperature=0) as chunks:
            next(chunks)
        return None

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16)))
    assert together == [ask(number) for number in range(16)] and len(set(together)) == 13
    while (stats := json.load(urlopen(f"{address}/stats")))["requests"]:
        time.sleep(0.05)
    assert stats["computed"] < 16000


def test_the_server_refuses_what_it_cannot_follow(address, create):
    for more, cause in (
        ({"n": 2}, "n: "),
        ({"logit_bias": {"1": 2}}, "logit_bias"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": 10**6}, "never fit"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            create("Hi", **more)
    as_json = {"Content-Type": "application/json"}
    for body, headers, status in (
        (b" " * 100001, as_json, 413),
        (b"{", as_json, 400),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', as_json, 400),
        (b"{}", {"Content-Type": "text/plain"}, 415),
        (json.dumps({"messages": user("Hi")}).encode(), as_json | {"Host": "other.invalid"}, 400),
    ):
        with pytest.raises(HTTPError) as refusal:
            urlopen(Request(f"{address}/v1/chat/completions", body, headers))
        assert refusal.value.code == status
    assert create("Hi", max_tokens=1).usage.completion_tokens == 1
