"""Times PyTorch on the work of `tpkit_gpu_checks --time`, and prints both against the targets."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

HIDDEN, HEADS, HEAD_DIM, FFN, PAIRS = 5376, 56, 128, 14336, 48


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def milliseconds(call: Callable[[], object], batch: int) -> float:
    """The median of five batches, after one to warm up."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(batch):
            call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / batch * 1e3)
    return statistics.median(times[1:])


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)[0].transpose(0, 1)


def forward_call(tokens: int, causal: bool) -> Callable[[], object]:
    q, k, v = random(tokens, 3, HEADS, HEAD_DIM).unbind(1)
    return lambda: attend(q, k, v, causal)


def backward_call(tokens: int, causal: bool) -> Callable[[], object]:
    q, k, v = (random(tokens, HEADS, HEAD_DIM).requires_grad_() for _ in range(3))
    out, d_out = attend(q, k, v, causal), random(tokens, HEADS, HEAD_DIM)
    return lambda: torch.autograd.grad(out, (q, k, v), d_out, retain_graph=True)


def best_attention(
    prepare: Callable[[int, bool], Callable[[], object]], tokens: int, causal: bool, batch: int
) -> float:
    times = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        try:
            with sdpa_kernel(backend):
                times.append(milliseconds(prepare(tokens, causal), batch))
        except RuntimeError:
            print(f"PyTorch has no {backend.name} here")
    return min(times)


def eager_block(tokens: int, batch: int) -> float:
    inner = HEADS * HEAD_DIM
    shapes = ((3 * inner, HIDDEN), (HIDDEN, inner), (2 * FFN, HIDDEN), (HIDDEN, FFN))
    to_qkv, to_out, to_inner, to_hidden = (random(n, k) * k**-0.5 for n, k in shapes)
    x, gain, table = random(tokens, HIDDEN), random(HEAD_DIM), random(2, 3, HIDDEN) / 2
    angles = random(tokens, 1, PAIRS)
    cos, sin = angles.cos(), angles.sin()

    def turned(heads: Tensor) -> Tensor:
        normed = functional.rms_norm(heads, (HEAD_DIM,), gain)
        a, b, rest = normed.split([PAIRS, PAIRS, HEAD_DIM - 2 * PAIRS], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    def attention(h: Tensor) -> Tensor:
        q, k, v = (h @ to_qkv.T).view(tokens, 3, HEADS, HEAD_DIM).unbind(1)
        return attend(turned(q), turned(k), v).flatten(1) @ to_out.T

    def mlp(h: Tensor) -> Tensor:
        gate, up = (h @ to_inner.T).split(FFN, -1)
        return (functional.silu(gate) * up) @ to_hidden.T

    def forward() -> Tensor:
        h = x
        for layer, (shift, scale, gate) in zip((attention, mlp), table):
            h = h + gate * layer(functional.rms_norm(h, (HIDDEN,)) * (1 + scale) + shift)
        return h

    return milliseconds(forward, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, help="what tpkit_gpu_checks --time printed")
    rows = [json.loads(line) for line in parser.parse_args().timings.read_text().splitlines()]
    ours = {row["case"]: row for row in rows}
    tokens, simulated = rows[0]["tokens"], rows[0]["simulated"]
    batch = 1 if simulated else 2
    torch.set_default_device("cpu" if simulated else "cuda")
    if simulated:
        print("These timings are from the simulator and mean nothing.")
    with torch.inference_mode():
        theirs = {
            "attention": best_attention(forward_call, tokens, False, batch),
            "causal attention": best_attention(forward_call, tokens, True, batch),
            "h3 block": eager_block(tokens, batch),
        }
    theirs["h3 block in FP8"] = theirs["h3 block"]
    theirs["attention backward"] = best_attention(backward_call, tokens, False, batch)
    theirs["causal attention backward"] = best_attention(backward_call, tokens, True, batch)

    for way in ("pack", "unpack"):
        print(f"{way}ing: {ours['copy']['ms'] / ours[way]['ms']:.0%} of a device copy")
    print(f"norm: {ours['norm']['rate'] / ours['copy']['rate']:.0%} of a device copy")
    print(
        f"one row in NVFP4: {ours['one row in bf16']['ms'] / ours['one row in NVFP4']['ms']:.2f}x"
    )
    for name, row in ours.items():
        if peer := theirs.get(name.removesuffix(" (cuDNN)")):
            print(
                f"{name}: {row['ms']:.2f} ms, {row['rate']:.0f} {row['unit']};"
                f" PyTorch {peer:.2f} ms; {peer / row['ms']:.2f}x its speed"
            )
    print("Targets on an H100: packing and norm 80%, NVFP4 2.5x, attention 1x, block 1.15x,")
    print("and in FP8 1.6x PyTorch's bf16.")


if __name__ == "__main__":
    main()
