"""Memory shared with a server on this host, and a pool of it."""

import contextlib
import mmap
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np

from qmm import _arrays, _gpu, _wire
from qmm._address import Address
from qmm._arrays import Raw
from qmm._connection import Connection
from qmm._rpc import as_errors
from qmm._types import Error
from qmm._wire import Message

_SMALLEST_REGION = 1 << 20
_MOST_REGIONS = 32
_MOST_IDLE_BYTES = 256 << 20
RETRY_SECONDS = 10.0  # after a server declines a region


def _map_host(reply: Message, size: int, address: Address, timeout: float) -> Raw:
    path = f"{address.unix_path}.regions" if address.unix_path else reply.handoff_socket
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as handoff:
        handoff.settimeout(timeout)
        handoff.connect("\0" + path[1:] if path.startswith("@") else path)
        handoff.sendall(reply.region.encode())
        _, descriptors, _, _ = socket.recv_fds(handoff, 1, 1)
    if not descriptors:
        raise OSError("the server handed over no memory")
    try:
        return np.frombuffer(mmap.mmap(descriptors[0], size), np.uint8)
    finally:
        os.close(descriptors[0])


def _map_device(reply: Message, size: int, device: Any) -> Raw:
    if reply.device_runtime != _gpu.runtime():
        raise OSError(f"this PyTorch cannot map {reply.device_runtime} memory")
    return _gpu.map_exported(reply.ipc_handle, size, device)


class Region:
    """Open until `close`, or until the server goes. `gpu` is None for host memory."""

    def __init__(
        self,
        connection: Connection,
        address: Address,
        gpu: Any,
        size: int,
        timeout: float,
        channel_slots: int = 0,
        gpu_caller: bool = False,
    ):
        self.gpu, self.size = gpu, size
        self._streams: set[Any] = set()  # of the GPU, which may still be reading the memory
        kind = _wire.REGION_KINDS.number("host" if gpu is None else "device")
        request = _wire.message_class("OpenRegionRequest")(
            kind=kind, size=size, channel_slots=channel_slots, gpu_caller=gpu_caller
        )
        # The call has no deadline, since the region lasts as long as it does.
        self._call = connection.method("OpenRegion")(request, None, connection.metadata)
        self._given_back = False
        self.ended = threading.Event()  # set once gRPC has finished with the call
        if not self._call.add_callback(self.ended.set):
            self.ended.set()
        watchdog = threading.Timer(timeout, self._call.cancel)
        watchdog.daemon = True
        watchdog.start()
        try:
            with as_errors():
                reply = next(self._call)
            if (reply.channel_slots, reply.gpu_caller) != (channel_slots, gpu_caller):
                raise OSError("the server is too old for such a channel")
            self.handle: str = reply.region
            if gpu is None:
                self.memory = _map_host(reply, size, address, timeout)
            else:
                self.memory = _map_device(reply, size, gpu)
        except BaseException:
            self._call.cancel()
            raise
        finally:
            watchdog.cancel()

    @property
    def alive(self) -> bool:
        """Does not ask gRPC, where Ctrl-C can leave a lock held that its own thread needs."""
        return not (self._given_back or self.ended.is_set())

    def fill(self, pieces: list[tuple[int, Raw]]) -> None:
        """Copies bytes to their offsets and waits, as the server never waits on our GPU work."""
        if self.gpu is None:
            for offset, raw in pieces:
                self.memory[offset : offset + len(raw)] = _arrays.on_host(raw)
            return
        # The last call's results are copied out without waiting, on that call's streams.
        current_stream = sys.modules["torch"].cuda.current_stream
        streams = {current_stream(gpu) for gpu in {self.gpu, self.memory.device}}
        for stream in self._streams - streams:
            stream.synchronize()
        self._streams = streams
        for offset, raw in pieces:
            self.memory[offset : offset + len(raw)] = raw
        for stream in streams:
            stream.synchronize()

    def end(self) -> None:
        """Gives the region back to the server. It stays mapped for the threads that use it."""
        self._given_back = True
        self._call.cancel()

    def close(self) -> None:
        for stream in self._streams:
            stream.synchronize()
        self.memory = None
        self.end()


class RegionPool:
    """Lends a whole region to each call. Thread-safe."""

    def __init__(self, connection: Connection, address: Address, enabled: bool):
        self._connection, self._address = connection, address
        self._enabled = enabled and address.single and address.local and sys.platform == "linux"
        self._lock = threading.RLock()  # a signal's handler may fork
        self._idle: list[Region] = []  # the longest idle first
        self._regions: weakref.WeakSet[Region] = weakref.WeakSet()
        self._declined_until: dict[Any, float] = {}

    def offers(self, gpu: Any) -> bool:
        return self._enabled and time.monotonic() >= self._declined_until.get(gpu, 0)

    def take_idle(self, gpu: Any, size: int) -> Region | None:
        with self._lock:
            # Dropping a GPU's region waits for that GPU, which the capture of a graph forbids.
            self._idle = [each for each in self._idle if each.alive or each.gpu != gpu]
            fitting = [each for each in self._idle if each.gpu == gpu and each.size >= size]
            if not fitting:
                return None
            region = min(fitting, key=lambda each: each.size)
            self._idle.remove(region)
            return region

    def open(self, gpu: Any, size: int, deadline: float) -> Region | None:
        """None if there is none to be had; the call's tensors then travel in its messages."""
        with self._lock:
            if len(self._regions) >= _MOST_REGIONS:
                if not self._idle:
                    return None
                self._idle.pop(0).close()
        size = max(1 << (size - 1).bit_length(), _SMALLEST_REGION)
        timeout = min(max(deadline - time.monotonic(), 0.001), RETRY_SECONDS)
        try:
            region = Region(self._connection, self._address, gpu, size, timeout)
        except (Error, OSError, StopIteration) as error:
            if not (isinstance(error, Error) and error.code == grpc.StatusCode.UNAVAILABLE):
                self._declined_until[gpu] = time.monotonic() + RETRY_SECONDS
            elif time.monotonic() < deadline:
                raise  # the server is restarting, and the tensors may be too large for a message
            return None
        with self._lock:
            self._regions.add(region)
        return region

    @contextlib.contextmanager
    def lent(self, region: Region) -> Iterator[None]:
        """Takes the region back, unless a failed call may still be writing to it."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, Error) and error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                self._take_back(region)
            else:
                region.close()
            raise
        self._take_back(region)

    def _take_back(self, region: Region) -> None:
        with self._lock:
            self._idle.append(region)
            while len(self._idle) > 1 and sum(each.size for each in self._idle) > _MOST_IDLE_BYTES:
                self._idle.pop(0).close()

    def close_idle(self) -> list[Region]:
        with self._lock:
            idle, self._idle = self._idle, []
        for region in idle:
            region.close()
        return idle

    def close(self) -> None:
        self._enabled = False
        self.close_idle()
