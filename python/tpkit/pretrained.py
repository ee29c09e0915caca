"""`from_pretrained`: a model of transformers or diffusers, split before its weights are read."""

import os
from pathlib import Path
from typing import Any

import torch

from tpkit.checkpoint import empty_weights, load_checkpoint
from tpkit.errors import UnsupportedError
from tpkit.parallel import parallelize


def from_pretrained(
    family: Any,
    source: str | os.PathLike[str],
    *,
    subfolder: str = "",
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Any:
    """`parallelize(family.from_pretrained(source), **options)`, but a rank reads only its share.

    All ranks must call it.

    Args:
        family: A model class of transformers or diffusers, such as `AutoModelForCausalLM`.
        source: A folder, or a model's name on the Hugging Face Hub.
        dtype: By default the library's: the config's in transformers, and float32 in diffusers.
    """
    folder = Path(source)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        patterns = [str(Path(subfolder, name)) for name in ("*.json", "*.safetensors")]
        folder = Path(snapshot_download(os.fspath(source), allow_patterns=patterns))
    folder /= subfolder
    build = _from_diffusers if hasattr(family, "load_config") else _from_transformers
    with empty_weights():
        model = build(family, folder, dtype)
    if getattr(model.config, "quantization_config", None):
        raise UnsupportedError(
            f"{folder} is quantised; the tpkit command and C++ library run those"
        )
    parallelize(model.eval(), **options)
    load_checkpoint(model, folder, device=device, strict=False)
    return model.to(device)


def _from_transformers(family: Any, folder: Path, dtype: torch.dtype | None) -> Any:
    import transformers

    config = getattr(family, "config_class", transformers.AutoConfig).from_pretrained(folder)
    build = getattr(family, "_from_config", None) or family.from_config
    model = build(config, dtype=dtype or config.dtype)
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
