"""The manual's Python programs, run as a user runs them: under torchrun, away from the sources."""

import os
import re
import subprocess
import sys
from pathlib import Path

import diffusers
import huggingface_hub
import numpy
import pytest
import tiny_diffusers
import tokenizers
import transformers
from PIL import Image, ImageSequence

ROOT = Path(__file__).resolve().parents[2]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def torchrun(ranks, script, *arguments, folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master_addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, f"--nproc_per_node={ranks}", script, *arguments],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readme(tmp_path):
    (program,) = blocks("README.md")
    name = re.search('name = "(.*)"', program)[1]
    try:
        huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    (tmp_path / "split.py").write_text(program)
    assert torchrun(2, "split.py", folder=tmp_path).count("The capital of France is Paris") == 2


def test_the_reference_page(tmp_path):
    """Its blocks follow on from one another. They read the small checkpoint that is made here."""
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "vocab_size": 50}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "llama")
    (tmp_path / "page.py").write_text("\n".join(blocks("docs/pytorch.md")))
    assert "3 ranks, output [2, 7, 64]" in torchrun(3, "page.py", folder=tmp_path)
    transformers.LlamaForCausalLM.from_pretrained(tmp_path / "tuned")


def test_the_engines_page(tmp_path):
    (tmp_path / "llama").symlink_to(ROOT / "tests/fixtures/llama_tied")
    (program,) = blocks("docs/engine.md")
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert re.fullmatch(r"(\[(\d+, ){7}\d+\] length\n){2}", printed)


def save_tiny_wan(folder):
    words = tokenizers.models.WordLevel({"<pad>": 0, "fox": 1}, unk_token="<pad>")
    tokenizer = tokenizers.Tokenizer(words)
    sizes = {"vocab_size": 2, "d_model": 12, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    diffusers.WanPipeline(
        transformer=tiny_diffusers.build("WanTransformer3DModel", in_channels=16, out_channels=16),
        tokenizer=transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, pad_token="<pad>"
        ),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)),
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1] * 4, num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    ).save_pretrained(folder)


def test_the_diffusers_guide(tmp_path):
    script = ROOT / "examples/wan_on_ranks.py"
    for block in blocks("docs/guides/diffusers-on-three-devices.md")[:-1]:
        assert block in script.read_text()
    save_tiny_wan(tmp_path / "wan")
    clips = []
    for ranks, shares in ((1, []), (3, ["--shares", "2", "1", "1"])):
        options = ["--size", "80", "32", "5", "--steps", "2", *shares]
        torchrun(ranks, script, "wan", "fox", "fox.gif", *options, folder=tmp_path)
        frames = ImageSequence.all_frames(Image.open(tmp_path / "fox.gif"))
        clips.append(numpy.array([frame.convert("RGB") for frame in frames], dtype=float))
    assert clips[0].shape == (5, 32, 80, 3) and clips[0].std() > 5
    assert abs(clips[1] - clips[0]).mean() < 1  # Of 255. A last bit can change a GIF's palette.
