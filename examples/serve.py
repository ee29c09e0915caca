"""Serves a chat model through OpenAI's chat completions, with streaming.

pip install . tokenizers jinja2 starlette pydantic uvicorn
python examples/serve.py MODEL [-n RANKS] [--port 8000]

MODEL is a folder or a GGUF file. The server asks for no key, so it listens on loopback unless
--host says otherwise.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from chat_format import ChatFormat, TextStream
from chat_request import ChatRequest
from engine_flags import add_engine_flags, start_engine
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

import tpkit

Json = dict[str, Any]
LOOPBACK = ["127.0.0.1", "localhost", "::1", "[::1]"]


def error_body(message: object, status: int) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": str(message), "type": kind}}


def error_response(_: Request, error: Exception) -> Response:
    status, message = (
        (error.status_code, error.detail) if isinstance(error, HTTPException) else (500, error)
    )
    return JSONResponse(error_body(message, status), status)


async def read_request(request: Request, most_bytes: int) -> ChatRequest:
    # A page on another site can post any other type without the browser asking first.
    if request.headers.get("content-type", "").split(";")[0].strip() != "application/json":
        raise HTTPException(415, "the content type must be application/json")
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most_bytes:
            raise HTTPException(413, f"a request may have at most {most_bytes} bytes")
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, e['loc'])) or 'the body'}: {e['msg']}" for e in error.errors()[:4]
        )
        raise HTTPException(400, "; ".join(faults)) from None


class Completion:
    """One request's reply, as a whole or as server-sent events."""

    def __init__(
        self,
        asked: ChatRequest,
        reply: tpkit.Reply,
        chat: ChatFormat,
        prompt_tokens: int,
        model: str,
    ) -> None:
        self.asked, self.reply, self.tokenizer = asked, reply, chat.tokenizer
        self.head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self.prompt_tokens, self.tokens = prompt_tokens, 0
        self.finish_reason = "stop"

    async def whole(self) -> Json:
        pieces = [piece async for piece in self._pieces()]
        message = {"role": "assistant", "content": "".join(text for text, _ in pieces)}
        tokens = [token for _, some in pieces for token in some]
        choice = self._choice(tokens, message=message, finish_reason=self.finish_reason)
        return self.head | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": self._usage(),
        }

    async def events(self) -> AsyncIterator[str]:
        def event(*choices: Json, **more: Json) -> str:
            chunk = self.head | {"object": "chat.completion.chunk", "choices": choices, **more}
            return f"data: {json.dumps(chunk)}\n\n"

        yield event(self._choice([], delta={"role": "assistant", "content": ""}))
        try:
            async for text, tokens in self._pieces():
                yield event(self._choice(tokens, delta={"content": text}))
        except Exception as error:  # The status has been sent already.
            yield f"data: {json.dumps(error_body(error, 500))}\n\n"
            return
        yield event(self._choice([], delta={}, finish_reason=self.finish_reason))
        if self.asked.stream_options.include_usage:
            yield event(usage=self._usage())
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[tuple[str, list[tpkit.Token]]]:
        text = TextStream(self.tokenizer, self.asked.stops())
        async for token in self.reply:
            self.tokens += 1
            yield text.add(token.id), [token]
            if text.stopped:
                self.reply.cancel()
                return
        if self.reply.finish == "cancelled":
            raise HTTPException(503, "the request was cancelled")
        if rest := text.finish():
            yield rest, []
        self.finish_reason = (
            "length" if self.reply.finish == "length" and not text.stopped else "stop"
        )

    def _choice(self, tokens: list[tpkit.Token], **fields: Any) -> Json:
        choice = {"index": 0, "finish_reason": None, "logprobs": None, **fields}
        if self.asked.logprobs:
            choice["logprobs"] = {"content": [self._log_probability(token) for token in tokens]}
        return choice

    def _log_probability(self, token: tpkit.Token) -> Json:
        text = self.tokenizer.decode([token.id], skip_special_tokens=False)
        return {"token": text, "logprob": token.log_probability, "bytes": None, "top_logprobs": []}

    def _usage(self) -> Json:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.tokens}
        return counts | {"total_tokens": sum(counts.values())}


def application(
    engine: tpkit.Engine, chat: ChatFormat, name: str, most_bytes: int, hosts: list[str]
) -> Starlette:
    own_sampling, if_asked_to_sample = engine.model_sampling(), engine.model_sampling(True)
    watchers: set[asyncio.Task[None]] = set()  # The event loop does not keep a task alive.

    async def cancel_on_hang_up(request: Request, reply: tpkit.Reply) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        reply.cancel()

    async def complete(request: Request) -> Response:
        asked = await read_request(request, most_bytes)
        samples = {"temperature", "top_p", "top_k", "min_p"} & asked.model_fields_set
        try:
            messages = [message.plain() for message in asked.messages]
            prompt = await asyncio.to_thread(chat.ids, messages, to_be_answered=True)
            reply = engine.submit(
                prompt,
                max_tokens=asked.max_completion_tokens or asked.max_tokens,
                sampling=asked.sampling(if_asked_to_sample if samples else own_sampling),
            )
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        watcher = asyncio.create_task(cancel_on_hang_up(request, reply))
        watchers.add(watcher)
        watcher.add_done_callback(watchers.discard)
        completion = Completion(asked, reply, chat, len(prompt), name)
        if asked.stream:
            return StreamingResponse(completion.events(), media_type="text/event-stream")
        return JSONResponse(await completion.whole())

    async def models(_: Request) -> Response:
        model = {"id": name, "object": "model", "created": 0, "owned_by": "tpkit"}
        return JSONResponse({"object": "list", "data": [model]})

    async def stats(_: Request) -> Response:
        return JSONResponse(engine.stats()._asdict())

    return Starlette(
        routes=[
            Route("/v1/chat/completions", complete, methods=["POST"]),
            Route("/v1/models", models),
            Route("/stats", stats),
        ],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts)],
        exception_handlers={HTTPException: error_response, Exception: error_response},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    add_engine_flags(parser)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument(
        "--most-bytes", type=int, default=2**22, help="the limit on a request's body"
    )
    arguments = parser.parse_args()
    # On loopback, another name in the Host header means a web page that has rebound its own.
    hosts = LOOPBACK if arguments.host in LOOPBACK else ["*"]
    with start_engine(arguments) as engine, contextlib.suppress(KeyboardInterrupt):
        name = arguments.model.resolve().name
        app = application(engine, ChatFormat(arguments.model), name, arguments.most_bytes, hosts)
        uvicorn.run(
            app,
            host=arguments.host,
            port=arguments.port,
            limit_concurrency=1024,
            timeout_graceful_shutdown=5,
        )


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
