"""Calls that are made again and again, with only the values in their arrays changed.

When such a call has succeeded in a slot, the client keeps its request and views of its tensors,
under a key that stands for everything else in its arguments.
"""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from qmm import _arrays, _slot, _wire
from qmm._slot import Slot
from qmm._transfer import Transfer
from qmm._types import FeedForwardLayer, QuantizeOptions, WeightsInfo

# A method's arguments in three parts: its arrays, in the order that it sends them; its timeout; and
# all the rest. The functions that split them raise TypeError for calls that are never prepared.
Split = tuple[tuple[Any, ...], float | None, tuple[Any, ...]]


def split_gemm(
    x: Any, weights: Any, *, bias: Any = None, timeout: float | None = None, **rest: Any
) -> Split:
    return (x,) if bias is None else (x, bias), timeout, (weights, *rest.items())


def split_multi_gemm(x: Any, weights: Any, *, timeout: float | None = None, **rest: Any) -> Split:
    if not isinstance(weights, (list, tuple)):
        raise TypeError("reading these weights might use them up")
    return (x,), timeout, (tuple(weights), *rest.items())


def split_feed_forward(
    x: Any,
    layer: Any,
    expert_ids: Any = None,
    routing_weights: Any = None,
    *,
    timeout: float | None = None,
    **rest: Any,
) -> Split:
    dense = expert_ids is None and routing_weights is None
    return (x,) if dense else (x, expert_ids, routing_weights), timeout, (layer, *rest.items())


def split_quantize(x: Any, format: Any, *, timeout: float | None = None, **rest: Any) -> Split:
    return (x,), timeout, (format, *rest.items())


def is_constant(value: object) -> bool:
    """Whether a value can never come to mean something else, as a tensor of one scale could."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    if type(value) in (FeedForwardLayer, QuantizeOptions, WeightsInfo):
        return all(map(is_constant, vars(value).values()))
    torch = sys.modules.get("torch")
    plain = (str, int, float, type, type(None), np.dtype, np.number)
    return isinstance(value, (*plain, torch.dtype, torch.device) if torch else plain)


class Signature(NamedTuple):
    """What tells one prepared call from another, and this call's arrays."""

    key: Hashable
    arrays: tuple[Any, ...]

    def describes(self, transfer: Transfer) -> bool:
        """Whether any call with this key is `transfer` with its own arrays' bytes copied in."""
        return (
            len(self.arrays) == len(transfer.inputs) == len(transfer.dense)
            and all(
                x is source and _arrays.is_plain(x, spec)
                for x, (source, spec) in zip(self.arrays, transfer.dense, strict=True)
            )
            and not transfer.has_empty_tensors
            and is_constant(self.key)
        )


class PreparedCall:
    """For one slot. It holds for as long as the catalog's generation stays the same."""

    def __init__(
        self, transfer: Transfer, slot: Slot, request: bytes, answer: bytes, generation: object
    ):
        """`transfer` has been placed in the slot, and has received its results."""
        self.generation, self._method, self.request = generation, transfer.method, request
        memory = slot.region.memory
        self._writers = [
            _arrays.writer(memory[buffer.slice.offset :], spec, _arrays.home_of(x))
            for (buffer, _), (x, spec) in zip(transfer.inputs, transfer.dense, strict=True)
        ]
        self._readers = [
            _arrays.reader(memory[offset:], spec, transfer.home)
            for offset, spec in transfer.received
        ]
        # Parsing takes longer than the rest of a call, so an answer is recognized by its bytes: the
        # field that it begins with, and the shapes of its products, which follow the weights'.
        reply = _slot.decode_answer(self._method, answer)
        reply.ClearField("stats")
        self._first_byte = answer[0]
        self._outputs = b"" if self._method == "Quantize" else reply.SerializeToString()
        self.recognizes_answers = self._outputs in answer

    def write_inputs(self, arrays: tuple[Any, ...]) -> None:
        for index, write in enumerate(self._writers):
            write(arrays[index])

    def read_results(self, answer: bytes) -> Any:
        """Raises the answer's error. None if the outputs are not those that were prepared for."""
        if answer[0] != self._first_byte or self._outputs not in answer:
            _slot.decode_answer(self._method, answer)
            return None
        if self._method == "MultiGemm":
            return [read() for read in self._readers]
        if len(self._readers) == 1:
            return self._readers[0]()
        codes, scales = (read() for read in self._readers)
        return _wire.read_quantized(_slot.decode_answer(self._method, answer), codes, scales)
