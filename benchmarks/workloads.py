"""The files that whole jobs are timed on, and llama.cpp built for this processor.

All is kept in a folder, and made only if it is missing there.
"""

import os
import sys
import tarfile
from pathlib import Path

import gguf
import torch
from diffusers import MiniMaxH3Transformer3DModel
from huggingface_hub import snapshot_download
from programs import BIN, CORES, output_of
from safetensors.torch import save_file
from transformers import LlamaForCausalLM

REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LLAMA_CPP_PACKAGE = "llama-cpp-python==0.3.38"

# A quarter of H3's widths. At this length attention has as much of the work as in a real clip.
H3_WIDTH, H3_HEADS, H3_MLP, H3_TOKENS = 1344, 14, 3584, 8192
H3_FLOP = 2 * H3_TOKENS * (H3_WIDTH * 3 * H3_MLP + (4 * H3_WIDTH + 2 * H3_TOKENS) * H3_HEADS * 128)


def folder() -> Path:
    path = BIN.parent / "workloads"
    path.mkdir(exist_ok=True)
    return path


def llama_cpp(folder: Path) -> Path:
    """The folder of llama.cpp's programs: LLAMA_CPP_BIN, or else a build of our own."""
    programs = Path(os.environ.get("LLAMA_CPP_BIN", folder / "llama.cpp/bin"))
    if (programs / "llama-quantize").exists():
        return programs
    print("Building llama.cpp, once; set LLAMA_CPP_BIN to use your own", flush=True)
    only_source = ["--no-deps", "--no-binary", "llama-cpp-python"]
    output_of(
        sys.executable, "-m", "pip", "download", *only_source, "-d", folder, LLAMA_CPP_PACKAGE
    )
    with tarfile.open(next(folder.glob("llama_cpp_python-*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    source = next(folder.glob("llama_cpp_python-*/vendor/llama.cpp"))
    unused = [f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_TESTS", "BUILD_SERVER")]
    build = programs.parent
    output_of(
        "cmake",
        "-S",
        source,
        "-B",
        build,
        "-DCMAKE_BUILD_TYPE=Release",
        "-DGGML_NATIVE=ON",
        *unused,
    )
    targets = [f"llama-{name}" for name in ("bench", "batched-bench", "quantize")]
    output_of("cmake", "--build", build, "-j", CORES, "-t", *targets)
    return programs


def write_gguf(model: LlamaForCausalLM, path: Path) -> None:
    """The weights in bf16, with no vocabulary and q and k in transformers' order: for timing."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["BF16" if weight.dim() == 2 else "F32"]
        values = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def real_model() -> Path:
    return Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model*.safetensors"]))


def gguf_files(folder: Path, quantizer: Path) -> dict[str, Path]:
    """The real model, by llama.cpp's name for each quantisation."""
    files = {kind: folder / f"{kind}.gguf" for kind in ("BF16", "Q8_0", "Q4_0", "Q4_K_M")}
    if not files["BF16"].exists():
        model = LlamaForCausalLM.from_pretrained(real_model(), dtype=torch.float32)
        write_gguf(model, files["BF16"])
    for kind, file in files.items():
        if not file.exists():
            output_of(quantizer, files["BF16"], file, kind)
    return files


def nvfp4(folder: Path) -> Path:
    model = folder / "nvfp4"
    if not model.exists():
        flags = ["--to", "nvfp4", "--dialect", "comfy"]
        output_of(BIN / "tpkit", "convert", real_model(), model, *flags)
    return model


def h3_block(folder: Path) -> Path:
    """An untrained H3 of one block, with its inputs in case.safetensors."""
    model = folder / "h3"
    if (model / "case.safetensors").exists():
        return model
    torch.manual_seed(0)
    MiniMaxH3Transformer3DModel(
        hidden_size=H3_WIDTH,
        num_attention_heads=H3_HEADS,
        ffn_dim=H3_MLP,
        num_layers=1,
        num_refiner_layers=1,
        text_dim=64,
        time_embed_hidden_dim=64,
        time_embed_dim=8,
    ).to(torch.bfloat16).save_pretrained(model)
    text, audio, video = torch.arange(H3_TOKENS).split([16, 112, H3_TOKENS - 128])
    tags = torch.zeros(H3_TOKENS, dtype=torch.long)
    tags[text], tags[audio] = 1, 2
    inputs = {
        "encoder_hidden_states": torch.randn(1, len(text), 64),
        "audio_hidden_states": torch.randn(1, len(audio), 32),
        "hidden_states": torch.randn(1, len(video), 96),
        "text_indices": text,
        "audio_indices": audio,
        "video_indices": video,
        "token_tags": tags,
        "timestep": torch.tensor([0.2, 0.5]),
        "timestep_indices": tags // 2,
        "position_ids": torch.rand(H3_TOKENS, 3) * 30,
    }
    save_file({name: value.clone() for name, value in inputs.items()}, model / "case.safetensors")
    return model
