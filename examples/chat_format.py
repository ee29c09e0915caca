"""Turns chats into token ids, and writes ids as the tpkit command reads them."""

import json
import struct
from datetime import datetime
from pathlib import Path

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

Message = dict[str, str]


class ChatFormat:
    """The tokenizer and the chat template in a model's folder."""

    def __init__(self, model: Path) -> None:
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        settings = json.loads((model / "tokenizer_config.json").read_text("utf-8"))
        file = model / "chat_template.jinja"
        source = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self.template = jinja.from_string(source) if source else None
        self.special_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and value
        }

    def ids(self, messages: list[Message], to_be_answered: bool = False) -> list[int]:
        """The messages in the template, or one after the other if the model has none."""
        text = "".join(message["content"] for message in messages)
        if self.template:
            text = self.template.render(
                messages=messages,
                add_generation_prompt=to_be_answered,
                strftime_now=datetime.now().strftime,
                **self.special_tokens,
            )
        # A template writes the special tokens itself.
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=not self.template).ids
        return ids


def write_rows(path: Path, **tensors: list[list[int]]) -> None:
    """Writes each list of equally long rows as an i64 tensor of a safetensors file."""
    header, data = {}, bytearray()
    for name, rows in tensors.items():
        start = len(data)
        for row in rows:
            data += struct.pack(f"<{len(row)}q", *row)
        shape = [len(rows), len(rows[0])]
        header[name] = {"dtype": "I64", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
