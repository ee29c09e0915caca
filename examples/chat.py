"""Asks a chat model one question, through the tpkit command.

pip install tokenizers jinja2
python examples/chat.py MODEL_FOLDER "Why is the sky blue?" [-n PROCESSES] [flags of tpkit run]
"""

import argparse
import json
import re
import struct
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer


def prompt_for(model: Path, question: str) -> str:
    """The question in the model's chat template, or as it is if the model has none."""
    settings = json.loads((model / "tokenizer_config.json").read_text("utf-8"))
    file = model / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
    if not template:
        return question
    tokens = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and value
    }
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    text: str = jinja.from_string(template).render(
        messages=[{"role": "user", "content": question}],
        add_generation_prompt=True,
        strftime_now=datetime.now().strftime,
        **tokens,
    )
    return text


def write_ids(path: Path, ids: list[int]) -> None:
    entry = {"dtype": "I64", "shape": [1, len(ids)], "data_offsets": [0, 8 * len(ids)]}
    header = json.dumps({"input_ids": entry}).encode()
    path.write_bytes(struct.pack(f"<Q{len(header)}s{len(ids)}q", len(header), header, *ids))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("question")
    parser.add_argument("-n", dest="processes", help="run under mpirun with so many processes")
    parser.add_argument("--generate", default="256", help="the most tokens in the answer")
    parser.add_argument("--tpkit", default=Path(__file__).resolve().parents[1] / "build/bin/tpkit")
    arguments, flags = parser.parse_known_args()

    tokenizer = Tokenizer.from_file(str(arguments.model / "tokenizer.json"))
    prompt = prompt_for(arguments.model, arguments.question)
    # A template writes the special tokens itself.
    ids = tokenizer.encode(prompt, add_special_tokens=prompt == arguments.question).ids
    with tempfile.TemporaryDirectory() as folder:
        write_ids(Path(folder, "prompt"), ids)
        command = ["mpirun", "-n", arguments.processes] if arguments.processes else []
        command += [arguments.tpkit, "run", arguments.model, "--input", Path(folder, "prompt")]
        command += ["--generate", arguments.generate, "--stop", *flags]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)

    for answer in re.findall(r"^(?:greedy|generated):(.*)", result.stdout, re.MULTILINE):
        print(tokenizer.decode([int(word) for word in answer.split()]), flush=True)
    for speed in re.findall(r".*tokens/s", result.stdout):
        print(speed, file=sys.stderr)
    return result.returncode


if __name__ == "__main__":
    sys.exit(main())
