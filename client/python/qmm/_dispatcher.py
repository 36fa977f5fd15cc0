"""Sees a computing call through: its memory, its retries, and weights that a replica lacks."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import grpc

from qmm import _wire
from qmm._catalog import Catalog
from qmm._connection import Connection, Retries
from qmm._regions import Region, RegionPool
from qmm._rpc import Metadata
from qmm._steps import Blocking, Steps
from qmm._transfer import Transfer
from qmm._types import Error
from qmm._wire import Message

T = TypeVar("T")

_SMALLEST_SHARED_CALL = 64 << 10  # below this, bytes travel as fast inside the messages
_STALE = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.FAILED_PRECONDITION)


@dataclass
class Call:
    """What the attempts at one call have in common."""

    transfer: Transfer
    retries: Retries
    metadata: Metadata
    # Each Operand that names weights, with the digest that the caller insists on, if any.
    weights: list[tuple[Message, str]] = field(default_factory=list)
    # Likewise for RunOp, by each name that may be one of weights.
    digests: dict[str, str] = field(default_factory=dict)


class Dispatcher:
    def __init__(self, connection: Connection, catalog: Catalog, regions: RegionPool):
        self._connection, self._catalog, self._regions = connection, catalog, regions
        self._listed_rows: dict[str, int] = {}

    def rows_of(self, name: str, call: Call) -> Steps[int]:
        """N of the weights, to make room for a result; 0 if it is unknown or of no use."""
        if uploaded := self._catalog.uploaded(name):
            return uploaded.shape[0]
        useful = self._regions.offers(None) or self._regions.offers(call.transfer.gpu)
        if useful and name not in self._listed_rows:
            request = _wire.message_class("ListWeightsRequest")()
            reply = yield from call.retries.call(self._connection, "ListWeights", request)
            self._listed_rows = {info.name: info.shape[0] for info in reply.weights}
        return self._listed_rows.get(name, 0)

    def run(self, call: Call, read_reply: Callable[[Message], T]) -> Steps[T]:
        may_share = True
        while True:
            region = (yield from self._borrow(call)) if may_share else None
            try:
                return (yield from self._attempt(call, region, read_reply))
            except Error as error:
                if region and error.code in (*_STALE, grpc.StatusCode.INVALID_ARGUMENT):
                    # The region may be gone, or too small for new weights. Inline needs none.
                    may_share, self._listed_rows = False, {}
                    continue
                if error.code in _STALE:
                    yield from self._mend(call, error)
                else:
                    yield from call.retries.wait(error)

    def _attempt(
        self, call: Call, region: Region | None, read_reply: Callable[[Message], T]
    ) -> Steps[T]:
        transfer = call.transfer
        for operand, digest in call.weights:
            operand.weights_digest = digest or self._catalog.digest_of(operand.weights)
        for name, digest in call.digests.items():
            if wanted := digest or self._catalog.digest_of(name):
                transfer.request.weights_digests[name] = wanted
        with self._regions.lent(region) if region else contextlib.nullcontext():
            transfer.place(region)
            deadline = call.retries.deadline
            reply = yield self._connection.rpc(
                transfer.method, transfer.request, deadline, call.metadata
            )
            return read_reply(reply)

    def _borrow(self, call: Call) -> Steps[Region | None]:
        size = call.transfer.region_bytes
        places = [call.transfer.gpu] if call.transfer.gpu and size else []
        if size >= _SMALLEST_SHARED_CALL:
            places.append(None)
        for gpu in places:
            region = self._regions.take_idle(gpu, size)
            if region is None and self._regions.offers(gpu):
                region = yield Blocking(
                    partial(self._regions.open, gpu, size, call.retries.deadline)
                )
            if region is not None:
                return region
        return None

    def _mend(self, call: Call, stale: Error) -> Steps[None]:
        """Returns when another attempt may find the weights, and raises if none could."""
        wanted = {operand.weights: digest for operand, digest in call.weights}
        for name, digest in call.digests.items():
            if digest or self._catalog.digest_of(name):
                wanted[name] = digest
        if not wanted:
            raise stale
        try:
            mended = yield Blocking(partial(self._catalog.restore, wanted, call.retries.deadline))
        except Error as error:
            if error.code == grpc.StatusCode.UNAVAILABLE:
                yield from call.retries.wait_after_mending(stale)
            else:
                yield from call.retries.wait(error)
        else:
            if not mended:
                raise stale
            yield from call.retries.wait_after_mending(stale)
