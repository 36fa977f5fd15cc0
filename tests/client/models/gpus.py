"""A GPU for the tests: the real one, or a stand-in for PyTorch's CUDA or ROCm build and its driver.

The stand-in's streams are threads, so work is done late and in order, as on a GPU. Its graphs
record work and do none. It refuses in a capture what a real driver refuses.
"""

import contextlib
import ctypes
import gc
import itertools
import queue
import threading
import time
import types
import weakref
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from qmm import _gpu
from qmm.torch import _operators

UNSUPPORTED_IN_CAPTURE, RELAXED = 900, 2


class RealGpu:
    def put(self, x):
        return x.cuda()

    def put_model(self, model):
        return model.cuda()

    def capture(self, work):
        """Returns a graph, and what `work` returned."""
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # Freeing another graph would ruin the capture.
        try:
            with torch.cuda.graph(graph):
                return graph, work()
        finally:
            gc.enable()

    @contextlib.contextmanager
    def another_stream(self):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield


class Stream:
    device, handles = torch.device("cpu"), itertools.count(1 << 40)

    def __init__(self):
        self.cuda_stream, self.graph, self._work = next(self.handles), None, queue.Queue()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        with torch.inference_mode():
            while work := self._work.get():
                work()
                del work
                self._work.task_done()

    def enqueue(self, work):
        (self.graph.nodes.append if self.graph else self._work.put)(work)

    def synchronize(self):
        assert not self.graph, "the host waited for a stream that is being captured"
        with self._work.all_tasks_done:
            assert self._work.all_tasks_done.wait_for(lambda: not self._work.unfinished_tasks, 60)

    def close(self):
        self._work.put(None)


class Graph:
    ids = itertools.count(1 << 41)

    def __init__(self, gpu):
        self.id, self.nodes, self._gpu = next(self.ids), [], gpu

    def replay(self):
        self._gpu.stream.enqueue(lambda: [node() for node in self.nodes])


class OnGpu(torch.Tensor):
    """Its operators go on the stand-in's current stream."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu, gpu = True, False, None

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = cls._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, **layout)
        self.host = host
        return self

    def __repr__(self):
        return f"OnGpu({self.host})"

    def data_ptr(self):
        return self.host.data_ptr()

    def cpu(self):
        self.gpu.stream.synchronize()
        return self.host.clone()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.namespace == "qmm":
            y = _operators._call(*args)
            return y if y.is_cuda else cls(y)
        args, kwargs = tree_map_only(cls, lambda x: x.host, (args, kwargs or {}))
        if torch.Tag.data_dependent_output in operator.tags:
            cls.gpu.stream.synchronize()
            return operator(*args, **kwargs)
        if operator.is_view or operator is torch.ops.aten._unsafe_view.default:
            return tree_map_only(torch.Tensor, cls, operator(*args, **kwargs))
        if operator._schema.is_mutable:
            cls.gpu.stream.enqueue(lambda: operator(*args, **kwargs))
            return cls(kwargs.get("out", args[0]))
        zeros = tree_map_only(torch.Tensor, torch.zeros_like, args)
        results = operator(*zeros, **kwargs)

        def compute():
            computed = tree_leaves(operator(*args, **kwargs))
            for result, values in zip(tree_leaves(results), computed, strict=True):
                result.copy_(values)

        cls.gpu.stream.enqueue(compute)
        return tree_map_only(torch.Tensor, cls, results)


class StandInGpu:
    """`runtime` is "cuda" or "hip". Without `captures_waits` it is an old release of HIP."""

    def __init__(self, runtime, monkeypatch):
        self.stream, self.captures_waits, self.pinned = Stream(), True, set()
        self.mapped = set()
        self._streams = {self.stream.cuda_stream: self.stream}
        self._mode, self._destructors, self._nodes = 0, {}, (c_void_p * 1)()
        library = self._library(runtime)
        monkeypatch.setattr(OnGpu, "gpu", self)
        monkeypatch.setattr(_gpu, "_library", {runtime: library}.get)
        monkeypatch.setattr(torch.version, "hip", "7.0" if runtime == "hip" else None)
        monkeypatch.setattr(torch, "as_tensor", self._as_tensor(torch.as_tensor))
        for name, function in {
            "current_device": lambda: 0,
            "current_stream": lambda: self.stream,
            "device": lambda _: contextlib.nullcontext(),
            "get_device_name": lambda _: "a stand-in",
            "is_current_stream_capturing": lambda: self.stream.graph is not None,
            "synchronize": lambda *_: [each.synchronize() for each in self._streams.values()],
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    def close(self):
        for stream in self._streams.values():
            stream.close()

    def put(self, x):
        return OnGpu(x.clone())

    def put_model(self, model):
        return model  # its own parameters meet the inputs on the stand-in's stream

    def capture(self, work):
        torch.cuda.synchronize()
        with self.another_stream():
            graph = self.stream.graph = Graph(self)
            try:
                return graph, work()
            finally:
                self.stream.graph = None

    @contextlib.contextmanager
    def another_stream(self):
        previous, self.stream = self.stream, Stream()
        self._streams[self.stream.cuda_stream] = self.stream
        try:
            yield
        finally:
            self.stream = previous

    def _as_tensor(self, real):
        def as_tensor(data, *args, **kwargs):
            if not isinstance(data, _gpu.Memory):
                return real(data, *args, **kwargs)
            described = data.__cuda_array_interface__
            memory = (ctypes.c_char * described["shape"][0]).from_address(described["data"][0])
            memory.owner = data  # as a real tensor keeps it
            return OnGpu(torch.frombuffer(memory, dtype=torch.uint8))

        return as_tensor

    def _library(self, runtime):
        """Each function has its prototype from cuda.h or hip_runtime_api.h."""
        word, address = [c_void_p, c_void_p], POINTER(c_void_p)
        mask = [c_uint64] if runtime == "hip" else []
        info = [POINTER(c_int), POINTER(c_uint64), address, address, POINTER(c_size_t)]
        functions = {
            "cuGraphRetainUserObject": (self._retain, c_void_p, c_void_p, c_uint, c_uint),
            "cuIpcCloseMemHandle": (self._unmap, c_void_p),
            "cuIpcOpenMemHandle_v2": (self._map, address, _gpu._IpcHandle, c_uint),
            "cuMemHostGetDevicePointer_v2": (self._device_pointer, address, c_void_p, c_uint),
            "cuMemHostRegister_v2": (self._register, c_void_p, c_size_t, c_uint),
            "cuMemHostUnregister": (self.pinned.remove, c_void_p),
            "cuStreamGetCaptureInfo_v2": (self._capture_info, c_void_p, *info),
            "cuStreamWaitValue64_v2": (self._wait, *word, c_uint64, c_uint, *mask),
            "cuStreamWriteValue32_v2": (self._write, *word, c_uint32, c_uint),
            "cuThreadExchangeStreamCaptureMode": (self._exchange_mode, POINTER(c_int)),
            "cuUserObjectCreate": (self._create, address, c_void_p, c_void_p, c_uint, c_uint),
        }
        library = types.SimpleNamespace()
        for name, (function, *parameters) in functions.items():
            name = _gpu.HIP_NAMES[name] if runtime == "hip" else name
            prototype = CFUNCTYPE(c_int, *parameters)
            callback = prototype(lambda *args, function=function: function(*args) or 0)
            # Like a library's function, this one does not know its parameters' types.
            untyped = ctypes.cast(callback, CFUNCTYPE(c_int))
            untyped.argtypes = None
            setattr(library, name, untyped)
        return library

    def _register(self, host, size, flags):
        if self.stream.graph and self._mode != RELAXED:
            return UNSUPPORTED_IN_CAPTURE
        self.pinned.add(host)
        return flags != 2

    def _map(self, pointer, handle, flags):
        """The handle is the address."""
        if self.stream.graph and self._mode != RELAXED:
            return UNSUPPORTED_IN_CAPTURE
        pointer[0] = int.from_bytes(bytes(handle.bytes), "little")
        self.mapped.add(pointer[0])
        return flags != 1

    def _unmap(self, address):
        if self.stream.graph:
            return UNSUPPORTED_IN_CAPTURE
        return self.mapped.remove(address)

    def _device_pointer(self, pointer, host, flags):
        pointer[0] = host
        return host not in self.pinned or flags != 0

    def _exchange_mode(self, mode):
        self._mode, mode[0] = mode[0], self._mode

    def _write(self, stream, address, value, flags):
        word = c_uint32.from_address(address)
        self._streams[stream].enqueue(lambda: setattr(word, "value", value))
        return flags != 0

    def _wait(self, stream, address, value, flags, mask=2**64 - 1):
        def wait():
            while not c_uint64.from_address(address).value & value & mask:
                time.sleep(1e-4)

        if self.captures_waits or not self._streams[stream].graph:
            self._streams[stream].enqueue(wait)
        return flags != 2 or address % 8 != 0

    def _capture_info(self, stream, status, id, graph, nodes, count):
        recording = self._streams[stream].graph
        status[0], id[0], graph[0] = 1, recording.id, recording.id
        self._nodes[0], nodes[0] = len(recording.nodes), ctypes.addressof(self._nodes)
        count[0] = bool(recording.nodes)

    def _create(self, handle, argument, destructor, references, flags):
        handle[0] = argument
        self._destructors[argument] = CFUNCTYPE(None, c_void_p)(destructor)
        return (references, flags) != (1, 1)

    def _retain(self, graph, handle, references, flags):
        weakref.finalize(self.stream.graph, self._destructors.pop(handle), handle).atexit = False
        return (graph, references, flags) != (self.stream.graph.id, 1, 1)
