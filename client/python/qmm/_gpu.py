"""What this package needs of the CUDA driver or the HIP runtime, and PyTorch does not wrap.

Everything here works on PyTorch's current device, and takes a stream by its native handle.
"""

import contextlib
import ctypes
import functools
import logging
import sys
import weakref
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The HIP function for each of CUDA's. Their arguments and constants are the same.
HIP_NAMES = {
    "cuGraphRetainUserObject": "hipGraphRetainUserObject",
    "cuIpcCloseMemHandle": "hipIpcCloseMemHandle",
    "cuIpcOpenMemHandle_v2": "hipIpcOpenMemHandle",
    "cuMemHostGetDevicePointer_v2": "hipHostGetDevicePointer",
    "cuMemHostRegister_v2": "hipHostRegister",
    "cuMemHostUnregister": "hipHostUnregister",
    "cuStreamGetCaptureInfo_v2": "hipStreamGetCaptureInfo_v2",
    "cuStreamWaitValue64_v2": "hipStreamWaitValue64",
    "cuStreamWriteValue32_v2": "hipStreamWriteValue32",
    "cuThreadExchangeStreamCaptureMode": "hipThreadExchangeStreamCaptureMode",
    "cuUserObjectCreate": "hipUserObjectCreate",
}
_REGISTER_DEVICE_MAP, _WAIT_VALUE_AND, _CAPTURE_MODE_RELAXED = 2, 2, 2
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1
_ATTRIBUTE_MPS_ENABLED = 133


def runtime() -> str:
    return "hip" if sys.modules["torch"].version.hip else "cuda"


@functools.cache
def _library(runtime: str) -> Any:
    # The dependencies of PyTorch's extension hold the very copy of HIP that it uses.
    return ctypes.CDLL(sys.modules["torch"]._C.__file__ if runtime == "hip" else "libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    """Calls the CUDA function of this name, or its HIP twin. Raises OSError if that fails."""
    name = HIP_NAMES[name] if (kind := runtime()) == "hip" else name
    function = getattr(_library(kind), name, None)
    if function is None:
        raise OSError(f"this release of {kind.upper()} has no {name}")
    if error := function(*arguments):
        raise OSError(f"{name} failed with error {error}")


class Memory:
    """Bytes that the GPU can reach, for torch.as_tensor, whose result keeps this object alive."""

    def __init__(self, address: int, size: int):
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


@contextlib.contextmanager
def _despite_captures() -> Iterator[None]:
    """Allows this thread the calls that a graph's capture forbids because it cannot record them."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def pin(memory: NDArray[np.uint8]) -> Any:
    """A tensor on the GPU that is this host memory. It is valid until `unpin`."""
    host, device = c_void_p(memory.ctypes.data), c_void_p()
    with _despite_captures():
        call("cuMemHostRegister_v2", host, c_size_t(memory.size), _REGISTER_DEVICE_MAP)
        call("cuMemHostGetDevicePointer_v2", byref(device), host, 0)
        torch = sys.modules["torch"]
        gpu = torch.device("cuda", torch.cuda.current_device())
        tensor = torch.as_tensor(Memory(device.value or 0, memory.size), device=gpu)
    if tensor.data_ptr() != device.value:
        raise OSError("PyTorch copied the channel's memory, where it should have mapped it")
    return tensor


def unpin(memory: NDArray[np.uint8]) -> None:
    with _despite_captures():
        call("cuMemHostUnregister", c_void_p(memory.ctypes.data))


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


_unused_mappings: list[tuple[Any, c_void_p]] = []  # each with its device


def map_exported(handle: bytes, size: int, device: Any) -> Any:
    """A tensor that is another process's GPU memory. It is unmapped after its last view goes."""
    torch, pointer, lazy_peer_access = sys.modules["torch"], c_void_p(), c_uint32(1)
    exported = _IpcHandle.from_buffer_copy(handle)
    with torch.cuda.device(device):
        unmap_unused()
        with _despite_captures():
            call("cuIpcOpenMemHandle_v2", byref(pointer), exported, lazy_peer_access)
    memory = Memory(pointer.value or 0, size)
    weakref.finalize(memory, unmap_unused, (device, pointer)).atexit = False
    with torch.inference_mode(False):  # or no call outside that mode could write here
        return torch.as_tensor(memory)


def unmap_unused(*more: tuple[Any, c_void_p]) -> None:
    """Unmapping waits for the GPU, which would ruin a capture. So then it is put off."""
    _unused_mappings.extend(more)
    if is_capturing():  # Asking also makes the context current in this thread.
        return
    cuda = sys.modules["torch"].cuda
    with contextlib.suppress(IndexError):
        while True:
            device, pointer = _unused_mappings.pop()
            with cuda.device(device):
                cuda.synchronize()
                call("cuIpcCloseMemHandle", pointer)


def write_word(stream: int, address: int, value: int) -> None:
    """Has the stream store 32 bits, once all that it did before is visible to the host."""
    call("cuStreamWriteValue32_v2", c_void_p(stream), c_void_p(address), c_uint32(value), 0)


def wait_for_bits(stream: int, address: int, bits: int) -> None:
    """Has the stream wait, with no timeout, until any of these bits of a 64-bit word is set."""
    mask = [c_uint64(bits)] if runtime() == "hip" else []
    word = c_void_p(address)
    call("cuStreamWaitValue64_v2", c_void_p(stream), word, c_uint64(bits), _WAIT_VALUE_AND, *mask)


class Capture(NamedTuple):
    """How far the capture of a graph has got. Two are equal if no work was recorded in between."""

    id: int  # never used again in this process
    graph: int
    last_nodes: tuple[int, ...]


def is_capturing() -> bool:
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def current_capture() -> Capture | None:
    if not is_capturing():
        return None
    stream = c_void_p(sys.modules["torch"].cuda.current_stream().cuda_stream)
    status, id, graph, count = c_int(), c_uint64(), c_void_p(), c_size_t()
    nodes = ctypes.POINTER(c_void_p)()
    call("cuStreamGetCaptureInfo_v2", stream, *map(byref, (status, id, graph, nodes, count)))
    return Capture(id.value, graph.value or 0, tuple(nodes[: count.value]))


class GraphLifetime:
    """Tells when a graph has been destroyed and its last replay has ended.

    The driver says so on a thread of its own, which must not wait for the GIL, so what it calls is
    libc's sem_post. Keep this object until then.
    """

    def __init__(self, graph: int):
        self._libc, self._semaphore = ctypes.CDLL(None), (c_uint64 * 4)()
        self._libc.sem_init(self._semaphore, 0, 0)
        handle, post = c_void_p(), self._libc.sem_post
        call("cuUserObjectCreate", byref(handle), self._semaphore, post, 1, _NO_DESTRUCTOR_SYNC)
        call("cuGraphRetainUserObject", c_void_p(graph), handle, 1, _MOVE_REFERENCE)

    @property
    def ended(self) -> bool:
        posts = c_int()
        self._libc.sem_getvalue(self._semaphore, byref(posts))
        return posts.value > 0


def may_be_shared(server_gpu: str, device: Any) -> bool:
    """Whether the server's NVIDIA GPU, known only by its model, may be `device`."""
    return runtime() == "cuda" and server_gpu == sys.modules["torch"].cuda.get_device_name(device)


@functools.cache
def warn_unless_mps(server_gpu: str, device: Any) -> None:
    """Warns once if the server may be on `device` without MPS."""
    if not may_be_shared(server_gpu, device):
        return
    enabled = c_int(1)
    with contextlib.suppress(OSError):  # drivers before CUDA 12.3 do not tell
        call("cuDeviceGetAttribute", byref(enabled), _ATTRIBUTE_MPS_ENABLED, device.index)
    if not enabled.value:
        logging.getLogger("qmm").warning(
            "this process does not run under MPS, so if the server is on the same GPU, the two take"
            " turns at it and each call loses about 300 us"
        )
