"""Makes a clip with diffusers' Wan pipeline, on any number of ranks.

Usage: torchrun --nproc_per_node 3 wan_on_ranks.py MODEL "A fox in the snow" fox.gif [--tp N]
"""

import argparse
import os

import torch
import torch.distributed as dist
from diffusers import WanPipeline
from diffusers.utils import export_to_gif

import tpkit

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("model", help="a folder, or a name such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
parser.add_argument("prompt")
parser.add_argument("output")
parser.add_argument("--tp", type=int, default=1, help="the ranks that divide the weights")
parser.add_argument("--shares", type=float, nargs="+", help="each rank's speed")
parser.add_argument(
    "--size", type=int, nargs=3, default=[832, 480, 33], metavar=("W", "H", "FRAMES")
)
parser.add_argument("--steps", type=int, default=30)
arguments = parser.parse_args()
width, height, frames = arguments.size

device, dtype = torch.device("cpu"), torch.float32
if torch.cuda.is_available():
    device, dtype = torch.device("cuda", int(os.environ["LOCAL_RANK"])), torch.bfloat16
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

pipeline = WanPipeline.from_pretrained(arguments.model, dtype=dtype)
sp = dist.get_world_size() // arguments.tp
tpkit.parallelize(pipeline.transformer, tp=arguments.tp, sp=sp, shares=arguments.shares)
pipeline.to(device)

clip = pipeline(
    arguments.prompt,
    width=width,
    height=height,
    num_frames=frames,
    num_inference_steps=arguments.steps,
    generator=torch.Generator().manual_seed(0),
    output_type="pil",
).frames[0]
if dist.get_rank() == 0:
    export_to_gif(clip, arguments.output)
dist.destroy_process_group()
