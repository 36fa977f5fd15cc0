"""Changes to the weights on every replica, and the memory of them that lets a replica catch up.

docs/client.md states the rules, which the C++ client follows too.
"""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc

from qmm import _steps, _wire
from qmm._connection import Connection, Dialer, Retries
from qmm._replicas import Held, Listings, Replicas
from qmm._steps import Blocking, Steps, Workers
from qmm._types import Error, FeedForwardLayer, WeightsInfo, layer_digest
from qmm._upload import Content, StagedUpload

_LOG = logging.getLogger("qmm")
_MAY_BE_HELD = "a server may hold the upload"
# No weights have this digest, and the server quotes it when it refuses the call.
_FAILED_UPLOAD = "none, as the upload failed"
UNLISTED = "none, as a matrix was missing"  # likewise for a layer
# Far more than any server accepts, so the names of a larger layer are not worth going through.
_MOST_EXPERTS = 1 << 16
# A restore of more names than this starts with one listing of everything that a replica has.
_MOST_ASKED_BY_NAME = 8


class Wanted(NamedTuple):
    """The weights that a call needs."""

    # Names and digests. "" stands for this client's upload, or for any content if it made none.
    weights: tuple[tuple[str, str], ...]
    layer_digest: str = ""  # of all of them together, if the caller gave one


class Restoration(NamedTuple):
    """What came of a restore, unless sending failed."""

    replica: Connection | None = None  # one that has all that is wanted
    lacking: str = ""  # or else the name, if any, under which none has what is wanted


@dataclass
class _Write:
    """This client's latest upload under a name."""

    digest: str = _FAILED_UPLOAD  # what calls insist on
    rows: int = 0
    write_id: int = 0
    taken_by: set[int] = field(default_factory=set)  # the servers that committed it
    supersedes: set[int] = field(default_factory=set)  # the writes that it is known to replace
    content: Content | None = None  # for as long as it may be restored

    def is_foreign(self, held: Held) -> bool:
        """Whether a replica has content that this write neither has nor replaced."""
        return held.digest not in ("", self.digest) and held.write_id not in self.supersedes


@dataclass
class _Delivery:
    """What the attempts at one upload have found out."""

    write: _Write
    earlier: str = _FAILED_UPLOAD  # the digest that a replica had under the name
    may_be_held: bool = False  # a commit was sent


def _report(missed: dict[str, Error], name: str) -> None:
    for replica, error in missed.items():
        _LOG.warning("%s missed a change to %r: %r", replica, name, error.message)


class Catalog:
    """Thread-safe. Every method that takes a deadline blocks."""

    def __init__(self, dialer: Dialer, restore_weights: bool, upload_timeout: float):
        self.restores = restore_weights
        self.writes: dict[str, _Write] = {}
        self._upload_timeout = upload_timeout
        self._replicas = Replicas(dialer)
        self._listed_digests: dict[str, str] = {}
        self._layer_digests: dict[FeedForwardLayer, str] = {}  # replaced whenever a digest changes
        self.generation = object()  # likewise, just after
        # Changes to one name go one at a time, so that a restore never undoes a later upload.
        self._change_locks = [threading.Lock() for _ in range(31)]
        self._restorers = Workers()
        self._restoring: dict[Wanted, Future[Restoration]] = {}
        self._restoring_lock = threading.Lock()

    def digest_of(self, name: str) -> str:
        """What this client's calls insist on, if anything."""
        write = self.writes.get(name)
        return write.digest if write else ""

    def digest_of_layer(self, layer: FeedForwardLayer) -> str:
        """Empty unless this client uploaded some of the layer's matrices.

        The others count with the content that the latest `restore` found them to have, and until
        it has found them this is UNLISTED.
        """
        known = self._layer_digests
        if layer not in known:
            names = list(layer.names()) if layer.expert_count <= _MOST_EXPERTS else []
            digests = [self.digest_of(name) or self._listed_digests.get(name, "") for name in names]
            pinned = layer_digest(digests) if all(digests) else UNLISTED
            known[layer] = pinned if any(name in self.writes for name in names) else ""
        return known[layer]

    def put(self, content: Content, replace: bool, retries: Retries) -> WeightsInfo:
        """If any replica refuses the upload, none takes it."""
        name = content.header.name
        write = _Write(
            write_id=secrets.randbits(64) | 1, content=content if self.restores else None
        )
        delivery = _Delivery(write)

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
                # Calls insist on what was there before, so that the failed upload answers none.
                self._record(name, self.writes.get(name) or _Write(delivery.earlier))
                if isinstance(error, Error):
                    raise Error(error.code, f"{error.message}; {_MAY_BE_HELD}") from None
                error.add_note(_MAY_BE_HELD)
                raise
            write.digest, write.rows = info.digest, info.shape[0]
            if previous := self.writes.get(name):
                previous.supersedes |= {previous.write_id, *write.supersedes}
                write.supersedes = previous.supersedes
            write.supersedes.discard(0)
            self._record(name, write)
            return info

    def delete(self, name: str, deadline: float) -> bool:
        """Returns whether any replica had the weights, or calls would have restored them."""
        request = _wire.message_class("DeleteWeightsRequest")(name=_wire.text(name, "name"))

        def send(replica: Connection, _: Held) -> bool:
            try:
                replica.rpc("DeleteWeights", request, deadline).run()
            except Error as error:
                if error.code != grpc.StatusCode.NOT_FOUND:
                    raise
                return False
            return True

        with self._changing(name, deadline):
            missed: dict[str, Error] = {}
            found = self._replicas.visit(self._replicas.connect(), name, deadline, send, missed)
            _report(missed, name)
            own = self.writes.pop(name, _Write())
            self._listed_digests.pop(name, None)
            self._digests_changed()
            return any(found.values()) or own.write_id != 0

    def restore(self, wanted: Wanted) -> Future[Restoration]:
        """Starts sending this client's uploads to the replicas that lost or missed them.

        Calls that want the same weights share one restore.
        """

        def run() -> Restoration:
            try:
                return self._restore(wanted)
            finally:
                with self._restoring_lock:
                    del self._restoring[wanted]

        with self._restoring_lock:
            if wanted not in self._restoring:
                self._restoring[wanted] = self._restorers.submit(run)
            return self._restoring[wanted]

    def close(self) -> None:
        self._replicas.close()
        self.writes.clear()

    def _record(self, name: str, write: _Write) -> None:
        self.writes[name] = write
        self._digests_changed()

    def _digests_changed(self) -> None:
        self._layer_digests = {}
        self.generation = object()

    def _restore(self, wanted: Wanted) -> Restoration:
        replicas = self._replicas.connect()
        listings: Listings = {}
        if len(wanted.weights) > _MOST_ASKED_BY_NAME:
            with contextlib.suppress(Error):  # a busy server sheds a long listing, but not a name
                deadline = time.monotonic() + self._upload_timeout
                listings = self._replicas.list_weights(replicas, deadline)
        # The replicas that have all the wanted weights so far, each with its digests of them.
        ready: dict[Connection, list[str]] = {replica: [] for replica in replicas}
        for name, given in wanted.weights:
            held = {replica: each.get(name, Held()) for replica, each in listings.items()}
            own, failure = self.digest_of(name), None
            if not listings or (own and any(each.digest != own for each in held.values())):
                held, own, failure = self._restore_one(name, given, replicas)
            for replica in list(ready):
                found = held.get(replica, Held()).digest
                ready[replica].append(found)
                if not found or (given or own) not in ("", found):
                    del ready[replica]
            if not ready:
                if failure:
                    raise failure
                return Restoration(lacking=name)
        for replica, digests in ready.items():
            if wanted.layer_digest in ("", layer_digest(digests)):
                names = (name for name, _ in wanted.weights)
                self._listed_digests.update(zip(names, digests, strict=True))
                self._digests_changed()
                return Restoration(replica)
        return Restoration()

    def _restore_one(
        self, name: str, given: str, replicas: list[Connection]
    ) -> tuple[dict[Connection, Held], str, Error | None]:
        """What the replicas within reach then have, the name's `digest_of`, and any failure."""
        deadline = time.monotonic() + self._upload_timeout
        with self._changing(name, deadline):
            held = self._replicas.visit(replicas, name, deadline, lambda _, each: each, {})
            own, write = self.digest_of(name), self.writes.get(name)
            if not write or given not in ("", own):
                return held, own, None
            return held, own, self._put_back(write, held, deadline)

    @staticmethod
    def _put_back(write: _Write, held: dict[Connection, Held], deadline: float) -> Error | None:
        """Offers the write to the replicas that lack it, and updates `held`. Returns any failure.

        It commits only if no replica shows that someone has replaced or deleted the write. After
        such a sign, the write is not offered again.
        """
        if write.content is None or any(map(write.is_foreign, held.values())):
            write.content = None
            return None
        failure, staged = None, {}
        with contextlib.ExitStack() as stack:
            for replica, found in held.items():
                if found.digest == write.digest:
                    continue
                supersedes = [found.write_id] if found.digest else []
                restore = {"taken_by": list(write.taken_by), "supersedes": supersedes}
                terms = {"write_id": write.write_id, "restore": restore}
                try:
                    upload = StagedUpload(replica, write.content, terms, deadline)
                    stack.callback(upload.close)
                    upload.await_staging()
                    staged[replica] = upload
                except Error as error:
                    if error.code == grpc.StatusCode.ALREADY_EXISTS:
                        write.content = None
                        return None
                    failure = error
            for upload in staged.values():
                upload.start_commit()
            for replica, upload in staged.items():
                try:
                    upload.finish_commit()
                    write.taken_by.add(upload.server_id)
                    held[replica] = Held(write.digest, write.write_id)
                except Error as error:
                    failure = error
        return failure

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
        write, name = delivery.write, content.header.name

        def stage(replica: Connection, held: Held) -> tuple[StagedUpload, WeightsInfo]:
            write.supersedes.add(held.write_id)
            if held.digest and not delivery.may_be_held:
                delivery.earlier = held.digest
            terms = {"write_id": write.write_id, "replace": replace}
            upload = StagedUpload(replica, content, terms, deadline)
            stack.callback(upload.close)
            return upload, upload.await_staging()

        missed: dict[str, Error] = {}
        with contextlib.ExitStack() as stack:
            staged = self._replicas.visit(self._replicas.connect(), name, deadline, stage, missed)
            delivery.may_be_held = True
            for upload, _ in staged.values():
                upload.start_commit()
            for replica, (upload, _) in staged.items():
                try:
                    write.supersedes.add(upload.finish_commit())
                    write.taken_by.add(upload.server_id)
                except Error as error:  # no different from a replica that was down
                    missed[replica.target] = error
        first, (_, info) = next(iter(staged.items()))
        if not write.taken_by:
            raise missed[first.target]
        _report(missed, name)
        return info
