"""Calls that a GPU's stream makes, so that the host never waits and a graph can capture them.

A slot belongs to one stream or to one graph, whose order keeps its calls apart.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from qmm import _arrays, _gpu, _steps, _watchdog
from qmm._arrays import Spec
from qmm._channel import ChannelKeeper
from qmm._dispatcher import Computation, Dispatcher
from qmm._gpu_slot import GpuSlot, PreparedGpuCall, Rehearsal
from qmm._prepared import Signature, is_constant
from qmm._rpc import out_of_time
from qmm._types import QuantizedTensor

T = TypeVar("T")

# A stream, and the id of the capture that it records, if any.
_Owner = tuple[Any, int | None]
# Makes a call anew, with each of its tensors replaced by what this function gives for it.
Builder = Callable[[Callable[[Any], Any]], Computation[Any]]


def _current_owner() -> tuple[_Owner, _gpu.Capture | None]:
    capture = _gpu.current_capture()
    return (sys.modules["torch"].cuda.current_stream(), capture.id if capture else None), capture


class SubmittedCall(Generic[T]):
    """A call that a GPU's stream will post. What is enqueued before `wait` runs beside it."""

    def __init__(self, owner: _Owner, slot: GpuSlot, call: PreparedGpuCall):
        self._owner, self._call = owner, call
        self._slot: GpuSlot | None = slot

    def wait(self) -> T:
        """Has the stream wait for the answer, and returns the result without waiting itself."""
        if (slot := self._slot) is None:
            raise ValueError("this call has been waited for already")
        with sys.modules["torch"].cuda.device(slot.stream.device):
            if _current_owner()[0] != self._owner:
                raise ValueError("wait on the stream, and in the graph, that submitted it")
            results: Any = slot.collect(self._call)
        self._slot, slot.lent = None, False
        result: T = results if self._call.method == "MultiGemm" else results[0]
        return result

    def __del__(self) -> None:
        if self._slot is not None:
            self._slot.lent = False  # its next call waits for this one first


class GpuCalls:
    """Thread-safe."""

    def __init__(self, dispatcher: Dispatcher, channels: ChannelKeeper, max_attempts: int):
        self._dispatcher, self._channels, self._max_attempts = dispatcher, channels, max_attempts
        self.failures = _watchdog.Failures()
        self._slots: dict[_Owner, list[GpuSlot]] = {}
        self._lock = threading.RLock()

    def submit(
        self, signature: Signature, generation: object, timeout: float, build: Builder
    ) -> SubmittedCall[Any]:
        """`generation` is the catalog's, on which the digests in a request depend."""
        self.failures.raise_if_new()
        if not timeout > 0:
            raise out_of_time()
        key, arrays = (signature.key, generation), signature.arrays
        if not all(_arrays.is_on_gpu(x) and x.device == arrays[0].device for x in arrays):
            raise TypeError("a call on a GPU's stream needs all its tensors on that GPU")
        with sys.modules["torch"].cuda.device(arrays[0].device):
            owner, capture = _current_owner()
            slot = self._lend(owner, lambda each: key in each.calls)
            try:
                if slot is None:
                    rehearsal = self._rehearse(signature, build)
                    slot = self._lend_with_room(owner, capture, rehearsal)
                    slot.prepare(key, rehearsal)
                call = slot.calls[key]
                slot.post(call, arrays, timeout)
                return SubmittedCall(owner, slot, call)
            except BaseException:
                if slot is not None:
                    slot.lent = False
                raise

    def synchronize(self) -> None:
        if self._slots:
            sys.modules["torch"].cuda.current_stream().synchronize()
        _watchdog.tidy()
        self.failures.raise_if_new()

    def close(self) -> None:
        """Lets the GPU finish the calls that it was given. Later replays of graphs fail."""
        with self._lock:
            slots, self._slots = [slot for owned in self._slots.values() for slot in owned], {}
        for slot in slots:
            sys.modules["torch"].cuda.synchronize(slot.stream.device)
            slot.region.end()
        _watchdog.tidy()

    def _rehearse(self, signature: Signature, build: Builder) -> Rehearsal:
        """Makes the call from the host, on zeros.

        That raises a mistake at once, restores lost weights, and gives the outputs' shapes.
        """
        zeros = functools.partial(sys.modules["torch"].zeros, device="cpu")
        computation = build(lambda x: zeros(x.shape, dtype=x.dtype))
        transfer = computation.call.transfer
        if computation.call.metadata or not is_constant(signature.key):
            raise TypeError("a call on a GPU's stream takes no traceparent, and resident weights")
        for x, spec in transfer.dense:
            if x.dtype != _arrays.torch_dtype(spec):
                raise TypeError(
                    f"a call on a GPU's stream does not convert {x.dtype}; cast it first"
                )
        self._channels.require_possible()
        result = _steps.run(self._dispatcher.run(computation))
        if isinstance(result, QuantizedTensor):
            raise TypeError("a graph cannot capture quantize, whose result has numbers on the host")
        _gpu.warn_unless_mps(self._channels.server_gpu, signature.arrays[0].device)
        request, several = transfer.request, transfer.method == "MultiGemm"
        products, results = (request.products, result) if several else ([request], [result])
        return Rehearsal(
            transfer.method,
            request,
            [buffer.slice for buffer, _ in transfer.inputs] + [each.output for each in products],
            [spec for _, spec in transfer.dense],
            [Spec(_arrays.dtype_name(y.dtype), tuple(y.shape)) for y in results],
        )

    def _lend(self, owner: _Owner, suits: Callable[[GpuSlot], bool]) -> GpuSlot | None:
        with self._lock:
            for slot in self._slots.get(owner, ()):
                if not slot.lent and slot.region.alive and suits(slot):
                    slot.lent = True
                    return slot
            return None

    def _lend_with_room(
        self, owner: _Owner, capture: _gpu.Capture | None, rehearsal: Rehearsal
    ) -> GpuSlot:
        """One of the owner's, or else one that a destroyed graph has left, or else a new one."""

        def suits(slot: GpuSlot) -> bool:
            return bool(slot.stream.device == owner[0].device) and slot.has_room(rehearsal)

        if slot := self._lend(owner, suits):
            return slot
        _watchdog.tidy()
        with self._lock:
            for other in self._slots:
                if slot := self._lend(other, lambda each: each.is_orphan and suits(each)):
                    break
            kept = {
                other: [each for each in owned if each is not slot and not each.is_spent()]
                for other, owned in self._slots.items()
            }
            self._slots = {other: owned for other, owned in kept.items() if owned}
        if slot is None:
            region = self._channels.open_for_gpu(rehearsal.region_bytes)
            tensors = self._channels.open_on_gpu(owner[0].device, region.size)
            slot = GpuSlot(region, tensors or region, owner[0], self._max_attempts, self.failures)
        slot.assign(owner[0], capture)
        with self._lock:
            self._slots.setdefault(owner, []).append(slot)
        return slot
