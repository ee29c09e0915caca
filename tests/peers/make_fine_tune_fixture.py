"""Writes tests/fixtures/fine_tune: two data files, and what PyTorch gives when it trains on them.

The settings are those of RECIPE in tests/command/fine_tune_test.py. Needs torch and transformers.
"""

from fnmatch import fnmatchcase
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
STEPS, BATCH, SEED, WARMUP, RATE = 9, 3, 7, 2, 0.01
FROZEN = ("*.embed_tokens.*", "model.layers.0.self_attn.*", "*.1.input_layernorm.weight")


def split_mix(state):
    while True:
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        mixed = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
        yield mixed ^ mixed >> 31


def batches(rows):
    for epoch in range(STEPS):
        numbers = split_mix(next(split_mix(SEED)) % (2**63 - 1) ^ epoch)
        order = list(range(rows))
        for last in range(rows - 1, 0, -1):
            other = next(numbers) % (last + 1)
            order[last], order[other] = order[other], order[last]
        yield from (order[start : start + BATCH] for start in range(0, rows, BATCH))


def examples(rows, tokens):
    """Every row has its own padding, positions and packing, and there are no labels."""
    places, numbers = torch.arange(tokens), torch.arange(rows)[:, None]
    return {
        "input_ids": torch.randint(1, 19, (rows, tokens)),
        "attention_mask": (places < tokens - numbers % 5).long(),
        "position_ids": places * (1 + numbers % 3),
        "sequence_ids": (places > 1 + numbers % 4).long(),
    }


def loss_of(model, data, rows, across_sequences=False):

    ids, mask, positions, sequences = (tensor[rows] for tensor in data.values())
    seen = ((sequences[:, :, None] == sequences[:, None]) & mask[:, None].bool()).tril()
    ignored = mask == 0
    if not across_sequences:
        ignored[:, 1:] |= sequences[:, 1:] != sequences[:, :-1]
    return model(
        ids,
        attention_mask=torch.where(seen, 0.0, -1e30)[:, None],
        position_ids=positions,
        labels=ids.masked_fill(ignored, -100),
    ).loss


def fine_tune(run, folder, training, validation, steps_across_sequences=0):

    model = transformers.LlamaForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    for name, weight in model.named_parameters():
        weight.requires_grad = not any(fnmatchcase(name, pattern) for pattern in FROZEN)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.dim() > 1], "weight_decay": 2},
        {"params": [weight for weight in trained if weight.dim() == 1], "weight_decay": 0},
    ]
    optimiser = torch.optim.AdamW(groups, lr=RATE, betas=(0.8, 0.95), eps=1e-4)
    schedule = transformers.get_scheduler(
        "cosine_with_min_lr", optimiser, WARMUP, STEPS, {"min_lr_rate": 0.1}
    )
    log = {"loss": [], "learning_rate": [], "gradient_norm": [], "validation_loss": []}
    for step, rows in zip(range(STEPS), batches(len(training["input_ids"]))):
        loss = loss_of(model, training, rows, step < steps_across_sequences)
        loss.backward()
        log["loss"].append(loss.item())
        log["learning_rate"].append(schedule.get_last_lr()[0])
        log["gradient_norm"].append(torch.nn.utils.clip_grad_norm_(trained, 0.5).item())
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        log["validation_loss"].append(loss_of(model, validation, slice(None)).item())
    return {f"{run}.{key}": torch.tensor(values) for key, values in log.items()}


def rates_of(decay):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule = transformers.get_scheduler(decay, optimiser, 3, 11)
    return torch.tensor([schedule.lr_lambdas[0](step) for step in range(12)], dtype=torch.float32)


def main():
    torch.manual_seed(1)
    training, validation = examples(10, 11), examples(7, 9)
    expected = {decay: rates_of(decay) for decay in ("constant_with_warmup", "linear", "cosine")}
    for model in ("llama_tied", "llama_biased", "snapshot_v1"):
        expected |= fine_tune(model, FIXTURES / model, training, validation)
    # The six steps in that snapshot also counted the first label of a packed sequence.
    expected |= fine_tune("snapshot_v2", FIXTURES / "snapshot_v1", training, validation, 6)

    folder = FIXTURES / "fine_tune"
    folder.mkdir(exist_ok=True)
    for name, tensors in (("case", training), ("validation", validation), ("expected", expected)):
        save_file(tensors, folder / f"{name}.safetensors")


if __name__ == "__main__":
    main()
