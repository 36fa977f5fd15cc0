"""A channel of one slot whose calls a GPU's stream posts, by the protocol of channel_layout.h."""

import contextlib
import math
import sys
import time
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import grpc

from qmm import _arrays, _gpu, _slot
from qmm._arrays import Spec
from qmm._connection import Retries
from qmm._regions import Region
from qmm._rpc import out_of_time
from qmm._transfer import padded
from qmm._types import Error
from qmm._watchdog import WATCHDOG, Failure, Failures
from qmm._wire import Message

# Offsets in the region: of the slot's words, and of this client's requests and tensors.
_SLOT = _slot.HEADER_BYTES
_TIMEOUT, _STATE, _ABANDONED, _SUCCESSES = _SLOT, _SLOT + 16, _SLOT + 20, _SLOT + 24
_REQUESTS, _TENSORS = _SLOT + _slot.SLOT_BYTES, 256 << 10
_SMALLEST_REGION = 2 << 20  # the server counts no less

_SUCCEEDED, _FAILED = 1, 2
_SUCCEEDED_OR_ABANDONED = 1 | 1 << 32


class Rehearsal(NamedTuple):
    """A request that the server has answered once, with the specs of its arrays."""

    method: str
    request: Message
    slices: Sequence[Message]  # the request's RegionSlice for each input, and then for each output
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]

    @property
    def tensor_bytes(self) -> int:
        return sum(padded(spec.nbytes) for spec in (*self.inputs, *self.outputs))

    @property
    def region_bytes(self) -> int:
        return max(1 << (_TENSORS + self.tensor_bytes - 1).bit_length(), _SMALLEST_REGION)


class PreparedGpuCall(NamedTuple):
    """Its tensors are views of the region, as integers, so that copies keep every bit."""

    method: str
    request_offset: int
    inputs: Sequence[Any]
    outputs: Any  # all of them
    layouts: Sequence[tuple[Any, tuple[int, ...], tuple[int, ...], int]]  # for as_strided, by dtype


class GpuSlot:
    """Carries one call at a time, in the order of one stream or of one graph.

    A replay of a graph may come at any time, so the memory stays where it is until `release`.
    """

    def __init__(
        self, region: Region, tensors: Region, stream: Any, max_attempts: int, failures: Failures
    ):
        """`tensors` is either the channel's own region, or one on the stream's GPU.

        The slot is of no more use once `failures`, and so its client, has gone.
        """
        self.region, self._tensors, self.stream = region, tensors, stream
        self.calls: dict[Hashable, PreparedGpuCall] = {}
        self.lent = True  # to a call that is being submitted, or has not been waited for
        self._graph: _gpu.GraphLifetime | None = None
        self._max_attempts, self._failures = max_attempts, weakref.ref(failures)
        self._state, self._abandoned, self._successes = (
            _slot.word(region, offset) for offset in (_STATE, _ABANDONED, _SUCCESSES)
        )
        self._timeout_micros = memoryview(region.memory)[_TIMEOUT:][:8].cast("Q")
        self._state[0] = _SUCCEEDED
        self._failure: Failure | None = None
        # Of the call that the watchdog last saw unfinished.
        self._retries: Retries | None = None
        self._successes_before, self._repost_at = 0, 0.0

        torch = sys.modules["torch"]
        try:
            with torch.inference_mode(False):  # or no call outside that mode could write here
                self._memory = _gpu.pin(region.memory)
                self._poison = self._memory[_ABANDONED:][:4].view(torch.int32)
            self._tensor_memory = self._memory if tensors is region else tensors.memory
            self._address: int = self._memory.data_ptr()
            WATCHDOG.watch(self)
        except BaseException:
            region.end()
            tensors.end()
            with contextlib.suppress(OSError):
                _gpu.unpin(region.memory)
            raise

    def assign(self, stream: Any, capture: _gpu.Capture | None) -> None:
        """Gives a new or orphaned slot to a stream, or to the graph that the stream records."""
        self._graph = _gpu.GraphLifetime(capture.graph) if capture else None
        self.stream, self._handle = stream, stream.cuda_stream
        # A graph's previous replay may have left a call running, and another timeout.
        self._waited, self._timeout = False, math.nan
        self._forget_calls()

    @property
    def is_orphan(self) -> bool:
        return self._graph is not None and self._graph.ended

    def has_room(self, rehearsal: Rehearsal) -> bool:
        fits = _TENSORS + rehearsal.tensor_bytes <= self._tensors.size
        return fits and (self._graph is None or self._has_room_for_request() or self.is_orphan)

    def prepare(self, key: Hashable, rehearsal: Rehearsal) -> PreparedGpuCall:
        if not self._has_room_for_request():
            self._wait()
            self.stream.synchronize()
            self._forget_calls()
        offsets, end = [], _TENSORS
        specs = (*rehearsal.inputs, *rehearsal.outputs)
        for each, spec in zip(rehearsal.slices, specs, strict=True):
            each.region, each.offset, each.size = self._tensors.handle, end, spec.nbytes
            offsets.append(end)
            end += padded(spec.nbytes)
        start = self._next_request
        # The tag comes back with a failure, and tells the watchdog what to post again.
        request = _slot.encode_request(rehearsal.method, rehearsal.request, tag=start)
        if request is None:
            raise ValueError("this call has too many products for a channel")
        memoryview(self.region.memory)[start : start + len(request)] = request
        self._next_request += -(-len(request) // 8) * 8

        torch, count = sys.modules["torch"], len(rehearsal.inputs)
        integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}
        memory = self._tensor_memory
        with torch.inference_mode(False):
            inputs = [
                memory[at:][: spec.nbytes].view(integers[spec.itemsize]).view(spec.shape)
                for at, spec in zip(offsets, rehearsal.inputs, strict=False)
            ]
            outputs = memory[offsets[count] : end].view(torch.int32)
        layouts = [
            (
                _arrays.torch_dtype(spec),
                spec.shape,
                torch.empty(spec.shape, device="meta").stride(),
                (at - offsets[count]) // spec.itemsize,
            )
            for at, spec in zip(offsets[count:], rehearsal.outputs, strict=True)
        ]
        call = self.calls[key] = PreparedGpuCall(rehearsal.method, start, inputs, outputs, layouts)
        return call

    def post(self, call: PreparedGpuCall, arrays: Sequence[Any], timeout: float) -> None:
        """Kernels do the copying, as a small copy takes a copy engine longer."""
        self._wait()
        bitwise_or = sys.modules["torch"].bitwise_or
        for x, place in zip(arrays, call.inputs, strict=True):
            bitwise_or(x.view(place.dtype), 0, out=place)
        if timeout != self._timeout:
            high, low = divmod(_slot.timeout_micros(timeout), 1 << 32)
            _gpu.write_word(self._handle, self._address + _TIMEOUT, low)
            _gpu.write_word(self._handle, self._address + _TIMEOUT + 4, high)
            self._timeout = timeout
        self._waited = False
        _gpu.write_word(self._handle, self._address + _STATE, call.request_offset)

    def collect(self, call: PreparedGpuCall) -> list[Any]:
        self._wait()
        flat = sys.modules["torch"].bitwise_or(call.outputs, self._poison)
        return [flat.view(dtype).as_strided(*layout) for dtype, *layout in call.layouts]

    def inspect(self) -> None:
        """Posts a call again if the server shed it, and abandons a call that has failed."""
        if self._state[0] == _SUCCEEDED:
            self._retries = None
            return
        if self._failure is None:
            try:
                return self._tend()
            except Error as cause:
                self._failure = Failure(cause.code, cause.message, self._graph is not None)
            self._failure.log()
        if failures := self._failures():
            failures.record(self._failure)
        self.abandon()

    def abandon(self) -> None:
        self._abandoned[0] = 0xFFFFFFFF
        self._state[0] = _SUCCEEDED  # so that `inspect` notices any later call
        self.region.end()

    def is_spent(self) -> bool:
        """Whether its channel or its client has gone, and nothing can give it more work."""
        gone = not self.region.alive or self._failures() is None
        return gone and (self.is_orphan if self._graph else not self.lent)

    def release(self) -> None:
        """Waits for the stream, and takes the memory from the GPU. For a slot that `is_spent`."""
        if self._graph is None:
            self.stream.synchronize()
        if WATCHDOG.forget(self):
            self.region.end()
            with sys.modules["torch"].cuda.device(self.stream.device):
                _gpu.unpin(self.region.memory)
            if self._tensors is not self.region:
                self.calls, self._tensor_memory = {}, None
                self._tensors.close()

    def _forget_calls(self) -> None:
        self.calls, self._next_request = {}, _REQUESTS

    def _has_room_for_request(self) -> bool:
        return self._next_request + _slot.REQUEST_ROOM <= _TENSORS

    def _wait(self) -> None:
        """Has the stream wait for the slot's latest call, unless it does already."""
        if self._waited:
            return
        before = self._graph and _gpu.current_capture()
        _gpu.wait_for_bits(self._handle, self._address + _STATE, _SUCCEEDED_OR_ABANDONED)
        # Older releases of HIP report success, and leave the wait out of the graph.
        if before and before == _gpu.current_capture():
            raise RuntimeError("this GPU's runtime cannot capture a wait for memory in a graph")
        self._waited = True

    def _tend(self) -> None:
        now, successes = time.monotonic(), self._successes[0]
        if self._retries is None or successes != self._successes_before:
            self._retries = Retries(self._max_attempts, self._timeout_micros[0] / 1e6 or math.inf)
            self._successes_before, self._repost_at = successes, 0.0
        if self._state[0] == _FAILED:
            offset, error = _slot.read_failure(self.region)
            if not self._repost_at:
                self._repost_at = now + self._retries.delay_after(error)
            if now >= self._repost_at:
                self._state[0], self._repost_at = offset, 0.0
        if not self.region.alive:
            raise Error(grpc.StatusCode.UNAVAILABLE, "the channel has closed")
        if now > self._retries.deadline:
            raise out_of_time()
