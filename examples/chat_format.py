"""Turns chats into token ids, and token ids back into text."""

from __future__ import annotations

import json
import re
import secrets
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from gguf_tokenizer import gguf_tokenizer, named_tokens
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

Message = dict[str, str]


def read_tokenizer(model: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.no_truncation()  # A tokenizer that was saved after training may have either.
    tokenizer.no_padding()
    return tokenizer


def gguf_in(model: Path) -> Path | None:
    """`model` if it is a GGUF file, or the one in a folder that has no tokenizer of its own."""
    if model.is_file():
        with model.open("rb") as file:
            return model if file.read(4) == b"GGUF" else None
    found = (file for file in sorted(model.glob("*.gguf")) if not file.name.startswith("mmproj"))
    return None if (model / "tokenizer.json").exists() else next(found, None)


def read_format(model: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """The model's tokenizer, and the settings of its tokenizer_config.json."""
    if gguf := gguf_in(model):
        from tpkit import gguf_metadata

        metadata = gguf_metadata(gguf)
        template = metadata.get("tokenizer.chat_template")
        return gguf_tokenizer(metadata), {**named_tokens(metadata), "chat_template": template}
    settings = json.loads((model / "tokenizer_config.json").read_text("utf-8-sig"))
    if (file := model / "chat_template.jinja").exists():
        settings["chat_template"] = file.read_text("utf-8-sig")
    return read_tokenizer(model), settings


def refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


class ChatFormat:
    """The tokenizer and chat template of a folder or GGUF file. The template runs in a sandbox."""

    def __init__(self, model: Path) -> None:
        self.tokenizer, settings = read_format(model)
        self.as_text = Tokenizer.from_str(self.tokenizer.to_str())
        self.as_text.encode_special_tokens = True
        added = self.tokenizer.get_added_tokens_decoder().values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self.special = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")

        source = settings.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}["default"]
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.template = jinja.from_string(source) if source else None
        self.named_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and value
        }

    def ids(self, messages: list[Message], to_be_answered: bool = False) -> list[int]:
        """The messages in the template, or one after the other if the model has none.

        A message that spells a special token cannot end its turn with it: that stays text.
        """
        if not self.template:
            return list(self.as_text.encode("".join(m["content"] for m in messages)).ids)
        mark = secrets.token_hex(16)  # Put inside each such spelling, while the template runs.

        def hidden(text: str) -> str:
            return self.special.sub(lambda found: f"{mark}{found[0].encode().hex()}{mark}", text)

        try:
            text = self.template.render(
                messages=[
                    {
                        key: hidden(part) if isinstance(part, str) else part
                        for key, part in m.items()
                    }
                    for m in messages
                ],
                add_generation_prompt=to_be_answered,
                strftime_now=datetime.now().strftime,
                raise_exception=refuse,
                **self.named_tokens,
            )
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses it: {error}") from error
        # A template writes the special tokens itself.
        if mark not in text:
            return list(self.tokenizer.encode(text, add_special_tokens=False).ids)
        ids: list[int] = []
        for number, piece in enumerate(self.special.split(text)):
            piece = re.sub(f"{mark}(.*?){mark}", lambda m: bytes.fromhex(m[1]).decode(), piece)
            tokenizer = self.tokenizer if number % 2 else self.as_text
            ids += tokenizer.encode(piece, add_special_tokens=False).ids
        return ids


class TextStream:
    """Turns a reply's ids into text as they come. The text ends before the first of the `stops`."""

    def __init__(self, tokenizer: Tokenizer, stops: list[str] | None = None) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = [stop for stop in stops or [] if stop]
        self._stream = DecodeStream(skip_special_tokens=True)
        self._ids: list[int] = []
        self._decoded = 0
        self._held = ""  # It may be the start of a stop string.

    def add(self, id_: int) -> str:
        """The text that has become certain."""
        self._ids.append(id_)
        longest = max(map(len, self._stops), default=1)
        return self._release(self._stream.step(self._tokenizer, id_) or "", keep=longest - 1)

    def finish(self) -> str:
        """The rest of the text, which may end in half a character."""
        return (
            ""
            if self.stopped
            else self._release(self._tokenizer.decode(self._ids)[self._decoded :], keep=0)
        )

    def _release(self, new: str, keep: int) -> str:
        self._decoded += len(new)
        text = self._held + new
        found = [text.index(stop) for stop in self._stops if stop in text]
        self.stopped = bool(found)
        end = min(found, default=max(len(text) - keep, 0))
        self._held = text[end:]
        return text[:end]
