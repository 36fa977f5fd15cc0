"""Changes to the weights on every replica, and the memory of them that lets a replica catch up."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import grpc

from qmm import _arrays, _steps, _wire
from qmm._connection import Connection, Dialer, Retries
from qmm._steps import Blocking, Steps
from qmm._transfer import Transfer
from qmm._types import Error, WeightsInfo
from qmm._wire import Message

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20
_LIST_SECONDS = 5.0  # a replica that takes longer to list its weights counts as unreachable
_REVERT_SECONDS = 60.0
# No weights have this digest, and the server quotes it when it refuses the call.
_FAILED_UPLOAD = "none, as the upload failed"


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


def _unanswered(error: BaseException) -> bool:
    silent = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
    return not isinstance(error, Error) or error.code in silent


@dataclass
class _Delivery:
    """What became of an upload on one replica."""

    replica: Connection
    before: str  # the digest that the name had, if any
    taken: WeightsInfo | None = None
    unanswered: bool = False  # so it may have been taken


class Catalog:
    """Thread-safe. Every method that takes a deadline blocks."""

    def __init__(self, dialer: Dialer, restore_weights: bool):
        self.restores = restore_weights
        self._dialer = dialer
        self._uploads: dict[str, _Upload] = {}
        # What a name held before this client's first upload, which failed and may have stayed.
        self._earlier_digests: dict[str, str] = {}
        self._connections: dict[str, Connection] = {}
        self._connections_lock = threading.Lock()
        # Changes to one name go one at a time, so that a restore never undoes a later upload.
        self._change_locks = [threading.Lock() for _ in range(31)]

    def uploaded(self, name: str) -> WeightsInfo | None:
        upload = self._uploads.get(name)
        return upload.info if upload else None

    def digest_of(self, name: str) -> str:
        """What this client's calls insist on, if anything."""
        upload = self._uploads.get(name)
        return upload.info.digest if upload else self._earlier_digests.get(name, "")

    def put(self, content: Content, replace: bool, retries: Retries) -> WeightsInfo:
        """If it fails or is interrupted, the upload is withdrawn from the replicas that took it."""
        name, deadline = content.header.name, retries.deadline
        deliveries: dict[str, _Delivery] = {}

        def send(replica: Connection) -> WeightsInfo:
            before = self._digest_on(replica, name, deadline)
            delivery = deliveries.setdefault(replica.target, _Delivery(replica, before))
            try:
                delivery.taken = self._send(replica, content, replace, deadline)
            except BaseException as error:
                delivery.unanswered |= _unanswered(error)
                raise
            return delivery.taken

        def attempt() -> Steps[WeightsInfo]:
            info: WeightsInfo = yield Blocking(lambda: self._on_replicas(send)[0])
            return info

        with self._change_lock(name):
            try:
                info = _steps.run(retries.repeat(attempt))
            except Error as error:
                outcome = self._withdraw(name, list(deliveries.values()))
                raise Error(error.code, error.message + outcome, error.retry_after) from None
            except BaseException as interrupt:
                if outcome := self._withdraw(name, list(deliveries.values())):
                    interrupt.add_note(outcome.removeprefix("; "))
                raise
            superseded = {delivery.before for delivery in deliveries.values()}
            if previous := self._uploads.get(name):
                superseded |= {previous.info.digest, *previous.superseded}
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
            self._earlier_digests.pop(name, None)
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
                    return bool(found) and (digest or self.digest_of(name)) in ("", found)
                outdated = found != upload.info.digest and (not found or found in upload.superseded)
                if outdated and upload.content and not self._was_replaced(upload, deadline):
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

    def _was_replaced(self, upload: _Upload, deadline: float) -> bool:
        """Whether some replica has another client's content under the name, and none has this."""
        address = self._dialer.address
        if address.single or not address.listable:
            return False
        name = upload.info.name
        found = set(self._on_replicas(lambda replica: self._digest_on(replica, name, deadline)))
        return upload.info.digest not in found and bool(found - upload.superseded - {""})

    def _change_lock(self, name: str) -> threading.Lock:
        return self._change_locks[hash(name) % len(self._change_locks)]

    def _withdraw(self, name: str, deliveries: list[_Delivery]) -> str:
        """Undoes a failed upload. Returns what to add to the error."""
        digests = [delivery.taken.digest for delivery in deliveries if delivery.taken]
        emptied = in_doubt = 0
        for delivery in deliveries:
            if delivery.taken is None:
                in_doubt += delivery.unanswered
                continue
            try:
                emptied += not self._revert(delivery, delivery.taken)
            except Error:
                in_doubt += 1
        if in_doubt:  # calls then insist on what was there before, and put it back if they can
            if own := self._uploads.get(name):
                self._uploads[name] = _Upload(own.info, own.superseded.union(digests), own.content)
            else:
                earlier = next((each.before for each in deliveries if each.before), _FAILED_UPLOAD)
                self._earlier_digests.setdefault(name, earlier)
        replicas = len(self._connections)
        if replicas <= 1 and not in_doubt:
            return ""
        holders = f"{in_doubt} may hold" if in_doubt else "none holds"
        loss = f"; {emptied} lost the weights that it replaced" if emptied else ""
        return (
            f"; {len(digests)} of {replicas} replicas took the upload, and {holders} it now{loss}"
        )

    def _revert(self, delivery: _Delivery, taken: WeightsInfo) -> bool:
        """Takes an upload off a replica. Returns False if what it replaced is lost."""
        replica, name, deadline = delivery.replica, taken.name, time.monotonic() + _REVERT_SECONDS
        if delivery.before == taken.digest:
            return True
        if self._digest_on(replica, name, deadline) != taken.digest:
            return True  # someone else has changed it since
        own = self._uploads.get(name)
        if own and own.content and own.info.digest == delivery.before:
            with contextlib.suppress(Error):
                self._send(replica, own.content, True, deadline)
                return True
        request = _wire.message_class("DeleteWeightsRequest")(name=name)
        replica.rpc("DeleteWeights", request, time.monotonic() + _LIST_SECONDS).run()
        return not delivery.before

    def _replicas(self) -> list[Connection]:
        address = self._dialer.address
        targets = address.replicas()
        with self._connections_lock:
            # Where the replicas cannot be listed, a new connection picks one, and stays with it.
            known = self._connections if address.listable else {}
            self._connections = {
                target: known.get(target) or Connection(self._dialer, target, balanced=False)
                for target in targets
            }
            return list(self._connections.values())

    def _on_replicas(self, visit: Callable[[Connection], T]) -> list[T]:
        """Passes over the replicas that are out of reach, unless all are or the time runs out."""
        results, failures = [], []
        for replica in self._replicas():
            try:
                results.append(visit(replica))
            except Error as error:
                if error.code != grpc.StatusCode.UNAVAILABLE:
                    raise
                failures.append(error)
        if not results:
            raise failures[0]
        return results

    def _digest_on(self, replica: Connection, name: str, deadline: float) -> str:
        limit = deadline
        if not self._dialer.address.single:
            limit = min(deadline, time.monotonic() + _LIST_SECONDS)
        request = _wire.message_class("ListWeightsRequest")(name=name)
        try:
            listed = replica.rpc("ListWeights", request, limit).run().weights
        except Error as error:
            if error.code != grpc.StatusCode.DEADLINE_EXCEEDED or limit == deadline:
                raise
            silence = f"{replica.target} did not answer in {_LIST_SECONDS:g} s"
            raise Error(grpc.StatusCode.UNAVAILABLE, silence) from None
        return next((str(info.digest) for info in listed if info.name == name), "")

    @staticmethod
    def _send(replica: Connection, content: Content, replace: bool, deadline: float) -> WeightsInfo:
        reply = replica.rpc("PutWeights", content.messages(replace), deadline).run()
        return _wire.read_weights_info(reply.weights)
