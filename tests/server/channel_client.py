"""A channel's client that follows proto/transport/channel_layout.h step by step, or does not."""

import ctypes
import os
import platform
import struct

import wire
from google.protobuf import message_factory
from harness import Region, wait_until

WATCHED, DOORBELL, POSTED = 0, 64, 256
HEADER_BYTES, SLOT_BYTES = 512, 16384
TIMEOUT_MICROS, CANCELLED, ANSWER_BYTES, ANSWER = 0, 12, 64, 68
STATE, SUCCESSES, SUCCEEDED, FAILED = 16, 24, 1, 2
SIZE = 2 << 20
REQUESTS = 3 << 19  # where this client keeps a request for each slot
TENSORS = 5 << 18

_FUTEX = {"x86_64": 202, "aarch64": 98}[platform.machine()]
_libc = ctypes.CDLL(None)


def _message(name):
    return message_factory.GetMessageClass(wire.SERVICE.file.message_types_by_name[name])


def serialized(**call):
    return _message("TaggedCall")(**call).SerializeToString()


class Channel(Region):
    def __init__(self, client, slots=2, size=SIZE, kind="HOST", **fields):
        super().__init__(client, kind, size, channel_slots=slots, **fields)
        self.words = memoryview(self.memory).cast("I")

    def close(self):
        self.call.cancel()
        os.close(self.fd)

    def ring(self):
        self.words[DOORBELL // 4] = 1
        doorbell = ctypes.c_int.from_buffer(self.memory, DOORBELL)
        _libc.syscall(_FUTEX, ctypes.byref(doorbell), 1, 1)

    def _word(self, slot, field):
        return (HEADER_BYTES + slot * SLOT_BYTES + field) // 4

    def post(self, request, slot=0, timeout_micros=0, ring=True):
        offset = REQUESTS + slot * SLOT_BYTES
        self.put(offset, struct.pack("<I", len(request)) + request)
        self.post_offset(offset, slot, timeout_micros, ring)

    def post_offset(self, offset, slot=0, timeout_micros=0, ring=True):
        struct.pack_into("<Q", self.memory, 4 * self._word(slot, TIMEOUT_MICROS), timeout_micros)
        self.words[self._word(slot, CANCELLED)] = 0
        self.words[self._word(slot, ANSWER_BYTES)] = 0
        post = self._word(slot, STATE) if self.info.gpu_caller else POSTED // 4 + slot
        self.words[post] = offset
        if ring:
            self.ring()

    def cancel(self, slot=0):
        self.words[self._word(slot, CANCELLED)] = 1

    def answered(self, slot=0):
        return self.words[self._word(slot, ANSWER_BYTES)]

    def answer(self, slot=0):
        wait_until(lambda: self.answered(slot))
        begin = 4 * self._word(slot, ANSWER)
        return _message("TaggedAnswer").FromString(self.memory[begin : begin + self.answered(slot)])

    def run(self, **call):
        self.post(serialized(**call))
        return self.answer()

    def run_as_gpu(self, **call):
        """Returns the state in which the call leaves the slot, and the count of successes."""
        self.post(serialized(**call), ring=False)
        state = self._word(0, STATE)
        wait_until(lambda: self.words[state] in (SUCCEEDED, FAILED))
        return self.words[state], self.words[self._word(0, SUCCESSES)]
