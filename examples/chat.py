"""Asks a chat model one question, through the tpkit command.

pip install tokenizers jinja2
python examples/chat.py MODEL_FOLDER "Why is the sky blue?" [-n PROCESSES] [flags of tpkit run]
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from chat_format import ChatFormat, write_rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("question")
    parser.add_argument("-n", dest="processes", help="run under mpirun with so many processes")
    parser.add_argument("--generate", default="256", help="the most tokens in the answer")
    parser.add_argument("--tpkit", default=Path(__file__).resolve().parents[1] / "build/bin/tpkit")
    arguments, flags = parser.parse_known_args()

    chat = ChatFormat(arguments.model)
    ids = chat.ids([{"role": "user", "content": arguments.question}], to_be_answered=True)
    with tempfile.TemporaryDirectory() as folder:
        write_rows(Path(folder, "prompt"), input_ids=[ids])
        command = ["mpirun", "-n", arguments.processes] if arguments.processes else []
        command += [arguments.tpkit, "run", arguments.model, "--input", Path(folder, "prompt")]
        command += ["--generate", arguments.generate, "--stop", *flags]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)

    for answer in re.findall(r"^(?:greedy|generated):(.*)", result.stdout, re.MULTILINE):
        print(chat.tokenizer.decode([int(word) for word in answer.split()]), flush=True)
    for speed in re.findall(r".*tokens/s", result.stdout):
        print(speed, file=sys.stderr)
    return result.returncode


if __name__ == "__main__":
    sys.exit(main())
