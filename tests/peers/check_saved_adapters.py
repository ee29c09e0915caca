"""Has PEFT load the adapters that tpkit trains, and compares its logits with tpkit's.

pip install torch transformers peft safetensors
python tests/peers/check_saved_adapters.py [build/bin/tpkit]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
TPKIT = sys.argv[1] if len(sys.argv) > 1 else FIXTURES.parents[1] / "build/bin/tpkit"


def check(base, *flags):
    case = FIXTURES / base / "case.safetensors"
    with tempfile.TemporaryDirectory() as scratch:
        run, output = Path(scratch, "run"), Path(scratch, "out")
        for command in (
            ["train", *flags, "--steps", 3, "--lr", 0.05, "--ranks", 3, "--save", run],
            ["run", "--lora", run, "--output", output],
        ):
            arguments = [TPKIT, command[0], FIXTURES / base, "--input", case, *command[1:]]
            subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL)
        model = AutoPeftModelForCausalLM.from_pretrained(
            run, dtype=torch.float32, experts_implementation="eager"
        )
        theirs, ours = model(load_file(case)["input_ids"]).logits, load_file(output)["logits"]
    difference = ((theirs - ours).abs().max() / ours.abs().max()).item()
    print(f"{base} {Path(str(flags[-1])).name}: {difference:.1e}")
    return difference < 1e-4


def main():
    results = [
        check("llama_biased", "--lora-rank", 2, "--lora-dropout", 0.1),
        check("llama_biased", "--lora", FIXTURES / "adapters/llama/peft"),
        check("experts/qwen3_moe", "--lora-rank", 2),
        check("experts/qwen3_moe", "--lora-targets", "gate,q_proj"),
    ]
    # PEFT cannot resize the base by itself, and tpkit does not train biases.
    left_out = {"added_tokens", "biases", "lora_bias"}
    for kind in sorted((FIXTURES / "adapter_kinds").iterdir()):
        base = json.loads((kind / "adapter_config.json").read_text())["base_model_name_or_path"]
        results += [] if kind.name in left_out else [check(base, "--lora", kind)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
