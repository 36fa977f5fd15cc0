"""Changes to the weights on every replica, and the memory of them that lets a replica catch up."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import grpc

from qmm import _arrays, _wire
from qmm._connection import Connection, Dialer
from qmm._transfer import Transfer
from qmm._types import Error, WeightsInfo
from qmm._wire import Message

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20
_LIST_SECONDS = 5.0  # a replica that takes longer to list its weights counts as unreachable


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

    def messages(self, replace: bool) -> Iterator[Message]:
        first = type(self.header)()
        first.CopyFrom(self.header)
        first.replace = replace
        yield first
        for path, data in zip(self._paths, self._buffers, strict=False):
            for start in range(0, len(data), _CHUNK_BYTES):
                chunk = buffer = type(self.header)()
                for field in path:
                    buffer = getattr(buffer, field)
                buffer.data = data[start : start + _CHUNK_BYTES].tobytes()
                yield chunk


@dataclass(frozen=True)
class _Upload:
    info: WeightsInfo
    superseded: frozenset[str]  # the digests that it replaced
    content: Content | None


def _unreachable(error: Error) -> bool:
    return error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class Catalog:
    """Thread-safe. Every method that takes a deadline blocks."""

    def __init__(self, dialer: Dialer, restore_weights: bool):
        self.restores = restore_weights
        self._dialer = dialer
        self._uploads: dict[str, _Upload] = {}
        self._connections: dict[str, Connection] = {}
        self._connections_lock = threading.Lock()
        # Changes to one name go one at a time, so that a restore never undoes a later upload.
        self._change_locks = [threading.Lock() for _ in range(31)]

    def uploaded(self, name: str) -> WeightsInfo | None:
        upload = self._uploads.get(name)
        return upload.info if upload else None

    def put(self, content: Content, replace: bool, deadline: float) -> WeightsInfo:
        name = content.header.name
        with self._change_lock(name):
            previous = self._uploads.get(name)
            superseded = {previous.info.digest, *previous.superseded} if previous else set()

            def send(replica: Connection) -> WeightsInfo:
                if replace and self.restores:
                    superseded.add(self._digest_on(replica, name, deadline))
                return self._send(replica, content, replace, deadline)

            info = self._on_replicas(send)[0]
            kept = content if self.restores else None
            self._uploads[name] = _Upload(info, frozenset(superseded), kept)
            return info

    def delete(self, name: str, deadline: float) -> bool:
        """Returns whether any replica had the weights."""
        request = _wire.message_class("DeleteWeightsRequest")(name=_wire.text(name, "name"))

        def send(replica: Connection) -> bool:
            try:
                replica.rpc("DeleteWeights", request, deadline).run()
            except Error as error:
                if error.code != grpc.StatusCode.NOT_FOUND:
                    raise
                return False
            return True

        with self._change_lock(name):
            found = any(self._on_replicas(send))
            return self._uploads.pop(name, None) is not None or found

    def restore(self, wanted: dict[str, str], deadline: float) -> bool:
        """Mends replicas that lack this client's uploads, given by name and digest.

        Content that someone else has put under a name stays. Returns whether some replica now
        has all that is wanted.
        """

        def has(replica: Connection, name: str, digest: str) -> bool:
            with self._change_lock(name):
                found = self._digest_on(replica, name, deadline)
                upload = self._uploads.get(name)
                if upload is None:
                    return bool(found) and digest in ("", found)
                outdated = found != upload.info.digest and (not found or found in upload.superseded)
                if outdated and upload.content is not None:
                    found = self._send(replica, upload.content, bool(found), deadline).digest
                return found == (digest or upload.info.digest)

        def mend(replica: Connection) -> bool:
            present = [has(replica, name, digest) for name, digest in wanted.items()]
            return all(present)

        return any(self._on_replicas(mend))

    def close(self) -> None:
        with self._connections_lock:
            for connection in self._connections.values():
                connection.close()
        self._uploads.clear()

    def _change_lock(self, name: str) -> threading.Lock:
        return self._change_locks[hash(name) % len(self._change_locks)]

    def _on_replicas(self, visit: Callable[[Connection], T]) -> list[T]:
        """Passes over the replicas that are out of reach, unless all are."""
        targets = self._dialer.address.replicas()
        with self._connections_lock:
            known = self._connections
            self._connections = {t: known.get(t) or Connection(self._dialer, t) for t in targets}
            replicas = list(self._connections.values())
        results, failures = [], []
        for replica in replicas:
            try:
                results.append(visit(replica))
            except Error as error:
                if not _unreachable(error):
                    raise
                failures.append(error)
        if not results:
            raise failures[0]
        return results

    def _digest_on(self, replica: Connection, name: str, deadline: float) -> str:
        if not self._dialer.address.single:
            deadline = min(deadline, time.monotonic() + _LIST_SECONDS)
        request = _wire.message_class("ListWeightsRequest")()
        listed = replica.rpc("ListWeights", request, deadline).run().weights
        return next((str(info.digest) for info in listed if info.name == name), "")

    @staticmethod
    def _send(replica: Connection, content: Content, replace: bool, deadline: float) -> WeightsInfo:
        reply = replica.rpc("PutWeights", content.messages(replace), deadline).run()
        return _wire.read_weights_info(reply.weights)
