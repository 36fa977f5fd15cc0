"""Each replica by itself, for the calls that must reach all of them."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import grpc

from qmm import _wire
from qmm._connection import Connection, Dialer
from qmm._types import Error

T = TypeVar("T")

_PATIENCE_SECONDS = 5.0  # a replica that is silent for this long counts as frozen


class Held(NamedTuple):
    """What a replica has under a name. The digest is empty if it has nothing."""

    digest: str = ""
    write_id: int = 0


Listings = dict[Connection, dict[str, Held]]  # by replica and name


def _list(replica: Connection, name: str, deadline: float) -> dict[str, Held]:
    request = _wire.message_class("ListWeightsRequest")(name=name)
    listed = replica.rpc("ListWeights", request, deadline).run().weights
    return {each.name: Held(each.digest, each.write_id) for each in listed}


class Replicas:
    """Thread-safe. A frozen replica is waited for once, and passed over until it answers again."""

    def __init__(self, dialer: Dialer):
        self._dialer = dialer
        self._lock = threading.Lock()
        self._connections: dict[str, Connection] = {}
        self._probes: dict[str, Any] = {}  # an unanswered call to each frozen replica
        self._closed = False

    def connect(self) -> list[Connection]:
        """A connection to each replica, as of now."""
        address = self._dialer.address
        targets = address.replicas()
        with self._lock:
            if self._closed:
                raise ValueError("the client is closed")
            # Where the replicas cannot be listed, a new connection picks one, and stays with it.
            known = self._connections if address.listable else {}
            self._connections = {each: known.get(each) or self._dial(each) for each in targets}
            return list(self._connections.values())

    def visit(
        self,
        replicas: Iterable[Connection],
        name: str,
        deadline: float,
        action: Callable[[Connection, Held], T],
        missed: dict[str, Error],
    ) -> dict[Connection, T]:
        """Asks each replica in turn what it has under the name, and runs `action` with that.

        Replicas that are out of reach go into `missed`. Raises if all are, or on any other error.
        """
        results = {}
        for replica in replicas:
            start = time.monotonic()
            try:
                results[replica] = action(replica, self._ask(replica, name, deadline))
            except Error as error:
                if error.code != grpc.StatusCode.UNAVAILABLE:
                    raise
                missed[replica.target] = error
                self._redial(replica.target, time.monotonic() - start >= _PATIENCE_SECONDS)
        if not results:
            raise next(iter(missed.values()))
        return results

    def list_weights(self, replicas: Iterable[Connection], deadline: float) -> Listings:
        """All that each replica within reach has. Raises as `visit` does."""

        def list_all(replica: Connection, _: Held) -> dict[str, Held]:
            return _list(replica, "", deadline)

        # Asking about any one name shows quickly whether a replica is frozen.
        return self.visit(replicas, "any", deadline, list_all, {})

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for connection in self._connections.values():
                connection.close()

    def _dial(self, target: str) -> Connection:
        return Connection(self._dialer, target, balanced=False)

    def _is_frozen(self, target: str) -> bool:
        return target in self._probes and not self._probes[target].done()

    def _redial(self, target: str, frozen: bool) -> None:
        """A new connection tries at once, where the old one would wait out gRPC's backoff."""
        with self._lock:
            if self._closed or self._is_frozen(target):
                return
            replica = self._connections[target] = self._dial(target)
            if frozen and self._dialer.address.listable and not self._dialer.address.single:
                ask = replica.method("GetServerInfo").future
                self._probes[target] = ask(b"", None, replica.metadata, wait_for_ready=True)

    def _ask(self, replica: Connection, name: str, deadline: float) -> Held:
        silence = Error(
            grpc.StatusCode.UNAVAILABLE,
            f"{replica.target} did not answer in {_PATIENCE_SECONDS:g} s",
        )
        if self._is_frozen(replica.target):
            raise silence
        limit = deadline
        if not self._dialer.address.single:
            limit = min(deadline, time.monotonic() + _PATIENCE_SECONDS)
        try:
            return _list(replica, name, limit).get(name, Held())
        except Error as error:
            if error.code == grpc.StatusCode.DEADLINE_EXCEEDED and limit < deadline:
                raise silence from None
            raise
