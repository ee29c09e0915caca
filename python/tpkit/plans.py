"""Finds a model's plan, from what its library ships and from the usual names of modules."""

import inspect
import re
from typing import Any

from torch import nn

from tpkit.cuts import Colwise, Features, Heads, Interleaved, Plan, Rowwise, Segments, Tokens
from tpkit.errors import UnsupportedError

_USUAL_COLWISE = re.compile(
    r"(^|\.)((q|k|v|qkv|q_b|kv_b|gate|up|gate_up|add_[qkv])_proj|to_(q|k|v|qkv|kv|added_q?kv)"
    r"|net\.0\.proj|linear_in|c_attn|c_fc|fc1|w[13])$"
)
# With adaLN's modulations, which are a third of some diffusion models.
_USUAL_ROWWISE = re.compile(
    r"(^|\.)((o|down|c)_proj|(attn|attention)\.out_proj|to_out(\.0)?|to_add_out|net\.2|linear_out"
    r"|fc2|w2|norm(1|1_context)?\.linear|(img|txt)_mod\.1)$"
)
_KEYS_OR_VALUES = re.compile(r"(^|_)(k|v|key|value)(_proj)?$")
_STREAMS = ("hidden_states", "encoder_hidden_states", "audio_hidden_states")


def matches(model: nn.Module, pattern: str) -> list[str]:
    """The names of the modules that `pattern` stands for."""
    expression = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
    return [name for name, _ in model.named_modules() if expression.fullmatch(name)]


def weighted(module: nn.Module) -> Any:
    """The linear or embedding that `module` is, or that an adapter of PEFT's wraps; else None."""
    while hasattr(module, "base_layer"):
        module = module.get_submodule("base_layer")
    is_linear = isinstance(module, (nn.Linear, nn.Embedding)) or type(module).__name__ == "Conv1D"
    return module if is_linear else None


def feature_dims(module: nn.Module) -> tuple[int, int]:
    """The dimensions of a module's weight that hold its outputs and its inputs."""
    return (-2, -1) if isinstance(module, nn.Linear) else (-1, -2)


class TensorPlan:
    """Which linears tp divides and how, and after which of them the output is gathered."""

    def __init__(self, model: nn.Module, plan: Plan | None) -> None:
        self._model = model
        self._styles = self._given(plan) if plan else self._found()
        self.cuts = {name: self._segments(name) for name in self._styles}
        with_rows = {self._owner(name) for name in self._styles if self._is_rowwise(name)}
        self.gathered = [
            name
            for name, style in self._styles.items()
            if str(style).endswith("gather_output") and self._owner(name) not in with_rows
        ]

    def _given(self, plan: Plan) -> dict[str, Any]:
        styles = {}
        for pattern, style in plan.items():
            if not isinstance(style, Segments) and style not in ("colwise", "rowwise"):
                raise UnsupportedError(f"the plan's style {style!r} for {pattern!r} is not known")
            for name in matches(self._model, pattern):
                module = self._model.get_submodule(name)
                if weighted(module) is None:
                    kind = type(module).__name__
                    raise UnsupportedError(f"{name} is a {kind}, not a linear or an embedding")
                styles[name] = style
        return styles

    def _found(self) -> dict[str, Any]:
        """Any plan gives the right answer, so entries that tpkit has no use for are passed over."""
        model, styles = self._model, dict[str, Any]()
        for name, _ in model.named_modules():
            if _USUAL_COLWISE.search(name) or _USUAL_ROWWISE.search(name):
                styles[name] = "colwise" if _USUAL_COLWISE.search(name) else "rowwise"
        for prefix, module in model.named_modules():
            for pattern, style in (getattr(module, "_tp_plan", None) or {}).items():
                style = getattr(style, "value", style)  # diffusers' `Conditional`.
                if re.search("colwise|rowwise", _text(style)):
                    styles.update({_join(prefix, name): style for name in matches(module, pattern)})
        ends = {
            id(embedding_of(model, "input")): "rowwise",
            id(embedding_of(model, "output")): "colwise",
        }
        styles.update({name: ends[id(m)] for name, m in model.named_modules() if id(m) in ends})
        return {
            name: style for name, style in styles.items() if weighted(model.get_submodule(name))
        }

    def _is_rowwise(self, name: str) -> bool:
        return "rowwise" in _text(self._styles[name])

    def _owner(self, name: str) -> str:
        """The attention or MLP that a linear belongs to."""
        return re.sub(r"\.?(net\.0\.proj|net\.2|to_out\.0|[^.]+)$", "", name, count=1)

    def _size(self, name: str) -> int:
        module = weighted(self._model.get_submodule(name))
        return int(module.weight.shape[feature_dims(module)[self._is_rowwise(name)]])

    def _segments(self, name: str) -> Segments:
        style = self._styles[name]
        if isinstance(style, Segments):
            return style
        kind = Rowwise if self._is_rowwise(name) else Colwise
        path, size = self._owner(name), self._size(name)
        owner, module = self._model.get_submodule(path), weighted(self._model.get_submodule(name))
        below = (other for other, _ in owner.named_modules(prefix=path) if other in self._styles)
        inside = [other for other in below if self._owner(other) == path]
        inner = next((self._size(other) for other in inside if self._is_rowwise(other)), 0)

        if not isinstance(style, str):  # diffusers' packed styles.
            stored = "_tp_packed_row_blocks" if kind is Rowwise else "_tp_packed_col_blocks"
            blocks = style.blocks or getattr(module, stored, [1])
            attention = getattr(owner, "attn", owner)
            heads, width = getattr(attention, "heads", 0), getattr(attention, "head_dim", 0)
            sizes = [size * block // sum(blocks) for block in blocks]
            return kind(
                *[Heads(heads, width=width) if n == heads * width else Features(n) for n in sizes]
            )
        heads, kv_heads = _heads(owner, inner)
        if not heads or isinstance(module, nn.Embedding):
            is_fused = kind is Colwise and size == 2 * inner and path != ""
            return kind(*[Features()] * (2 if is_fused else 1))

        leaf, query, kv = name.rpartition(".")[2], Heads(heads), Heads(kv_heads, heads)
        if re.search("qkv|c_attn", leaf) and size % (heads + 2 * kv_heads) == 0:
            return kind(query, kv, kv)
        if leaf.endswith("_kv") and size % (2 * kv_heads) == 0:
            return kind(kv, kv)
        if _KEYS_OR_VALUES.search(leaf) and size % kv_heads == 0:
            return kind(kv)
        return kind(query) if size % heads == 0 else kind()


def _text(style: Any) -> str:
    return style if isinstance(style, str) else type(style).__name__.lower()


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix + name


def _number(owner: object, *names: str) -> int:
    return next((n for name in names if type(n := getattr(owner, name, None)) is int), 0)


def _heads(owner: nn.Module, inner: int) -> tuple[int, int]:
    """The query and KV heads of an attention whose output projection has `inner` inputs, or 0."""
    heads = _number(owner, "heads", "num_heads", "num_attention_heads", "n_heads", "n_head")
    width = _number(owner, "v_head_dim", "head_dim", "head_size", "dim_head")
    heads = heads or (inner // width if width else 0)
    kv_heads = _number(owner, "num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_heads")
    kv_heads = kv_heads or heads // (_number(owner, "num_key_value_groups") or 1)
    return heads, kv_heads if kv_heads and heads % kv_heads == 0 else heads


def embedding_of(model: nn.Module, end: str) -> nn.Module | None:
    """A language model's "input" embedding or "output" head."""
    try:
        module: nn.Module | None = getattr(model, f"get_{end}_embeddings")()
    except (AttributeError, NotImplementedError):
        return None
    return module


def experts_of(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that hold all of a layer's experts in tensors of [experts, rows, columns]."""
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(module._parameters.get("down_proj"), "ndim", 0) == 3
    }


def expert_cuts(experts: Any) -> dict[str, tuple[int, Segments]]:
    """The dimension and segments of each parameter, when every expert's features are divided.

    That balances the ranks' work however many experts there are, and wherever the tokens go.
    """
    name = "gate_up_proj" if "gate_up_proj" in experts._parameters else "up_proj"
    if name not in experts._parameters:
        return {}
    fused = 2 if name == "gate_up_proj" else 1
    up, down = experts._parameters[name], experts.down_proj
    is_transposed = getattr(experts, "is_transposed", up.shape[2] == fused * down.shape[1])
    outputs, inputs = (-1, -2) if is_transposed else (-2, -1)
    features = Features(alignment=8)  # The grouped product needs rows of whole 16 bytes.
    if getattr(experts, "is_concatenated", True):
        first = Segments(*[features] * fused)
    else:
        first = Interleaved(features)
    cuts = {
        name: (outputs, first),
        name + "_bias": (-1, first),
        "down_proj": (inputs, Segments(features)),
    }
    return {key: cut for key, cut in cuts.items() if experts._parameters.get(key) is not None}


def token_plan(model: nn.Module, plan: Plan | None) -> dict[str, Tokens]:
    """The modules at whose input sp divides the tokens. They stay divided from there on."""
    found = {}
    for pattern, style in (plan or {}).items():
        assert isinstance(style, Tokens)
        for name in matches(model, pattern):
            taken = inspect.signature(model.get_submodule(name).forward).parameters
            if missing := [argument for argument in style.arguments if argument not in taken]:
                raise UnsupportedError(f"the forward of {name} has no argument {missing[0]!r}")
            found[name] = style
    if plan:
        return found
    for pattern, entry in (getattr(model, "_cp_plan", None) or {}).items():
        entry = getattr(entry, "value", entry)
        # Masks and rotations need no entry: they are sliced where they meet the tokens.
        streams = tuple(name for name in _STREAMS if isinstance(entry, dict) and name in entry)
        for name in matches(model, pattern) if streams else ():
            found[name] = Tokens(streams, entry[streams[0]].split_dim)
    blocks = {
        kind
        for module in model.modules()
        for listed in ("_no_split_modules", "_repeated_blocks")
        for kind in getattr(module, listed, None) or ()
        if re.search("Layer|Block", kind)
    }
    for name, module in model.named_modules():
        kinds = [kind.__name__ for kind in type(module).__mro__]
        if name not in found and (kinds[0] in blocks or "GradientCheckpointingLayer" in kinds):
            first, *others = inspect.signature(module.forward).parameters
            found[name] = Tokens((first, *[other for other in others if other.endswith("_seq")]))
    return found
