"""A client's channel: whether it has one, opening it, and lending its slots to calls."""

import logging
import math
import platform
import sys
import threading
import time
import weakref
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

import grpc

from qmm import _gpu, _slot, _wire
from qmm._address import Address
from qmm._connection import Connection
from qmm._prepared import PreparedCall
from qmm._regions import RETRY_SECONDS, Region
from qmm._slot import Slot
from qmm._steps import Steps, Wait, Workers
from qmm._types import Error

_MOST_PREPARED_CALLS = 8192


class NoChannelError(Error):
    """The client was told to insist on a channel, and another attempt would not get it one."""


def obstacle(address: Address) -> str:
    """Why no server at this address could give this process a channel; empty if one might."""
    if not (address.single and address.local):
        return "the address does not name one server on this host"
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.maxsize < 2**32:
        return "the Python client has channels only on x86-64 Linux"
    return ""


class Channel:
    """Thread-safe. A caller that has had its answer appends its slot to `free`.

    Any other caller just drops its slot, so Ctrl-C needs no care: `take` makes a new Slot in its
    place once the server has finished there.
    """

    def __init__(self, region: Region):
        self.region = region
        self.free: list[Slot] = []  # the last is taken first, so a lone caller keeps to one slot
        # By what a call's arguments mean, and then by the index of a slot.
        self.prepared: dict[Hashable, dict[int, PreparedCall]] = {}
        self._prepared_count = 0
        self._in_use: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        for index in range(_slot.SLOTS):
            _slot.mark_idle(region, index)

    def take(self) -> Slot | None:
        """None if all are busy."""
        with self._lock:
            if not self.region.alive:
                return None
            try:
                return self.free.pop()
            except IndexError:
                for index in range(_slot.SLOTS):
                    if index not in self._in_use and _slot.is_idle(self.region, index):
                        return Slot(self.region, index, self._in_use)
                return None

    def keep(self, key: Hashable, slot: Slot, call: PreparedCall) -> None:
        with self._lock:
            if self._prepared_count >= _MOST_PREPARED_CALLS:
                self.prepared, self._prepared_count = {}, 0
            by_slot = self.prepared.setdefault(key, {})
            self._prepared_count += slot.index not in by_slot
            by_slot[slot.index] = call

    def repeat(
        self,
        by_slot: dict[int, PreparedCall],
        generation: object,
        arrays: tuple[Any, ...],
        deadline: float,
    ) -> Any:
        """Makes one attempt at a prepared call. None if it has to be prepared first."""
        try:
            slot = self.free.pop()
        except IndexError:
            return None
        call = by_slot.get(slot.index)
        if call is None or call.generation is not generation:
            self.free.append(slot)
            return None
        call.write_inputs(arrays)
        answer = slot.exchange(call.request, deadline)
        results = None
        try:
            results = call.read_results(answer)
            return results
        finally:
            if results is None:  # the weights may have another shape by now
                del by_slot[slot.index]
            self.free.append(slot)

    def close_if_idle(self) -> bool:
        with self._lock:
            idle = []
            try:
                while True:
                    idle.append(self.free.pop())
            except IndexError:
                pass
            if len(idle) < len(self._in_use):
                self.free.extend(reversed(idle))
                return False
            self.region.end()
            return True


class ChannelKeeper:
    """Opens a channel when a call needs one, and another when that has ended. Thread-safe."""

    def __init__(self, connection: Connection, address: Address, ruled_out: str, required: bool):
        """`ruled_out` says why the client never has a channel, if that is so."""
        self._connection, self._address, self._required = connection, address, required
        self.current: Channel | None = None  # it may have ended
        self.refusal: Error = NoChannelError(grpc.StatusCode.FAILED_PRECONDITION, ruled_out)
        self.server_gpu = ""  # the model's name, if the server is on an NVIDIA GPU
        self._ruled_out = ruled_out
        self._declined_until = math.inf if ruled_out else 0.0
        self._opening: Future[None] | None = None
        self._lock, self._openers = threading.RLock(), Workers()

    def get(self, deadline: float) -> Steps[Channel | None]:
        """None if there is no channel to be had now, for the reason in `refusal`."""
        with self._lock:
            settled = self._opening is None or self._opening.done()
            if (channel := self.current) and channel.region.alive:
                return channel
            if time.monotonic() < self._declined_until:
                return None
            if settled or self._opening is None:
                self.current = None
                self.refusal = Error(grpc.StatusCode.UNAVAILABLE, "the server has not answered")
                # On a thread, so that each caller waits by its own deadline.
                self._opening = self._openers.submit(self._open)
            opening = self._opening
        yield Wait(opening, deadline - time.monotonic())
        if opening.done():
            opening.result()
        return self.current

    def get_for_call(self, deadline: float) -> Steps[Channel | None]:
        """Like `get`, but raises the refusal if a channel is required."""
        channel = yield from self.get(deadline)
        if channel is None and self._required and time.monotonic() < deadline:
            why = self.refusal
            raise type(why)(why.code, f"there is no channel: {why.message}", why.retry_after)
        return channel

    def require_possible(self) -> None:
        if self._ruled_out:
            why = f"a call on a GPU's stream needs a channel, but {self._ruled_out}"
            raise NoChannelError(grpc.StatusCode.FAILED_PRECONDITION, why)

    def open_for_gpu(self, size: int) -> Region:
        """A further channel, of one slot, for a GPU's stream."""
        return self._open_region(size, slots=1, gpu_caller=True)

    def open_on_gpu(self, gpu: Any, size: int) -> Region | None:
        """Memory for such a channel's tensors, if the server is on `gpu` and can share some."""
        if not _gpu.may_be_shared(self.server_gpu, gpu):
            return None
        try:
            region = Region(self._connection, self._address, gpu, size, RETRY_SECONDS)
            if region.memory.device == gpu:
                return region
            region.close()
            why = "the server is on another GPU"
        except (Error, OSError, StopIteration) as error:
            why = str(error)
        logging.getLogger("qmm").info("a GPU's calls pass tensors through host memory: %s", why)
        return None

    def close(self) -> None:
        """Closing the connection then ends the channel, and the calls in it."""
        self.current = None

    def _open(self) -> None:
        try:
            self.current = Channel(self._open_region(_slot.CHANNEL_BYTES, _slot.SLOTS))
        except Error as error:
            if error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                self.refusal = Error(grpc.StatusCode.UNAVAILABLE, error.message)
                return
            self.refusal = NoChannelError(error.code, error.message)
            if not self._required:
                self._declined_until = time.monotonic() + RETRY_SECONDS

    def _open_region(self, size: int, slots: int, gpu_caller: bool = False) -> Region:
        request = _wire.message_class("GetServerInfoRequest")()
        deadline = time.monotonic() + RETRY_SECONDS
        info = self._connection.rpc("GetServerInfo", request, deadline).run()
        if _wire.REGION_KINDS.number("host") not in info.region_kinds:
            why = "the server offers no shared memory; run it with --allow_shared_memory"
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, why)
        if info.max_channel_slots < slots:
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "the server offers no channels")
        self.server_gpu = info.device if info.backend == "cuda" else ""
        try:
            return Region(
                self._connection, self._address, None, size, RETRY_SECONDS, slots, gpu_caller
            )
        except (OSError, StopIteration) as error:
            why = f"the server's memory could not be mapped: {error}"
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, why) from None
