"""Loading and saving a split model of transformers or diffusers, in its library's format."""

import os
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
import torch.distributed as dist

from tpkit.checkpoint import empty_weights, full_state_dict, load_checkpoint
from tpkit.errors import PeerError, UnsupportedError
from tpkit.group import group_of, link_of
from tpkit.parallel import parallelize
from tpkit.stored import StoredTensors


def from_pretrained(
    family: Any,
    source: str | os.PathLike[str],
    *,
    subfolder: str = "",
    dtype: torch.dtype | Literal["auto"] | None = None,
    attn_implementation: str | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Any:
    """`parallelize(family.from_pretrained(source), **options)`, but a rank reads only its share.

    All ranks must call it.

    Args:
        family: A model class of transformers or diffusers, such as `AutoModelForCausalLM`.
        source: A folder, or a model's name on the Hugging Face Hub.
        dtype: By default the library's: the checkpoint's in transformers, and float32 in diffusers.
        attn_implementation: For transformers: "sdpa" or "eager".
    """
    folder = Path(source)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        patterns = [str(Path(subfolder, name)) for name in ("*.json", "*.safetensors")]
        folder = Path(snapshot_download(os.fspath(source), allow_patterns=patterns))
    folder /= subfolder
    if (folder / "adapter_config.json").exists():
        raise UnsupportedError(
            f"{folder} holds an adapter; load its base, then the adapter by PEFT"
        )
    wanted = None if dtype == "auto" else dtype
    with empty_weights():
        if hasattr(family, "load_config"):
            model = _from_diffusers(family, folder, wanted)
        else:
            model = _from_transformers(family, folder, wanted, attn_implementation)
    if getattr(model.config, "quantization_config", None):
        raise UnsupportedError(
            f"{folder} is quantised; the tpkit command and C++ library run those"
        )
    parallelize(model.eval(), **options)
    load_checkpoint(model, folder, device=device, strict=False)
    return model.to(device)


def save_pretrained(
    model: Any,
    folder: str | os.PathLike[str],
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> None:
    """Gathers a split model, and has the group's first rank run `model.save_pretrained`.

    All ranks must call it. They return once the files are written.
    """
    link = link_of(group_of(group))
    state = full_state_dict(model, only_rank=link.members[0])
    is_saved = False
    try:
        if link.group.rank == 0:
            with mock.patch.object(model, "state_dict", return_value=state):
                model.save_pretrained(folder, **options)
        is_saved = True
    finally:
        saved = link.agree("save_pretrained", "", is_saved)
    if not all(saved):
        raise PeerError(f"rank {link.members[0]} failed to save {folder}")


def _from_transformers(
    family: Any, folder: Path, dtype: torch.dtype | None, attention: str | None
) -> Any:
    import transformers

    config = getattr(family, "config_class", transformers.AutoConfig).from_pretrained(folder)
    build = getattr(family, "_from_config", None) or family.from_config
    dtype = dtype or config.dtype or StoredTensors(folder).float_type()
    model = build(config, dtype=dtype, attn_implementation=attention)
    for part, wide in model._get_dtype_plan(model.dtype).items():
        for name, x in model.state_dict(keep_vars=True).items():
            if part in name and x.is_floating_point():
                x.data = x.data.to(wide)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _from_diffusers(family: Any, folder: Path, dtype: torch.dtype | None) -> Any:
    config = family.load_config(folder)
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype or default)
    try:
        model = family.from_config(config)
    finally:
        torch.set_default_dtype(default)
    for name, x in model.state_dict(keep_vars=True).items():
        if x.is_floating_point() and set(model._keep_in_fp32_modules or ()) & set(name.split(".")):
            x.data = x.data.float()
    return model
