"""Ends the waits of GPU streams that the server will not end, and tells the callers.

A stream's wait has no timeout. The thread that watches them makes no call to the GPU's driver,
which might wait for the very stream that is stuck.
"""

from __future__ import annotations

import atexit
import logging
import os
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

import grpc

from qmm import _gpu
from qmm._steps import Workers
from qmm._types import Error

if TYPE_CHECKING:
    from qmm._gpu_slot import GpuSlot

_LOOK_SECONDS = 0.02


class Failure(NamedTuple):
    """Why a call failed. An exception's traceback would keep the caller's graph alive."""

    code: grpc.StatusCode
    message: str
    in_graph: bool

    def error(self) -> Error:
        cause = Error(self.code, self.message)
        advice = "; capture its graph again" if self.in_graph else ""
        message = f"a call on a GPU's stream failed, and gave NaN: {cause}{advice}"
        error = Error(grpc.StatusCode.ABORTED, message)
        error.__cause__ = cause
        return error

    def log(self) -> None:
        """Does not wait, since a thread that logs a tensor holds the log until its stream ends."""
        Workers().submit(lambda: logging.getLogger("qmm").error("%s", self.error().message))


class Failures:
    """Tells each thread of a client that calls have failed, since any may hold their results."""

    def __init__(self) -> None:
        self._latest: tuple[int, Failure | None] = 0, None  # with how many there have been
        self._raised = 0  # how many there had been when any thread was last told
        self._thread = threading.local()

    def record(self, failure: Failure) -> None:
        self._latest = self._latest[0] + 1, failure

    def raise_if_new(self) -> None:
        count, failure = self._latest
        known, self._thread.known = getattr(self._thread, "known", self._raised), count
        if failure and count != known:
            self._raised = count
            raise failure.error()


class Watchdog:
    """Keeps every slot of the process that is pinned, and has a thread while there are any."""

    def __init__(self) -> None:
        self._inherited: list[GpuSlot] = []
        self._slots: set[GpuSlot] = set()
        self._lock, self._running = threading.RLock(), False

    def watch(self, slot: GpuSlot) -> None:
        with self._lock:
            self._slots.add(slot)
            if not self._running:
                threading.Thread(target=self._run, name="qmm watchdog", daemon=True).start()
                self._running = True

    def forget(self, slot: GpuSlot) -> bool:
        """False if another thread did so first."""
        with self._lock:
            known = slot in self._slots
            slot.inspect()
            self._slots.discard(slot)
            return known

    def inspect(self) -> list[GpuSlot]:
        with self._lock:
            for slot in self._slots:
                slot.inspect()
            return list(self._slots)

    def _run(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._lock:
                self._running = bool(self.inspect())
                if not self._running:
                    return

    def stop(self) -> None:
        """Leaves no stream waiting, and no thread inside gRPC, for the interpreter's exit."""
        with self._lock:
            slots = list(self._slots)
            for slot in slots:
                slot.abandon()
        for slot in slots:
            slot.region.ended.wait(1)

    def leave_parent(self) -> None:
        """The parent's slots are never freed in a forked child, since that would end them."""
        self._inherited += self._slots
        self._slots, self._lock, self._running = set(), threading.RLock(), False


WATCHDOG = Watchdog()
atexit.register(WATCHDOG.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WATCHDOG.leave_parent)


def tidy() -> None:
    """Records any failure so far, and releases the slots that are spent."""
    for slot in WATCHDOG.inspect():
        if slot.is_spent() and not _gpu.is_capturing():
            slot.release()
            _gpu.unmap_unused()
