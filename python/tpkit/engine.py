"""tpkit's own decoder behind a continuous-batching engine, with ranks as threads."""

from __future__ import annotations

import functools
import json
import operator
import secrets
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, NamedTuple

from tpkit import _engine
from tpkit.replies import Finish, Reply, Token


def gguf_metadata(path: str | PathLike[str]) -> dict[str, Any]:
    """All the metadata of a GGUF file by key, its vocabulary and chat template included."""
    metadata: dict[str, Any] = json.loads(_engine.gguf_metadata(path))
    return metadata


@dataclass(frozen=True)
class Sampling:
    """How a reply's tokens are chosen. The default is greedy."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    seed: int | None = None
    """With `None`, each request gets a random one."""


class EngineStats(NamedTuple):
    """What an engine has done so far, and what it holds now."""

    computed: int
    """The tokens that have gone through the model."""
    reused: int
    """The tokens that were found in the cache instead."""
    preempted: int
    """How often a request gave up its pages, to be computed again later."""
    requests: int
    """The requests that are running or waiting."""
    pages_in_use: int


class Engine:
    """Loads a decoder once, and serves requests of token ids from any number of threads.

    `model` is a folder, a safetensors file or a GGUF file. It is split over `ranks` threads, or
    over a `mesh` such as "tp=2,pp=2". `adapters` maps LoRA folders to their scales. With `exact`, a
    reply has the same bits on any mesh and beside any other requests. The cache holds
    `cache_tokens` for all requests together, and a step reads at most `chunk` tokens for each rank.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        ranks: int | None = None,
        mesh: str | None = None,
        dtype: Literal["f32", "bf16", "f16"] = "f32",
        activations: Literal["as-stored", "full", "quantized", "int8", "fast"] = "as-stored",
        adapters: Mapping[str | PathLike[str], float] | None = None,
        exact: bool = False,
        cache_tokens: int = 16384,
        chunk: int = 256,
    ) -> None:
        self._model = _engine.Model(model, activations, list((adapters or {}).items()))
        for warning in self._model.warnings():
            warnings.warn(warning, stacklevel=2)
        self.end_ids = tuple(self._model.end_ids())
        """The model's end-of-sequence ids."""
        self._native = _engine.Engine(self._model, mesh, ranks, dtype, exact, cache_tokens, chunk)
        self.longest_request = self._native.longest_request()
        """The most tokens that a prompt and its reply may have together."""
        self._router = _Router(self._native)
        self._close = weakref.finalize(self, self._router.close)

    def model_sampling(self, do_sample: bool | None = None) -> Sampling:
        """The settings in the model's generation_config.json. `do_sample` overrides that key."""
        temperature, top_k, top_p, _, min_p, penalty = self._model.sampling(do_sample)
        return Sampling(temperature, top_k, top_p, min_p, penalty)

    def submit(
        self,
        prompt: Iterable[int],
        *,
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: Iterable[int] | None = None,
    ) -> Reply:
        """Queues a request. Raises a `ValueError` at once if it is wrong or could never fit.

        By default it follows the model's own sampling, and goes on until one of `end_ids` or until
        the cache is full. The id that ends a reply is its last token.
        """
        how = sampling or self.model_sampling()
        seed = secrets.randbits(64) if how.seed is None else how.seed % 2**64
        fields = (how.temperature, how.top_k, how.top_p, seed, how.min_p, how.repetition_penalty)
        ends = self.end_ids if stop is None else [operator.index(id_) for id_ in stop]
        ids = [operator.index(id_) for id_ in prompt]
        with self._router.lock:
            request = self._native.submit(ids, max_tokens, fields, ends)
            # The reply keeps this engine alive.
            reply = self._router.replies[request] = Reply(functools.partial(self._cancel, request))
        return reply

    def stats(self) -> EngineStats:
        """The figures as of the last step."""
        return EngineStats(*self._native.stats())

    def close(self) -> None:
        """Cancels all requests, ends the ranks, and frees the model."""
        self._close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _cancel(self, request: int) -> None:
        self._native.cancel(request)


class _Router:
    """A thread that takes the ranks' events, and puts each into its reply."""

    def __init__(self, native: _engine.Engine) -> None:
        self.lock = threading.Lock()
        self.replies: dict[int, Reply] = {}
        self._native = native
        self._thread = threading.Thread(target=self._route, name="tpkit.Engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._native.close()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _route(self) -> None:
        try:
            while events := self._native.take_events():
                with self.lock:
                    for event in events:
                        self._deliver(*event)
        except Exception as failure:
            with self.lock:
                while self.replies:
                    self.replies.popitem()[1]._put(failure)

    def _deliver(self, request: int, id_: int, log_probability: float, finish: int) -> None:
        if id_ >= 0:
            self.replies[request]._put(Token(id_, log_probability))
        if finish:
            overflow = FloatingPointError("the logits are not finite; f16 overflows easily")
            endings: list[Finish | Exception] = ["stop", "length", "cancelled", overflow]
            self.replies.pop(request)._put(endings[finish - 1])
