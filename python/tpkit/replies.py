"""A reply of an `Engine`, which one thread fills while another reads it."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal, NamedTuple

Finish = Literal["stop", "length", "cancelled"]


class Token(NamedTuple):
    """A token id, and the model's own log-probability of it."""

    id: int
    log_probability: float


class Reply:
    """The tokens of one request as they come, for one `for` or `async for` loop.

    Leaving the loop early cancels the request. If the engine fails, or the request's logits are
    not finite, the loop raises.
    """

    def __init__(self, cancel: Callable[[], None]) -> None:
        self.finish: Finish | None = None
        """Why the reply has ended. It is set once the last token has been read."""
        self._cancel = cancel
        self._lock = threading.Lock()
        self._unread: deque[Token | Finish | Exception] = deque()
        self._wake: Callable[[], object] = lambda: None

    def cancel(self) -> None:
        """Ends the request, unless it has ended. Any thread may call it."""
        self._cancel()

    def __iter__(self) -> Iterator[Token]:
        ready = threading.Event()
        with self._reading(ready.set):
            while self.finish is None:
                ready.wait()
                ready.clear()
                yield from self._take()

    async def __aiter__(self) -> AsyncIterator[Token]:
        ready, loop = asyncio.Event(), asyncio.get_running_loop()
        with self._reading(lambda: loop.call_soon_threadsafe(ready.set)):
            while self.finish is None:
                await ready.wait()
                ready.clear()
                for token in self._take():
                    yield token

    def _put(self, item: Token | Finish | Exception) -> None:
        with self._lock:
            self._unread.append(item)
            with contextlib.suppress(RuntimeError):  # The reader's event loop has closed.
                self._wake()

    @contextlib.contextmanager
    def _reading(self, wake: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._wake = wake
            wake()
        try:
            yield
        finally:
            self.cancel()

    def _take(self) -> Iterator[Token]:
        while self._unread:
            if isinstance(self._unread[0], Exception):
                raise self._unread[0]  # It stays, so that a second loop does not wait for ever.
            item = self._unread.popleft()
            if isinstance(item, Token):
                yield item
            elif isinstance(item, str):
                self.finish = item
