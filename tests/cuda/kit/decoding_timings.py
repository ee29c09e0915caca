"""Times whole decoding steps of a Llama of 8B's shape through the command, against the targets."""

import argparse
import importlib.util
import re
import shutil
import subprocess
import time
from pathlib import Path

import made_up_llama
import torch
from torch_timings import milliseconds


def our_rate(tpkit: Path, model: Path, shape: tuple[int, int], steps: int, *flags: str) -> float:
    """Tokens a second, after prompts of that shape."""
    prompts = model / "prompts.safetensors"
    made_up_llama.save(prompts, {"input_ids": torch.randint(32, shape)})
    sizes = ["--input", str(prompts), "--generate", str(steps + 1), "--activations", "full"]
    command = [str(tpkit), "run", str(model), "--device", "cuda", *sizes, *flags]
    report = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return float(re.findall(r"decoding: \d+ tokens, ([\d.]+) tokens/s", report)[0])


def transformers_rate(shape: str, prompt: int, steps: int) -> float:
    import transformers

    config = transformers.LlamaConfig(**made_up_llama.config_of(shape), eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        model.generate(torch.randint(32, (1, prompt)), max_new_tokens=count, do_sample=False).cpu()
        return time.perf_counter() - start

    seconds(2)
    return steps / (seconds(steps + 1) - seconds(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tpkit", type=Path)
    parser.add_argument("scratch", type=Path, help="a folder with room for 17 GB")
    parser.add_argument("--simulated", action="store_true", help="tiny sizes, to rehearse")
    given = parser.parse_args()
    shape, prompt, steps, many = (
        ("tiny", 5, 6, (3, 9)) if given.simulated else ("8B", 1024, 400, (64, 4096))
    )
    torch.set_default_device("cpu" if given.simulated else "cuda")
    if given.simulated:
        print("These timings are from the simulator and mean nothing.")

    large = torch.ones(1 << (10 if given.simulated else 30))
    bandwidth = large.nbytes / milliseconds(large.sum, 5) * 1e3
    del large
    print(f"PyTorch's sum reads {bandwidth / 1e12:.2f} TB/s")

    def timed(name: str, model: Path, read: float, size: tuple[int, int], *flags: str) -> float:
        torch.cuda.empty_cache()
        rate = our_rate(given.tpkit, model, size, steps, *flags)
        share = read * rate / size[0] / bandwidth
        print(f"{name}: {rate:.0f} tokens/s, {share:.0%} of that bandwidth", flush=True)
        return rate

    width, _, heads, kv_heads, blocks, _ = made_up_llama.SHAPES[shape]
    token_bytes = 4 * blocks * kv_heads * width // heads
    one, cache = (1, prompt), token_bytes * (prompt + steps / 2)
    model = given.scratch / "timed"
    read = made_up_llama.write(model, shape)
    dense = timed("one sequence in bf16 (target 80%)", model, read + cache, one)
    timed("the same without graphs", model, read + cache, one, "--no-graphs")
    caches = token_bytes * many[0] * (many[1] + steps / 2)
    timed(f"{many[0]} sequences of {many[1]} (target 70%)", model, read + caches, many)
    shutil.rmtree(model)
    read = made_up_llama.write(model, shape, nvfp4=True)
    packed = timed("one sequence in NVFP4", model, read + cache, one)
    shutil.rmtree(model)
    print(f"NVFP4 is {packed / dense:.2f}x bf16 (target 2.5x)")
    if importlib.util.find_spec("transformers"):
        ratio = dense / transformers_rate(shape, prompt, steps // 4)
        print(f"bf16 is {ratio:.2f}x transformers (target 2x)")
    else:
        print("skipped: the comparison with transformers, which is not installed")


if __name__ == "__main__":
    main()
