"""The Python client of qmm, a gRPC service for quantized matmul.

    with qmm.Client("127.0.0.1:50051") as client:
        client.put_weights("up", w, format="fp8_row")
        y = client.gemm(x, "up")

Calls take and return NumPy arrays or torch tensors. `qmm.torch` moves a model's linear layers and
experts to the server.
"""

import importlib
import pkgutil
from types import ModuleType

from qmm._client import AsyncClient, Client
from qmm._gpu_calls import SubmittedCall
from qmm._types import (
    CallOptions,
    Error,
    FeedForwardLayer,
    PluginInfo,
    QuantizedTensor,
    QuantizeOptions,
    ServerInfo,
    Tls,
    TransportInfo,
    WeightsInfo,
)

__version__ = "0.1.0"

# Stubs generated from qmm.proto are `qmm.v1`, in another folder that this package would hide.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "AsyncClient",
    "CallOptions",
    "Client",
    "Error",
    "FeedForwardLayer",
    "PluginInfo",
    "QuantizeOptions",
    "QuantizedTensor",
    "ServerInfo",
    "SubmittedCall",
    "Tls",
    "TransportInfo",
    "WeightsInfo",
]


def __getattr__(name: str) -> ModuleType:
    if name == "torch":  # on first use, since PyTorch is optional and slow to import
        return importlib.import_module("qmm.torch")
    raise AttributeError(f"module 'qmm' has no attribute {name!r}")
