"""Changes to the weights on every replica, and the memory of them that lets a replica catch up."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import grpc

from qmm import _steps, _wire
from qmm._connection import Connection, Dialer, Retries
from qmm._steps import Blocking, Steps
from qmm._types import Error, WeightsInfo
from qmm._upload import Content, StagedUpload

T = TypeVar("T")

_LOG = logging.getLogger("qmm")
_MAY_BE_HELD = "a server may hold the upload"
_LIST_SECONDS = 5.0  # a replica that takes longer to list its weights counts as unreachable
# No weights have this digest, and the server quotes it when it refuses the call.
_FAILED_UPLOAD = "none, as the upload failed"


@dataclass(frozen=True)
class _Upload:
    info: WeightsInfo
    superseded: frozenset[str]  # the digests that it replaced
    content: Content | None

    def outdates(self, digest: str) -> bool:
        """Whether a replica that holds this digest, or nothing, has yet to get the upload."""
        return digest != self.info.digest and (not digest or digest in self.superseded)


@dataclass
class _Delivery:
    """What the attempts at one upload have found out."""

    digest: str = ""
    earlier: str = _FAILED_UPLOAD  # the digest that a replica had under the name
    replaced: set[str] = field(default_factory=set)  # those that any had
    may_be_held: bool = False  # a commit was sent


def _report(missed: dict[str, Error], name: str) -> None:
    for replica, error in missed.items():
        _LOG.warning("%s missed a change to %r: %r", replica, name, error.message)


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
        """If any replica refuses the upload, none takes it."""
        name, delivery = content.header.name, _Delivery()

        def attempt() -> Steps[WeightsInfo]:
            info: WeightsInfo = yield Blocking(
                lambda: self._deliver(content, replace, retries.deadline, delivery)
            )
            return info

        with self._changing(name, retries.deadline):
            try:
                info = _steps.run(retries.repeat(attempt))
            except BaseException as error:
                if not delivery.may_be_held:
                    raise
                self._distrust(name, delivery)
                if isinstance(error, Error):
                    raise Error(error.code, f"{error.message}; {_MAY_BE_HELD}") from None
                error.add_note(_MAY_BE_HELD)
                raise
            superseded = delivery.replaced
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

        with self._changing(name, deadline):
            missed: dict[str, Error] = {}
            found = any(self._on_replicas(send, missed))
            _report(missed, name)
            self._earlier_digests.pop(name, None)
            return self._uploads.pop(name, None) is not None or found

    def restore(self, wanted: dict[str, str], deadline: float) -> bool:
        """Mends replicas that lack this client's uploads, given by name and digest.

        Content that someone else has put under a name stays. Returns whether some replica now
        has all that is wanted.
        """

        def has(replica: Connection, name: str, digest: str) -> bool:
            with self._changing(name, deadline):
                found = self._digest_on(replica, name, deadline)
                upload = self._uploads.get(name)
                if upload is None:
                    return bool(found) and (digest or self.digest_of(name)) in ("", found)
                content = upload.content
                if content and upload.outdates(found) and not self._was_replaced(upload, deadline):
                    found = self._put_back(replica, upload, content, deadline)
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

    def _put_back(
        self, replica: Connection, upload: _Upload, content: Content, deadline: float
    ) -> str:
        """Returns the digest that the replica then holds."""
        with contextlib.closing(StagedUpload(replica, content, True, deadline)) as staged:
            info = staged.await_staging()
            # Until staging claimed the name, another client could still change it.
            found = self._digest_on(replica, info.name, deadline)
            if not upload.outdates(found):
                return found
            staged.start_commit()
            staged.finish_commit()
            return info.digest

    def _was_replaced(self, upload: _Upload, deadline: float) -> bool:
        """Whether some replica has another client's content under the name, and none has this."""
        address = self._dialer.address
        if address.single or not address.listable:
            return False
        name = upload.info.name
        found = set(self._on_replicas(lambda replica: self._digest_on(replica, name, deadline)))
        return upload.info.digest not in found and bool(found - upload.superseded - {""})

    @contextlib.contextmanager
    def _changing(self, name: str, deadline: float) -> Iterator[None]:
        lock = self._change_locks[hash(name) % len(self._change_locks)]
        left = max(deadline - time.monotonic(), 0)
        if not lock.acquire(timeout=min(left, threading.TIMEOUT_MAX)):
            message = "the time ran out behind this client's change to weights"
            raise Error(grpc.StatusCode.DEADLINE_EXCEEDED, message)
        try:
            yield
        finally:
            lock.release()

    def _deliver(
        self, content: Content, replace: bool, deadline: float, delivery: _Delivery
    ) -> WeightsInfo:
        """One attempt: no replica is told to commit until all within reach have staged it."""

        def stage(replica: Connection) -> tuple[StagedUpload, WeightsInfo]:
            before = self._digest_on(replica, content.header.name, deadline)
            delivery.replaced.add(before)
            if before and not delivery.may_be_held:
                delivery.earlier = before
            upload = StagedUpload(replica, content, replace, deadline)
            stack.callback(upload.close)
            return upload, upload.await_staging()

        missed: dict[str, Error] = {}
        with contextlib.ExitStack() as stack:
            staged = self._on_replicas(stage, missed)
            info = staged[0][1]
            delivery.digest, delivery.may_be_held = info.digest, True
            for upload, _ in staged:
                upload.start_commit()
            taken = False
            for upload, _ in staged:
                try:
                    upload.finish_commit()
                    taken = True
                except Error as error:  # no different from a replica that was down
                    missed[upload.target] = error
        if not taken:
            raise missed[staged[0][0].target]
        _report(missed, info.name)
        return info

    def _distrust(self, name: str, delivery: _Delivery) -> None:
        """Has calls insist on what was there before, and put it back if they can."""
        if own := self._uploads.get(name):
            self._uploads[name] = _Upload(own.info, own.superseded | {delivery.digest}, own.content)
        else:
            self._earlier_digests.setdefault(name, delivery.earlier)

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

    def _on_replicas(
        self, visit: Callable[[Connection], T], missed: dict[str, Error] | None = None
    ) -> list[T]:
        """Passes over the replicas that are out of reach, unless all are or the time runs out."""
        results, failures = [], {} if missed is None else missed
        for replica in self._replicas():
            try:
                results.append(visit(replica))
            except Error as error:
                if error.code != grpc.StatusCode.UNAVAILABLE:
                    raise
                failures[replica.target] = error
        if not results:
            raise next(iter(failures.values()))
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
