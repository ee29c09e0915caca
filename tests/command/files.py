"""Reads and changes the files of models and inputs."""

import array
import json
import shutil
import struct
from pathlib import Path

from programs import split_file


def load(path):
    """Each tensor's type, shape and bytes, by name."""
    header, data = split_file(path)
    header.pop("__metadata__", None)
    return {
        name: (entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def store(path, tensors):
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += content
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)
    return Path(path)


def floats(values, *shape):
    return "F32", list(shape or [len(values)]), array.array("f", values).tobytes()


def integers(*rows):
    values = [value for row in rows for value in row]
    return "I64", [len(rows), len(rows[0])], array.array("q", values).tobytes()


def rename(path, new_name):
    return store(path, {new_name(name): tensor for name, tensor in load(path).items()})


def update_json(path, **settings):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | settings))


def copy_model(source, target, **settings):
    """A writable copy of a model without its cases, with other `settings` in its config."""
    ignored = shutil.ignore_patterns("*case*", "*expected*")
    shutil.copytree(source, target, ignore=ignored, copy_function=shutil.copyfile)
    target.chmod(0o755)
    if settings:
        update_json(target / "config.json", **settings)
    return target


def content_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
