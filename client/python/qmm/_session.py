"""What a client owns: its options, connections and memory, and their renewal after a fork."""

import atexit
import ctypes
import os
import time
import weakref
from typing import Literal

from qmm import _channel
from qmm._address import Address
from qmm._catalog import Catalog
from qmm._channel import ChannelKeeper
from qmm._connection import Connection, Dialer
from qmm._dispatcher import Dispatcher
from qmm._gpu_calls import GpuCalls
from qmm._regions import RegionPool
from qmm._types import Tls

_CLOSE_SECONDS = 1.0
_OPEN_CLIENTS: "weakref.WeakSet[Session]" = weakref.WeakSet()


@atexit.register
def _close_idle_regions() -> None:
    """An open region keeps a thread inside gRPC, which is unsafe at a fork and noisy at exit."""
    closed = []
    for client in list(_OPEN_CLIENTS):
        closed += client._regions.close_idle()
        if (channel := client._channels.current) and channel.close_if_idle():
            closed.append(channel.region)
    deadline = time.monotonic() + _CLOSE_SECONDS
    for region in closed:
        region.ended.wait(deadline - time.monotonic())


def _after_fork() -> None:
    for client in list(_OPEN_CLIENTS):
        client._leave_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_idle_regions, after_in_child=_after_fork)


class Session:
    _may_block = True  # whether a call may block its thread, as waiting on a channel does

    def __init__(
        self,
        address: str | None = None,
        *,
        tls: Tls | bool = False,
        token: str | None = None,
        timeout: float = 60.0,
        upload_timeout: float = 600.0,
        max_attempts: int = 8,
        restore_weights: bool = True,
        shared_memory: bool = True,
        transport: Literal["auto", "channel", "unary"] = "auto",
    ):
        """Checks the options. Connections open on first use and reopen by themselves.

        Args:
          address: HOST:PORT, unix:PATH, or replicas as IP:PORT,IP:PORT or a DNS name. By default
            $QMM_SERVER, or else 127.0.0.1:50051.
          tls: True, or the files to use.
          token: A bearer token; by default $QMM_TOKEN.
          timeout: Of a call in seconds, retries included.
          upload_timeout: Of `put_weights`.
          max_attempts: 1 turns retries off.
          restore_weights: Keep each upload in memory, to send again to a server that lacks it.
          shared_memory: Pass large tensors, and all on a GPU, through a local server's memory.
          transport: "auto" makes calls through that memory too if it can, and otherwise as RPCs.
            "channel" makes them fail for want of a channel, and "unary" never opens one.
        """
        default = os.environ.get("QMM_SERVER") or "127.0.0.1:50051"
        parsed = Address.parse(default if address is None else address)
        token = os.environ.get("QMM_TOKEN", "") if token is None else token
        self._dialer = Dialer(parsed, Tls() if tls is True else tls or None, token.strip())
        self._timeout, self._upload_timeout = timeout, upload_timeout
        self._max_attempts = max_attempts
        self._restore_weights, self._shared_memory = restore_weights, shared_memory
        self._transport, self._no_channel = transport, self._rule_out_channel(transport)
        if transport == "channel" and self._no_channel:
            raise ValueError(f'transport="channel" is not possible: {self._no_channel}')
        # For a client like this one in another process, which takes its token from $QMM_TOKEN.
        self._settings = {
            "address": default if address is None else address,
            "tls": tls,
            "timeout": timeout,
            "upload_timeout": upload_timeout,
            "max_attempts": max_attempts,
            "restore_weights": restore_weights,
            "shared_memory": shared_memory,
            "transport": transport,
        }
        self._open()
        _OPEN_CLIENTS.add(self)

    def _rule_out_channel(self, transport: str) -> str:
        """Why this client never has a channel; empty if it may."""
        if transport not in ("auto", "channel", "unary"):
            raise ValueError(f"unknown transport {transport!r}; expected auto, channel, unary")
        if transport == "unary":
            return 'the client has transport="unary"'
        if not self._shared_memory:
            return "the client has shared_memory=False"
        if not self._may_block:
            return "waiting on a channel would block an AsyncClient's event loop"
        return _channel.obstacle(self._dialer.address)

    def _open(self) -> None:
        address = self._dialer.address
        self._connection = Connection(self._dialer, address.target)
        self._catalog = Catalog(self._dialer, self._restore_weights, self._upload_timeout)
        self._regions = RegionPool(self._connection, address, self._shared_memory)
        self._channels = ChannelKeeper(
            self._connection, address, self._no_channel, required=self._transport == "channel"
        )
        self._dispatcher = Dispatcher(
            self._connection, self._catalog, self._regions, self._channels, address.single
        )
        self._gpu_calls = GpuCalls(self._dispatcher, self._channels, self._max_attempts)

    def _leave_parent(self) -> None:
        """In a forked child: takes connections and regions of its own, and keeps the uploads."""
        # The inherited ones are never freed, since that would end the parent's calls and regions.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._dispatcher))
        writes = dict(self._catalog.writes)
        self._open()
        self._catalog.writes = writes

    def _close(self) -> None:
        _OPEN_CLIENTS.discard(self)
        self._gpu_calls.close()
        self._channels.close()
        self._regions.close()
        self._catalog.close()
        self._connection.close()
