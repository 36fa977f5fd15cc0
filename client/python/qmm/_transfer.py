"""A request whose tensors are placed late: inside the message, or in a region."""

from typing import Any

import grpc
import numpy as np

from qmm import _arrays, _wire
from qmm._arrays import Home, Raw, Spec
from qmm._regions import Region
from qmm._types import Error, QuantizedTensor
from qmm._wire import Message

_ALIGNMENT = 256


def padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Transfer:
    def __init__(self, method: str):
        self.method = method
        self.request: Message = _wire.message_class(f"{method}Request")()
        self.home: Home = None  # of the first tensor sent
        self.inputs: list[tuple[Message, Raw]] = []  # each with the Buffer that is to hold it
        self.dense: list[tuple[Any, Spec]] = []  # the caller's arrays, and what they are sent as
        self.received: list[tuple[int, Spec]] = []  # the results in the region, by their offsets
        self.inline = False  # whether `place` left any tensor's bytes in the request
        self._outputs: dict[tuple[int, str], tuple[Message, int]] = {}
        self._region: Region | None = None

    def _send(self, buffer: Message, raw: Raw, source: Any) -> None:
        if not self.inputs:
            self.home = _arrays.home_of(source)
        self.inputs.append((buffer, raw))

    def send_dense(self, tensor: Message, x: Any, *, ids: bool = False) -> Spec:
        spec, raw = _arrays.ids(x) if ids else _arrays.dense(x)
        tensor.dtype = _wire.DTYPES.number(spec.dtype)
        tensor.shape.extend(spec.shape)
        self._send(tensor.values, raw, x)
        self.dense.append((x, spec))
        return spec

    def send_quantized(self, tensor: Message, q: QuantizedTensor[Any]) -> None:
        tensor.format = _wire.FORMATS.number(q.format)
        tensor.shape.extend(q.shape)
        tensor.scale_layout = _wire.SCALE_LAYOUTS.number(q.scale_layout)
        if q.global_scale is not None:
            tensor.global_scale = float(q.global_scale)
        self._send(tensor.codes, _arrays.code_bytes(q.codes, "codes"), q.codes)
        if _wire.FORMATS.name(tensor.format).startswith("fp8"):
            self._send(tensor.scales, _arrays.float32_bytes(q.scales), q.scales)
        else:
            self._send(tensor.scales, _arrays.code_bytes(q.scales, "scales"), q.scales)

    def expect(self, message: Message, field: str, spec: Spec) -> None:
        """Has a result go to the region, if there is one, through the RegionSlice in `field`."""
        self._outputs[id(message), field] = (message, spec.nbytes)

    @property
    def gpu(self) -> Any:
        return self.home if self.home is not None and self.home.type == "cuda" else None

    @property
    def region_bytes(self) -> int:
        inputs = sum(padded(len(raw)) for _, raw in self.inputs)
        return inputs + sum(padded(size) for _, size in self._outputs.values())

    @property
    def has_empty_tensors(self) -> bool:
        inputs = all(len(raw) for _, raw in self.inputs)
        return not (inputs and all(size for _, size in self._outputs.values()))

    def place(self, region: Region | None, offset: int = 0) -> None:
        """Completes the request, for the first time or anew. Tensors go from `offset` on."""
        self._region, self.received, self.inline = region, [], False
        pieces: list[tuple[int, Raw]] = []

        def allot(region_slice: Message, region: Region, size: int) -> None:
            nonlocal offset
            region_slice.region, region_slice.offset, region_slice.size = (
                region.handle,
                offset,
                size,
            )
            offset += padded(size)

        for buffer, raw in self.inputs:
            # A device region takes only the tensors that are on a GPU already.
            if region is None or not len(raw) or (region.gpu and not _arrays.is_tensor(raw)):
                buffer.data = _arrays.on_host(raw).tobytes()
                self.inline |= len(raw) > 0
            else:
                pieces.append((offset, raw))
                allot(buffer.slice, region, len(raw))
        for (_, field), (message, size) in self._outputs.items():
            if region is not None and size:
                allot(getattr(message, field), region, size)
            elif message.HasField(field):
                message.ClearField(field)
        if region is not None:
            region.fill(pieces)

    def receive(self, buffer: Message, spec: Spec) -> Any:
        if self._region is not None and buffer.HasField("slice"):
            raw = self._region.memory[buffer.slice.offset : buffer.slice.offset + spec.nbytes]
            self.received.append((buffer.slice.offset, spec))
        else:
            raw = np.frombuffer(buffer.data, np.uint8)
        if len(raw) != spec.nbytes:
            raise Error(grpc.StatusCode.INTERNAL, f"the server sent {len(raw)} bytes for {spec}")
        return _arrays.copy_out(raw, spec, self.home)

    def receive_dense(self, tensor: Message) -> Any:
        spec = Spec(_wire.DTYPES.name(tensor.dtype), tuple(tensor.shape))
        return self.receive(tensor.values, spec)
