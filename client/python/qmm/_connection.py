"""gRPC channels, and when to make another attempt at a call."""

import functools
import json
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import grpc

from qmm import _wire
from qmm._address import Address
from qmm._rpc import FOREVER_SECONDS, Backlog, Metadata, ResetError, Rpc, Stream, close_channel
from qmm._steps import Sleep, Steps
from qmm._types import Error, Tls
from qmm._wire import Message

T = TypeVar("T")

_CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", -1),  # the server has the limits
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),  # gRPC's would miss weights and regions
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # less than a call's retries last
    # A replica that has frozen loses its calls in time for them to be answered by another.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),  # the same, as newer releases of gRPC name it
    # Those also time their bandwidth probes by it, and a probe's answer waits behind the reply that
    # set it off. The fixed window above makes probes needless.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_pings_without_data", 0),
]
_MOST_RESTORES = 16
_SOCKET_BYTES = 128 << 10  # within Linux's default buffers
_BALANCED: dict[str, Any] = {"loadBalancingConfig": [{"round_robin": {}}]}
# In a fixed list, watching health takes a draining replica out of rotation before it stops. A name
# is resolved again only when a connection ends, so there it could leave no replica at all.
_WATCHED = {**_BALANCED, "healthCheckConfig": {"serviceName": ""}}
_ANY_ONE = {"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}


class Dialer:
    """Opens channels to an address, or to one of its replicas."""

    def __init__(self, address: Address, tls: Tls | None, token: str):
        if not re.fullmatch(r"[!-~]*", token):
            raise ValueError("a token is one word of printable ASCII")
        self.address = address
        self.metadata: Metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._options = list(_CHANNEL_OPTIONS)
        self._credentials = None
        if address.local:
            self._options.append(("grpc.enable_http_proxy", 0))
        if tls is not None:
            if (tls.cert is None) != (tls.key is None):
                raise ValueError("Tls.cert and Tls.key go together")
            files = (tls.ca, tls.key, tls.cert)
            self._credentials = grpc.ssl_channel_credentials(
                *(None if path is None else Path(path).read_bytes() for path in files)
            )
            if name := tls.server_name or address.host:
                self._options.append(("grpc.ssl_target_name_override", name))

    def dial(self, target: str, balanced: bool) -> grpc.Channel:
        options = self._options
        if target == self.address.target and not self.address.single:
            spread = _WATCHED if self.address.endpoints else _BALANCED
            config = spread if balanced else _ANY_ONE
            options = [*options, ("grpc.service_config", json.dumps(config))]
        if self._credentials is None:
            return grpc.insecure_channel(target, options)
        return grpc.secure_channel(target, self._credentials, options)


class Connection:
    """A channel with the service's methods. Unless `balanced`, its calls go to one replica."""

    def __init__(self, dialer: Dialer, target: str, *, balanced: bool = True):
        self.target, self.metadata = target, dialer.metadata
        self._dial = functools.partial(dialer.dial, target, balanced)
        self._channel: grpc.Channel | None = None  # opened on first use, so never before a fork
        self._lock, self._closed = threading.Lock(), False
        self._methods: dict[str, Any] = {}
        # Unbalanced connections carry uploads, which may have filled the socket at any time.
        self._backlog = Backlog(_SOCKET_BYTES if balanced else 0)

    def method(self, name: str) -> Any:
        if (method := self._methods.get(name)) is None:
            with self._lock:
                if self._closed:
                    raise ValueError("the client is closed")
                self._channel = self._channel or self._dial()
            arity = {"StageWeights": "stream_stream", "OpenRegion": "unary_stream"}
            method = self._methods[name] = getattr(self._channel, arity.get(name, "unary_unary"))(
                f"/{_wire.SERVICE}/{name}",
                _wire.message_class(f"{name}Request").SerializeToString if name in arity else None,
                _wire.message_class(f"{name}Response").FromString,
            )
        return method

    def rpc(self, name: str, request: Message, deadline: float, metadata: Metadata = ()) -> Rpc:
        serialized = request.SerializeToString()
        return Rpc(self.method(name), serialized, deadline, self.metadata + metadata, self._backlog)

    def stream(self, name: str, requests: Iterator[Message], deadline: float) -> Stream:
        return Stream(self.method(name), requests, deadline, self.metadata)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._methods = {}  # so that `method` refuses later calls
        if self._channel is not None:
            close_channel(self._channel)


class Retries:
    """Paces the attempts at one call. Every call is idempotent, so another is always safe."""

    def __init__(self, max_attempts: int, timeout: float):
        self.deadline = time.monotonic() + timeout
        self._attempts_left = max_attempts - 1
        # Whether the deadline alone limits the retries after a reset.
        self._resets_are_free = max_attempts > 1 and timeout <= FOREVER_SECONDS
        self._backoff = 0.005
        self._restores = 0

    def count_restore(self, error: Error) -> None:
        """Allows another try without using up an attempt. Raises `error` after too many."""
        self._restores += 1
        if self._restores > _MOST_RESTORES:
            raise error

    def wait(self, error: Error) -> Steps[None]:
        """Waits until it is time for another attempt, or raises `error` if there is to be none."""
        yield Sleep(self.delay_after(error))

    def delay_after(self, error: Error) -> float:
        """Like `wait`, for a caller that does the waiting itself."""
        jitter = random.uniform(0, 0.5)  # callers that failed together come back apart
        free = isinstance(error, ResetError) and self._resets_are_free
        if error.retry_after is not None:
            delay = error.retry_after * (1 + jitter)
        elif error.code == grpc.StatusCode.UNAVAILABLE:
            delay = self._backoff * (1 - jitter)
            self._backoff = min(self._backoff * 3, 0.25 if free else 1.0)
        else:
            raise error
        if (not free and self._attempts_left <= 0) or time.monotonic() + delay >= self.deadline:
            raise error
        self._attempts_left -= not free
        return delay

    def repeat(self, attempt: Callable[[], Steps[T]]) -> Steps[T]:
        while True:
            try:
                return (yield from attempt())
            except Error as error:
                yield from self.wait(error)

    def call(self, connection: Connection, method: str, request: Message) -> Steps[Message]:
        def attempt() -> Steps[Message]:
            return (yield connection.rpc(method, request, self.deadline))

        return self.repeat(attempt)
