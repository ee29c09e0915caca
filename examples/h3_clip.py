"""Makes a MiniMax-H3 clip: diffusers encodes and decodes, and the tpkit command samples.

pip install torch torchvision transformers diffusers accelerate av
python examples/h3_clip.py MODEL "A fox in the snow" clip.mp4 [-n PROCESSES] [flags of tpkit sample]
"""

import argparse
import gc
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from diffusers.modular_pipelines import SequentialPipelineBlocks
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3Blocks
from diffusers.utils import encode_video, load_image
from safetensors.torch import load_file, save_file

FRAMES_PER_SECOND = 24


def run_steps(arguments: argparse.Namespace, steps: list[str], **inputs: Any) -> dict[str, Any]:
    """Runs some steps of diffusers' pipeline, and frees their models again."""
    every = MiniMaxH3Blocks().sub_blocks
    blocks = SequentialPipelineBlocks.from_blocks_dict({step: every[step] for step in steps})
    pipeline = blocks.init_pipeline(str(arguments.model))
    pipeline.load_components(dtype=torch.bfloat16)
    values = dict(pipeline.to(arguments.torch_device)(**inputs).values)
    del pipeline
    gc.collect()
    torch.cuda.empty_cache()
    return values


def encode(arguments: argparse.Namespace) -> dict[str, torch.Tensor]:
    """The request for `tpkit sample`."""
    paths = {"image": arguments.first_frame, "last_image": arguments.last_frame}
    images = {name: load_image(path) for name, path in paths.items() if path}
    values = run_steps(
        arguments,
        ["before_encode", "text_encoder", "vae_encoder"],
        prompt=arguments.prompt,
        width=arguments.width,
        height=arguments.height,
        **images,
    )
    request = {name: values[name] for name in ("prompt_embeds", "text_token_tags")}
    if images:
        for anchor, frame in zip(values["keyframe_anchors"], values["condition_latents"]):
            request[f"{anchor}_frame"] = frame
    return {name: tensor.cpu().contiguous() for name, tensor in request.items()}


def decode(arguments: argparse.Namespace, latents: dict[str, torch.Tensor]) -> None:
    values = run_steps(arguments, ["decode"], output_type="pil", **latents)
    encode_video(
        values["videos"][0],
        fps=FRAMES_PER_SECOND,
        output_path=str(arguments.output),
        audio=values["audio"][0].cpu(),
        audio_sample_rate=values["sampling_rate"],
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", type=Path, help="diffusers' folder of the whole pipeline")
    parser.add_argument("prompt")
    parser.add_argument("output", type=Path, help="the video file to write")
    parser.add_argument("--width", type=int, default=1344)
    parser.add_argument("--height", type=int, default=768)
    parser.add_argument("--frames", type=int, default=124)
    parser.add_argument("--first-frame", help="an image for the clip to start from")
    parser.add_argument("--last-frame", help="an image for it to end on")
    parser.add_argument("--transformer", help="another checkpoint to sample with, such as in NVFP4")
    parser.add_argument("--torch-device", default="cpu", help="for the text encoder and the VAEs")
    parser.add_argument("-n", dest="processes", help="run under mpirun with so many processes")
    parser.add_argument("--tpkit", default=Path(__file__).resolve().parents[1] / "build/bin/tpkit")
    arguments, flags = parser.parse_known_args()

    # The latents are the costly part, so they are kept in case the decoding fails.
    latents = arguments.output.with_suffix(".latents.safetensors")
    with tempfile.TemporaryDirectory() as folder:
        request = Path(folder, "request.safetensors")
        save_file(encode(arguments), request)
        command = ["mpirun", "-n", arguments.processes] if arguments.processes else []
        command += [
            arguments.tpkit,
            "sample",
            arguments.transformer or arguments.model / "transformer",
        ]
        command += ["--input", request, "--output", latents, *flags]
        command += [
            f"--{name}={getattr(arguments, name)}" for name in ("width", "height", "frames")
        ]
        status = subprocess.run(command, check=False).returncode
    if status == 0:
        decode(arguments, load_file(latents, device=arguments.torch_device))
    return status


if __name__ == "__main__":
    sys.exit(main())
