"""Sees a computing call through: its memory, its retries, and weights that a replica lacks."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

import grpc

from qmm import _gpu, _slot, _wire
from qmm._arrays import Spec
from qmm._catalog import UNLISTED, Catalog, Wanted
from qmm._channel import Channel, ChannelKeeper, NoChannelError
from qmm._connection import Connection, Retries
from qmm._prepared import PreparedCall, Signature
from qmm._regions import Region, RegionPool
from qmm._rpc import Metadata
from qmm._slot import Slot
from qmm._steps import Blocking, Steps, Wait
from qmm._transfer import Transfer
from qmm._types import Error, FeedForwardLayer
from qmm._wire import Message

T = TypeVar("T")

_SMALLEST_SHARED_CALL = 64 << 10  # below this, bytes travel as fast inside the messages
_RESTORE_PATIENCE = 0.25  # seconds that a call waits for a restore before it tries another replica
# How a server refuses a call whose weights or region it does not have.
_STALE = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.FAILED_PRECONDITION)


@dataclass
class PendingCall:
    """What the attempts at one call have in common. An empty digest is the client's to fill in."""

    transfer: Transfer
    retries: Retries
    metadata: Metadata
    # Each Operand that names weights, with the digest that the caller insists on.
    weights: list[tuple[Message, str]] = field(default_factory=list)
    # Likewise for RunOp, by each name that may be one of weights, and for FeedForward.
    digests: dict[str, str] = field(default_factory=dict)
    layer: tuple[FeedForwardLayer, str] | None = None
    # Messages whose `output` has a column for each row of some weights: with the output's type and
    # leading dimensions, and the name of those weights.
    products: list[tuple[Message, Spec, str]] = field(default_factory=list)
    replica: Connection | None = None  # where the next attempt must go


@dataclass
class Computation(Generic[T]):
    """A computing call that is ready for its first attempt, and the way to read its reply."""

    call: PendingCall
    read_reply: Callable[[Message], T]
    signature: Signature | None = None  # under which to keep it as a prepared call
    failure: Error | None = None  # of an attempt that was made as a prepared call


class Dispatcher:
    def __init__(
        self,
        connection: Connection,
        catalog: Catalog,
        regions: RegionPool,
        channels: ChannelKeeper,
        single: bool,
    ):
        self._connection, self._catalog, self._regions = connection, catalog, regions
        self._channels, self._single = channels, single
        self._listed_rows: dict[str, int] = {}

    def run(self, computation: Computation[T]) -> Steps[T]:
        call, catalog, renewed = computation.call, self._catalog, False
        if call.transfer.gpu and _gpu.is_capturing():
            raise TypeError(
                "a graph can capture only a Client's gemm, multi_gemm, feed_forward and"
                " fake_quantize, with dense tensors and resident weights"
            )
        if call.layer and not call.layer[1] and catalog.digest_of_layer(call.layer[0]) == UNLISTED:
            # Whatever comes of the listing, the server says best what is wrong with the call.
            left = call.retries.deadline - time.monotonic()
            yield Wait(catalog.restore(self._wanted(call)), left)
        while True:
            shared = computation.failure is not None  # whether the attempt used shared memory
            try:
                if failure := computation.failure:
                    computation.failure = None
                    raise failure
                channel = None
                if call.transfer.method in _slot.FIELDS and not call.metadata and not renewed:
                    channel = yield from self._channels.get_for_call(call.retries.deadline)
                if channel or self._regions.offers(None) or self._regions.offers(call.transfer.gpu):
                    yield from self._expect_products(call)
                slot = channel.take() if channel else None
                if channel and call.transfer.gpu:
                    _gpu.warn_unless_mps(self._channels.server_gpu, call.transfer.gpu)
                fits = slot and call.transfer.region_bytes <= _slot.TENSOR_ROOM
                region = None if fits else (yield from self._borrow(call))
                shared = bool(slot or region)
                with self._regions.lent(region) if region else contextlib.nullcontext():
                    if channel and slot:
                        return (yield from self._attempt_in(channel, slot, computation, region))
                    return (yield from self._attempt_rpc(computation, region))
            except NoChannelError:
                raise
            except Error as error:
                suspect = error.code in (*_STALE, grpc.StatusCode.INVALID_ARGUMENT)
                if shared and suspect and not renewed:
                    # The region may be gone, or the weights may have another shape by now. The
                    # call goes on as an RPC, whose reply has room for any shape if it is small.
                    renewed = True
                    for _, _, name in call.products:
                        self._listed_rows.pop(name, None)
                elif error.code in _STALE:
                    yield from self._await_weights(call, error)
                else:
                    yield from call.retries.wait(error)

    def _attempt_rpc(self, computation: Computation[T], region: Region | None) -> Steps[T]:
        call, transfer = computation.call, computation.call.transfer
        self._write_digests(call)
        transfer.place(region)
        deadline = call.retries.deadline
        connection, call.replica = call.replica or self._connection, None
        reply = yield connection.rpc(transfer.method, transfer.request, deadline, call.metadata)
        return computation.read_reply(reply)

    def _attempt_in(
        self, channel: Channel, slot: Slot, computation: Computation[T], region: Region | None
    ) -> Steps[T]:
        """The tensors go in `region`, or else with the slot. What does not fit goes as an RPC."""
        call, transfer = computation.call, computation.call.transfer
        generation, request = self._catalog.generation, None
        if region or transfer.region_bytes <= _slot.TENSOR_ROOM:
            self._write_digests(call)
            transfer.place(region or slot.region, 0 if region else slot.tensors_offset)
            if not transfer.inline:
                request = _slot.encode_request(transfer.method, transfer.request)
        if request is None:
            channel.free.append(slot)
            return (yield from self._attempt_rpc(computation, region))

        answer = yield Blocking(partial(slot.exchange, request, call.retries.deadline))
        try:
            result = computation.read_reply(_slot.decode_answer(transfer.method, answer))
            signature = computation.signature
            if signature and not region and signature.describes(transfer):
                prepared = PreparedCall(transfer, slot, request, answer, generation)
                if prepared.recognizes_answers:
                    channel.keep(signature.key, slot, prepared)
            return result
        finally:
            channel.free.append(slot)

    def _write_digests(self, call: PendingCall) -> None:
        request, catalog = call.transfer.request, self._catalog
        for operand, digest in call.weights:
            operand.weights_digest = digest or catalog.digest_of(operand.weights)
        for name, digest in call.digests.items():
            if wanted := digest or catalog.digest_of(name):
                request.weights_digests[name] = wanted
        if call.layer:
            layer, digest = call.layer
            request.weights_digest = digest or catalog.digest_of_layer(layer)

    def _expect_products(self, call: PendingCall) -> Steps[None]:
        for message, spec, name in call.products:
            rows = yield from self._rows_of(name, call)
            call.transfer.expect(message, "output", Spec(spec.dtype, (*spec.shape, rows)))

    def _borrow(self, call: PendingCall) -> Steps[Region | None]:
        """A region for tensors on a GPU, or for large ones on the host."""
        transfer, regions = call.transfer, self._regions
        if not regions.offers(None) and not regions.offers(transfer.gpu):
            return None
        size = transfer.region_bytes
        places = [transfer.gpu] if transfer.gpu and size else []
        if size >= _SMALLEST_SHARED_CALL:
            places.append(None)
        for gpu in places:
            region = regions.take_idle(gpu, size)
            if region is None and regions.offers(gpu):
                region = yield Blocking(partial(regions.open, gpu, size, call.retries.deadline))
            if region is not None:
                return region
        return None

    def _rows_of(self, name: str, call: PendingCall) -> Steps[int]:
        """N of the weights, or 0 if the server has none of this name."""
        if (write := self._catalog.writes.get(name)) and write.rows:
            return write.rows
        if name not in self._listed_rows:
            request = _wire.message_class("ListWeightsRequest")(name=name)
            reply = yield self._connection.rpc("ListWeights", request, call.retries.deadline)
            self._listed_rows.update({info.name: info.shape[0] for info in reply.weights})
        return self._listed_rows.get(name, 0)

    def _wanted(self, call: PendingCall) -> Wanted:
        if call.layer:
            layer, digest = call.layer
            return Wanted(tuple((name, "") for name in layer.names()), digest)
        wanted = {operand.weights: digest for operand, digest in call.weights}
        wanted |= {n: d for n, d in call.digests.items() if d or self._catalog.digest_of(n)}
        return Wanted(tuple(wanted.items()))

    def _await_weights(self, call: PendingCall, stale: Error) -> Steps[None]:
        """Returns when another attempt may find the weights, and raises if none could."""
        if not (wanted := self._wanted(call)).weights:
            raise stale
        restore, left = self._catalog.restore(wanted), call.retries.deadline - time.monotonic()
        yield Wait(restore, left if self._single else min(left, _RESTORE_PATIENCE))
        if not restore.done():
            return  # to try another replica, or to find that the time has run out
        if isinstance(error := restore.exception(), Error):
            message = f"{stale.message}; and restoring the weights failed: {error.message}"
            yield from call.retries.wait(Error(error.code, message, error.retry_after))
        elif replica := restore.result().replica:
            call.retries.count_restore(stale)
            # Left to take turns with other calls, this one could miss that replica every time.
            call.replica = None if self._single else replica
        elif (name := restore.result().lacking) not in stale.message:
            # A server knows only the digest of a whole layer, and the first name that it misses.
            raise Error(stale.code, f"{stale.message}; {name!r} is missing or has been replaced")
        else:
            raise stale
