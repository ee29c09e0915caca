"""Builds a tokenizer from the vocabulary in a GGUF file's metadata."""

from __future__ import annotations

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

Metadata = dict[str, Any]

UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4  # Among the types of tokens.
SPACE = "\u2581"

ENDINGS = r"'s|'t|'re|'ve|'m|'ll|'d"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def words(digits: int, letter: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return rf"(?i:{ENDINGS})|{LEAD}[{letter}]+|\p{{N}}{{1,{digits}}}|{signs}|{SPACES}"


def cased_words(digits: int, ending: str, after_signs: str = "/", but: str = "") -> str:
    upper, lower = (
        rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    cased = f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"
    return rf"{cased}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{SPACES}"


# A file only names how text is split before merging. Each pattern splits the pieces of the last.
SPLITS = {
    "gpt-2": [GPT2],
    "smollm": [r"\p{N}", GPT2],
    "llama-bpe": [words(3)],
    "qwen2": [words(1)],
    "qwen35": [words(1, r"\p{L}\p{M}")],
    "tekken": [cased_words(1, "")],
    "gpt-4o": [cased_words(3, f"(?i:{ENDINGS})?")],
    "kimi-k2": [r"\p{Han}+|" + cased_words(3, f"(?i:{ENDINGS})?", "", r"&&[^\p{Han}]")],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + SPACES,
    ],
}
SYNONYMS = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}


def listed_merges(file: Metadata) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in file.get("merges", []))
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def merges_by_score(file: Metadata, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    best_first = sorted(ids, key=lambda token: -file["scores"][ids[token]])
    pairs = ((token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token)))
    return [(left, right) for left, right in pairs if left in ids and right in ids]


def of_bytes(file: Metadata, ids: dict[str, int]) -> Tokenizer:
    name = SYNONYMS.get(file.get("pre", ""), file.get("pre", ""))
    if name not in SPLITS:
        raise ValueError(f"the pre-tokenizer is {name!r}, not one of {', '.join(SPLITS)}")
    whole_words = name in ("llama-bpe", "tekken")
    tokenizer = Tokenizer(BPE(ids, listed_merges(file), ignore_merges=whole_words))
    if file.get("normalizer.nfc", name.startswith("qwen")):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[name]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def of_pieces(file: Metadata, ids: dict[str, int]) -> Tokenizer:
    merges = listed_merges(file) or merges_by_score(file, ids)
    tokenizer = Tokenizer(BPE(ids, merges, byte_fallback=True))
    before = [normalizers.Replace(" ", SPACE)]
    after = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("add_space_prefix", file["model"] == "llama"):
        before.append(normalizers.Prepend(SPACE))
        after.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(before)
    tokenizer.decoder = decoders.Sequence(after)
    return tokenizer


def vocabulary_of(metadata: Metadata) -> Metadata:
    prefix = "tokenizer.ggml."
    return {key[len(prefix) :]: value for key, value in metadata.items() if key.startswith(prefix)}


def named_tokens(metadata: Metadata) -> dict[str, str]:
    """The tokens that a chat template may ask for, under transformers' names."""
    file = vocabulary_of(metadata)
    names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {f"{name}_token": file.get(f"{own}_token_id") for name, own in names.items()}
    return {
        name: file["tokens"][id_] for name, id_ in ids.items() if id_ in range(len(file["tokens"]))
    }


def gguf_tokenizer(metadata: Metadata) -> Tokenizer:
    """Raises a `ValueError` that names a kind of tokenizer that it does not know."""
    file = vocabulary_of(metadata)
    kinds = {"gpt2": of_bytes, "llama": of_pieces, "gemma4": of_pieces}
    if file.get("model") not in kinds or "tokens" not in file:
        raise ValueError(f"the tokenizer is {file.get('model')!r}, not one of {', '.join(kinds)}")
    tokenizer = kinds[file["model"]](file, {token: id_ for id_, token in enumerate(file["tokens"])})
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != USER_DEFINED, normalized=False)
            for token, kind in zip(file["tokens"], file.get("token_type", []))
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    if file.get("add_bos_token", file["model"] == "llama") and "bos_token_id" in file:
        start = [("start", file["bos_token_id"])]
        tokenizer.post_processor = TemplateProcessing(single="start $A", special_tokens=start)
    return tokenizer
