"""Weights on their way to one replica."""

import queue
import time
from collections.abc import Iterator

from qmm import _arrays, _wire
from qmm._connection import Connection
from qmm._transfer import Transfer
from qmm._types import WeightsInfo
from qmm._wire import Message

_CHUNK_BYTES = 1 << 20
# Without a deadline, a replica would discard an upload while slower ones are still receiving it.
_LONGEST_SECONDS = 24 * 3600
_Step = _wire.message_class("StageWeightsRequest")


class Content:
    """The messages of an upload. With `keep`, later changes to the arrays do not reach them."""

    def __init__(self, transfer: Transfer, keep: bool):
        self.header: Message = transfer.request
        # In the order that Calls.put_weights sends them.
        paths = [("dense", "values")]
        if self.header.weights.HasField("quantized"):
            paths = [("quantized", "codes"), ("quantized", "scales")]
        self._paths = [*(("weights", *path) for path in paths), ("bias", "values")]
        hosts = [_arrays.on_host(raw) for _, raw in transfer.inputs]
        self._buffers = [host.copy() for host in hosts] if keep else hosts

    def parts(self, replace: bool) -> Iterator[Message]:
        first = _Step(part=self.header)
        first.part.replace = replace
        yield first
        for path, data in zip(self._paths, self._buffers, strict=False):
            for start in range(0, len(data), _CHUNK_BYTES):
                chunk = _Step()
                buffer = chunk.part
                for field in path:
                    buffer = getattr(buffer, field)
                buffer.data = data[start : start + _CHUNK_BYTES].tobytes()
                yield chunk


class StagedUpload:
    """Until `start_commit`, it changes nothing on the replica, and `close` discards it there."""

    def __init__(self, replica: Connection, content: Content, replace: bool, deadline: float):
        self.target = replica.target
        self._commit: queue.SimpleQueue[bool] = queue.SimpleQueue()
        deadline = min(deadline, time.monotonic() + _LONGEST_SECONDS)
        self._call = replica.stream("StageWeights", self._requests(content, replace), deadline)

    def await_staging(self) -> WeightsInfo:
        return _wire.read_weights_info(self._call.read().weights)

    def start_commit(self) -> None:
        """In two halves, so that every replica is told before any is waited for."""
        self._commit.put(True)

    def finish_commit(self) -> None:
        self._call.finish()

    def close(self) -> None:
        self._call.close()
        self._commit.put(False)

    def _requests(self, content: Content, replace: bool) -> Iterator[Message]:
        yield from content.parts(replace)
        yield _Step(stage={})
        if self._commit.get():
            yield _Step(commit={})
