"""Makes starcoder2/: a small seeded model with transformers' logits, for examples/starcoder2.cpp.

pip install torch transformers safetensors
cd tests/manual && python make_starcoder2.py
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

torch.manual_seed(1)
torch.set_grad_enabled(False)
sizes = {"vocab_size": 31, "hidden_size": 24, "intermediate_size": 19, "num_hidden_layers": 2}
heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "sliding_window": 5}
special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
config = AutoConfig.for_model("starcoder2", **sizes, **heads, **special)
model = AutoModelForCausalLM.from_config(config).eval()
for parameter in model.parameters():
    parameter.normal_(std=0.4)
model.save_pretrained("starcoder2")
ids = torch.randint(31, (2, 13))
save_file({"input_ids": ids, "logits": model(ids).logits}, "starcoder2/case.safetensors")
Path("starcoder2/generation_config.json").unlink()
