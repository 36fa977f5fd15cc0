"""The client's side of the protocol that proto/transport/channel_layout.h defines.

Python has no atomics. An aligned word of a memoryview is loaded or stored whole, and x86-64 keeps
these accesses in order, except that a load may pass an earlier store. Taking a lock forbids that.
"""

import ctypes
import functools
import os
import struct
import threading
import time
from collections.abc import Callable, MutableMapping

import grpc

from qmm import _wire
from qmm._regions import Region
from qmm._rpc import FOREVER_SECONDS, out_of_time, server_error
from qmm._types import Error
from qmm._wire import Message

# Offsets in bytes, within the header and within a slot.
_WATCHED, _DOORBELL, _POSTED, HEADER_BYTES = 0, 64, 256, 512
_TIMEOUT_MICROS, _SLEEPING, _CANCELLED, _ANSWER_BYTES, _ANSWER = 0, 8, 12, 64, 68
SLOT_BYTES = 16384
_MAX_REQUEST_BYTES = 8192
_MAX_PRODUCTS = 64  # the answer to more might not fit a slot

# This client's own choices. Each slot has an equal share of the rest of the region: first for its
# request, and then for the tensors of a small call.
SLOTS = 16
CHANNEL_BYTES = 4 << 20
_SHARES = HEADER_BYTES + SLOTS * SLOT_BYTES
_SHARE_BYTES = (CHANNEL_BYTES - _SHARES) // SLOTS // 256 * 256
REQUEST_ROOM = _MAX_REQUEST_BYTES + 256
TENSOR_ROOM = _SHARE_BYTES - REQUEST_ROOM

# A caller first polls holding the GIL, unless its last call outlasted that. Given cores to spare it
# then polls without the GIL, and then sleeps. Otherwise the server's kernels need its core.
_SPIN_SECONDS = 40e-6
_YIELD_SECONDS = 2e-3
_CORES_TO_SPARE = 4
_NAP_SECONDS = 0.05  # between looks at whether the channel is still open

_SYS_FUTEX, _FUTEX_WAIT, _FUTEX_WAKE = 202, 0, 1
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}
_TaggedCall, _TaggedAnswer = _wire.message_class("TaggedCall"), _wire.message_class("TaggedAnswer")

# The field of TaggedCall and of TaggedAnswer for each method that a slot can carry.
FIELDS = {
    "Quantize": "quantize",
    "Dequantize": "dequantize",
    "ScaledGemm": "scaled_gemm",
    "MultiGemm": "multi_gemm",
    "FeedForward": "feed_forward",
}


def encode_request(method: str, request: Message, tag: int = 0) -> bytes | None:
    """None if the request or its answer is too large for a slot."""
    if method == "MultiGemm" and len(request.products) > _MAX_PRODUCTS:
        return None
    call = _TaggedCall(tag=tag)
    getattr(call, FIELDS[method]).CopyFrom(request)
    body: bytes = call.SerializeToString()
    return struct.pack("<I", len(body)) + body if len(body) <= _MAX_REQUEST_BYTES else None


def decode_answer(method: str, answer: bytes) -> Message:
    """The method's reply. Raises the Error that its RPC would."""
    tagged = _TaggedAnswer.FromString(answer)
    if tagged.HasField(FIELDS[method]):
        return getattr(tagged, FIELDS[method])
    if not tagged.HasField("error"):
        raise Error(grpc.StatusCode.INTERNAL, f"the server's answer is not one to {method}")
    raise _error_of(tagged.error)


def read_failure(region: Region) -> tuple[int, Error]:
    """The tag and the error of the call that has failed in the first slot."""
    size = word(region, HEADER_BYTES + _ANSWER_BYTES)[0]
    tagged = _TaggedAnswer.FromString(region.memory[HEADER_BYTES + _ANSWER :][:size].tobytes())
    return tagged.tag, _error_of(tagged.error)


def _error_of(error: Message) -> Error:
    code = _STATUS_CODES.get(error.code, grpc.StatusCode.INTERNAL)
    return server_error(code, error.message, error.retry_after_millis / 1000 or None)


def timeout_micros(seconds: float) -> int:
    return 0 if seconds > FOREVER_SECONDS else int(seconds * 1e6) + 1


def _slot_offset(index: int) -> int:
    return HEADER_BYTES + index * SLOT_BYTES


def word(region: Region, offset: int) -> memoryview:
    return memoryview(region.memory)[offset : offset + 4].cast("I")


def mark_idle(region: Region, index: int) -> None:
    """Makes a slot that has never been used look like one that was answered."""
    word(region, _slot_offset(index) + _ANSWER_BYTES)[0] = 1


def is_idle(region: Region, index: int) -> bool:
    """Whether the server has finished with the slot and with its call's tensors."""
    return word(region, _slot_offset(index) + _ANSWER_BYTES)[0] != 0


class Slot:
    """Carries one call at a time, for the one thread that holds it.

    It is in `in_use` for as long as it exists, unless it gives up on a call.
    """

    def __init__(self, region: Region, index: int, in_use: MutableMapping[int, "Slot"]):
        self.region, self.index, self._in_use = region, index, in_use
        self._request_offset = _SHARES + index * _SHARE_BYTES
        self.tensors_offset = self._request_offset + REQUEST_ROOM

        slot, memory = _slot_offset(index), memoryview(region.memory)
        self._watched, self._doorbell = word(region, _WATCHED), word(region, _DOORBELL)
        self._posted = word(region, _POSTED + 4 * index)
        self._timeout_micros = memory[slot + _TIMEOUT_MICROS :][:8].cast("Q")
        self._sleeping = word(region, slot + _SLEEPING)
        self._cancelled = word(region, slot + _CANCELLED)
        self._answer_bytes = word(region, slot + _ANSWER_BYTES)
        self._answer = memory[slot + _ANSWER : slot + SLOT_BYTES]
        self._request = memory[self._request_offset : self.tensors_offset]
        self._sleeping[0] = self._cancelled[0] = 0
        self._fence = threading.Lock()
        self._spin_seconds = _SPIN_SECONDS

        libc = ctypes.CDLL(None)  # whose functions release the GIL

        def futex(offset: int, operation: int, value: int) -> Callable[..., int]:
            address = ctypes.c_void_p(region.memory.ctypes.data + offset)
            number = ctypes.c_long(_SYS_FUTEX)
            return functools.partial(libc.syscall, number, address, operation, value)

        self._wake_server = futex(_DOORBELL, _FUTEX_WAKE, 1)
        self._sleep = futex(slot + _ANSWER_BYTES, _FUTEX_WAIT, 0)
        self._yield_core = libc.sched_yield
        self._yield_seconds = _YIELD_SECONDS * (len(os.sched_getaffinity(0)) >= _CORES_TO_SPARE)
        in_use[index] = self

    def exchange(self, request: bytes, deadline: float) -> bytes:
        """Posts what `encode_request` made, and returns the serialized answer.

        After any exception the server may still be using the slot, so drop it.
        """
        clock, answer_bytes = time.monotonic, self._answer_bytes
        start = clock()
        left = deadline - start
        if not left > 0:
            raise out_of_time()
        self._request[: len(request)] = request
        self._timeout_micros[0] = timeout_micros(left)
        try:
            # Python handles no signal between these two stores.
            answer_bytes[0], self._posted[0] = 0, self._request_offset
            with self._fence:
                watched = self._watched[0]
            if not watched:
                self._ring()
            spin_until = start + self._spin_seconds
            while not answer_bytes[0]:
                if clock() > spin_until:
                    self._wait(deadline)
            self._spin_seconds = _SPIN_SECONDS if clock() - start < _SPIN_SECONDS else 0.0
        except BaseException:
            self._cancelled[0] = 1
            self._ring()
            del self._in_use[self.index]
            raise
        return self._answer[: answer_bytes[0]].tobytes()

    def _ring(self) -> None:
        self._doorbell[0] = 1
        self._wake_server()

    def _wait(self, deadline: float) -> None:
        clock, answer_bytes = time.monotonic, self._answer_bytes
        yield_until = min(clock() + self._yield_seconds, deadline)
        while clock() < yield_until:
            self._yield_core()
            if answer_bytes[0]:
                return
        if self._posted[0]:
            self._ring()
        self._sleeping[0] = 1  # the futex call is the fence after this store
        while not answer_bytes[0]:
            if self.region.ended.is_set():
                raise Error(grpc.StatusCode.UNAVAILABLE, "the channel closed during the call")
            if (left := deadline - clock()) <= 0:
                raise out_of_time()
            self._sleep(struct.pack("qq", 0, int(min(left, _NAP_SECONDS) * 1e9)))
        self._sleeping[0] = 0
