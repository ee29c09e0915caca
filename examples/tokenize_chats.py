"""Turns a JSONL file of chats into an input for tpkit train. Only each chat's last reply is learnt.

pip install tokenizers jinja2     # And tpkit itself, if MODEL is a GGUF file.
python examples/tokenize_chats.py MODEL CHATS.jsonl OUTPUT.safetensors

A line is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}.
"""

import argparse
import json
import os
import struct
import sys
from pathlib import Path

from chat_format import ChatFormat


def labelled_ids(chat: ChatFormat, line: str) -> tuple[list[int], list[int]]:
    messages = json.loads(line)["messages"]
    if messages[-1]["role"] != "assistant":
        raise ValueError("its last message is not the assistant's")
    ids = chat.ids(messages)
    prompt = len(os.path.commonprefix([ids, chat.ids(messages[:-1], to_be_answered=True)]))
    return ids, [-100] * prompt + ids[prompt:]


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


def is_batch(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"input_ids"' in file.read(1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "chats", "output"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    if arguments.output.exists() and not is_batch(arguments.output):
        sys.exit(f"error: {arguments.output} is no batch, and would be lost; choose another name")

    chat, rows = ChatFormat(arguments.model), []
    with arguments.chats.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                rows += [labelled_ids(chat, line)] if line.strip() else []
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                sys.exit(f"error: line {number} of {arguments.chats} is no chat: {error!r}")
    if not rows:
        sys.exit(f"error: {arguments.chats} holds no chat")

    length = max(len(ids) for ids, _ in rows)

    def padded(row: list[int], filler: int) -> list[int]:
        return row + [filler] * (length - len(row))

    write_rows(
        arguments.output,
        input_ids=[padded(ids, 0) for ids, _ in rows],
        attention_mask=[padded([1] * len(ids), 0) for ids, _ in rows],
        labels=[padded(labels, -100) for _, labels in rows],
    )


if __name__ == "__main__":
    main()
