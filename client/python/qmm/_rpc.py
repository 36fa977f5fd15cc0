"""Single attempts at a call, which end by their deadline whatever the server does.

gRPC cannot end a call while a write waits for a frozen server. TCP gives up on that after seconds,
and a Unix socket never, so the client keeps the time too.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import grpc

from qmm._types import Error
from qmm._wire import Message

Metadata = tuple[tuple[str, str], ...]

_STUCK_SECONDS = 1.0  # how long past its deadline gRPC is given to end a call


@contextlib.contextmanager
def as_errors() -> Iterator[None]:
    """Turns gRPC's exceptions into Error."""
    try:
        yield
    except grpc.RpcError as failure:
        code = failure.code()
        if code in (grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN):
            code = grpc.StatusCode.UNAVAILABLE  # as a server that stops abruptly ends its calls
        hint = dict(failure.trailing_metadata() or ()).get("grpc-retry-pushback-ms", "")
        retry_after = int(hint) / 1000 if hint.isdigit() else None
        raise Error(code, failure.details() or "", retry_after) from None


def _out_of_time() -> Error:
    return Error(grpc.StatusCode.DEADLINE_EXCEEDED, "the call's time ran out")


def _timeout(deadline: float) -> float | None:
    timeout = deadline - time.monotonic()
    if timeout <= 0:
        raise _out_of_time()
    return None if math.isinf(timeout) else timeout


def _patience(deadline: float) -> float:
    return min(deadline + _STUCK_SECONDS - time.monotonic(), threading.TIMEOUT_MAX)


def close_channel(channel: grpc.Channel) -> None:
    """Leaves it to a thread if that has to wait for a stuck call."""
    closing = threading.Thread(target=channel.close, daemon=True)
    closing.start()
    closing.join(_STUCK_SECONDS)


class Backlog:
    """Thread-safe. Counts the bytes that may be waiting in a socket."""

    _FRAMING = 4 << 10  # of a call's writes, as the kernel counts them

    def __init__(self, room: int):
        self._room, self._lock = room, threading.Lock()
        self._sent = self._read = 0

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[bool]:
        """Spans a call. Yields whether the socket surely has room for its request."""
        with self._lock:
            self._sent += size + self._FRAMING
            end = self._sent
        yield end - self._read <= self._room
        self._read = max(self._read, end)  # an answer shows that the server is reading


@dataclass
class Rpc:
    """A step: one attempt at a unary call."""

    method: Any
    request: bytes
    deadline: float
    metadata: Metadata
    backlog: Backlog

    def run(self) -> Message:
        arguments = (self.request, _timeout(self.deadline), self.metadata)
        with as_errors(), self.backlog.holding(len(self.request)) as fits:
            if fits:  # a future costs a thread's hand-off, which a small call would notice
                return self.method(*arguments)
            call = self.method.future(*arguments)
            try:
                return call.result(_patience(self.deadline))
            except grpc.FutureTimeoutError:
                raise _out_of_time() from None
            finally:
                call.cancel()

    async def run_async(self) -> Message:
        loop, finished = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop may outlast a cancelled call, or not
                loop.call_soon_threadsafe(finished.set)

        call = self.method.future(self.request, _timeout(self.deadline), self.metadata)
        call.add_done_callback(wake)
        watchdog = loop.call_later(_patience(self.deadline), finished.set)
        try:
            await finished.wait()
        finally:
            watchdog.cancel()
            stuck = call.cancel()
        if stuck:
            raise _out_of_time()
        with as_errors():
            return call.result()


class Stream:
    """A call that streams both ways. Close it."""

    def __init__(
        self, method: Any, requests: Iterator[Message], deadline: float, metadata: Metadata
    ):
        self._call, self._timed_out = method(requests, _timeout(deadline), metadata), False
        self._timer = threading.Timer(_patience(deadline), self._time_out)
        self._timer.daemon = True
        self._timer.start()

    def read(self) -> Message:
        if (reply := self._next()) is None:
            raise Error(grpc.StatusCode.INTERNAL, "the server ended the call without a reply")
        return reply

    def finish(self) -> None:
        while self._next() is not None:
            pass

    def close(self) -> None:
        self._timer.cancel()
        self._call.cancel()

    def _next(self) -> Message | None:
        try:
            with as_errors():
                return next(self._call, None)
        except Error:
            if self._timed_out:
                raise _out_of_time() from None
            raise

    def _time_out(self) -> None:
        self._timed_out = True
        self._call.cancel()
