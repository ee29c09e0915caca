"""Holds a conversation with a chat model, which is loaded once. Replies appear as they are made.

pip install . tokenizers jinja2
python examples/chat.py MODEL [-n RANKS]     # Ctrl-C stops a reply, and Ctrl-D the chat.
python examples/chat.py MODEL "Why is the sky blue?"

MODEL is a folder or a GGUF file.
"""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Iterator

from chat_format import ChatFormat, Message, TextStream
from engine_flags import add_engine_flags, start_engine

import tpkit


def typed_lines() -> Iterator[str]:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def show(reply: tpkit.Reply, chat: ChatFormat) -> str:
    """Prints the reply as it comes, and returns its text."""
    stream, pieces = TextStream(chat.tokenizer), []
    with contextlib.suppress(KeyboardInterrupt):
        for token in reply:
            pieces.append(stream.add(token.id))
            print(pieces[-1], end="", flush=True)
    pieces.append(stream.finish())
    print(pieces[-1], flush=True)
    return "".join(pieces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    add_engine_flags(parser)
    parser.add_argument("question", nargs="?", help="answer only this")
    parser.add_argument("--system", help="the system prompt")
    parser.add_argument("--generate", type=int, default=1024, help="the most tokens in a reply")
    parser.add_argument("--temperature", type=float, help="by default the model's own")
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_intermixed_args()

    with start_engine(arguments) as engine:
        chat = ChatFormat(arguments.model)
        sampling = dataclasses.replace(engine.model_sampling(), seed=arguments.seed)
        if arguments.temperature is not None:
            own = engine.model_sampling(do_sample=True)
            sampling = dataclasses.replace(
                own, temperature=arguments.temperature, seed=arguments.seed
            )
        messages: list[Message] = []
        if arguments.system:
            messages.append({"role": "system", "content": arguments.system})
        for question in [arguments.question] if arguments.question else typed_lines():
            messages.append({"role": "user", "content": question})
            # The engine finds the earlier turns in its cache.
            prompt = chat.ids(messages, to_be_answered=True)
            count = min(arguments.generate, max(engine.longest_request - len(prompt), 1))
            reply = engine.submit(prompt, max_tokens=count, sampling=sampling)
            messages.append({"role": "assistant", "content": show(reply, chat)})


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
