"""NumPy arrays and torch tensors as bytes, and back. PyTorch is used only if the caller does."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# A flat run of bytes: a NumPy array on the host, or a torch tensor on a GPU.
Raw = Any
# Where results go: a torch.device, or None for NumPy.
Home = Any

_FULL_NAMES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
}
_SHORT_NAMES = {full: short for short, full in _FULL_NAMES.items()}
_NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype("<f4"),
    "f16": np.dtype("<f2"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "u8": np.dtype("u1"),
    "i32": np.dtype("<i4"),
    "i64": np.dtype("<i8"),
}
_WIRE_TYPES = {_NUMPY_TYPES[name]: name for name in ("f32", "f16", "bf16")}


@dataclass(frozen=True)
class Spec:
    """An array without its bytes."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return _NUMPY_TYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_on_gpu(x: object) -> bool:
    return getattr(x, "is_cuda", False)


def torch_dtype(spec: Spec) -> Any:
    return getattr(sys.modules["torch"], _FULL_NAMES[spec.dtype])


def home_of(x: Any) -> Home:
    return x.device if is_tensor(x) else None


def dtype_name(dtype: Any) -> str:
    """The wire's name for "bf16", "bfloat16", torch.bfloat16, np.float32 and the like."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    name = _SHORT_NAMES.get(name.lower(), name.lower())
    if name not in _WIRE_TYPES.values():
        raise ValueError(f"unknown data type {name!r}; expected f32, f16, bf16")
    return name


def _flatten(x: Any) -> Raw:
    if not is_tensor(x):
        return np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    torch = sys.modules["torch"]
    # A tensor of one element or none counts as contiguous whatever its stride.
    flat = x.detach().contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
    return flat if flat.is_cuda else flat.cpu().numpy()


def _to_float32(x: Any) -> Any:
    if is_tensor(x):
        if x.is_complex():
            raise TypeError(f"expected real numbers, not {x.dtype}")
        narrow = x.float()
        overflowed = x.element_size() > 4 and (narrow.isinf() & x.isfinite()).any()
    else:
        if not np.can_cast(x.dtype, np.longdouble):
            raise TypeError(f"expected real numbers, not {x.dtype}")
        with np.errstate(over="ignore"):
            narrow = x.astype("<f4")
        overflowed = x.itemsize > 4 and (np.isinf(narrow) & np.isfinite(x)).any()
    if overflowed:
        raise ValueError(f"a {x.dtype} value is too large for float32")
    return narrow


def dense(x: Any) -> tuple[Spec, Raw]:
    """Anything but float32, float16 and bfloat16 is rounded to float32."""
    if is_tensor(x):
        name = _SHORT_NAMES.get(str(x.dtype).removeprefix("torch."))
    else:
        x = np.asarray(x)
        name = _WIRE_TYPES.get(x.dtype)
    if name not in ("f32", "f16", "bf16"):
        x, name = _to_float32(x), "f32"
    return Spec(name, tuple(x.shape)), _flatten(x)


def ids(x: Any) -> tuple[Spec, Raw]:
    """Integers other than int32 are sent as int64."""
    x = x if is_tensor(x) else np.asarray(x)
    name = str(x.dtype).removeprefix("torch.") if is_tensor(x) else x.dtype.name
    if not name.startswith(("int", "uint")):
        raise TypeError(f"expert_ids must be integers, not {name}")
    if is_tensor(x):
        x = x if name == "int32" else x.long()
    else:
        x = x.astype("<i4" if name == "int32" else "<i8", copy=False)
    return Spec("i32" if name == "int32" else "i64", tuple(x.shape)), _flatten(x)


def float32_bytes(x: Any) -> Raw:
    return _flatten(_to_float32(x if is_tensor(x) else np.asarray(x)))


def code_bytes(x: Any, what: str) -> Raw:
    """Takes uint8, and the FP8 types of PyTorch and ml_dtypes that are the wire's."""
    name = str(getattr(x, "dtype", type(x).__name__)).removeprefix("torch.")
    if name not in ("uint8", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"):
        raise TypeError(f"{what} must be an array of uint8, not {name}")
    return _flatten(x)


def on_host(raw: Raw) -> NDArray[np.uint8]:
    host: NDArray[np.uint8] = raw.cpu().numpy() if is_tensor(raw) else raw
    return host


def copy_out(raw: Raw, spec: Spec, home: Home) -> Any:
    """A new array at `home`, with the bytes of `raw`."""
    if home is None:
        return raw.copy().view(_NUMPY_TYPES[spec.dtype]).reshape(spec.shape)
    torch, dtype = sys.modules["torch"], torch_dtype(spec)
    if spec.nbytes == 0:
        return torch.empty(spec.shape, dtype=dtype, device=home)
    owned = raw.clone() if is_tensor(raw) else torch.from_numpy(raw.copy())
    return owned.view(dtype).reshape(spec.shape).to(home)


def is_plain(x: Any, spec: Spec) -> bool:
    """Whether `x` is an ordinary array, whose elements are sent as they are."""
    if not is_tensor(x):
        return type(x) is np.ndarray and x.dtype == _NUMPY_TYPES[spec.dtype]
    torch = sys.modules["torch"]
    ordinary = type(x) in (torch.Tensor, torch.nn.Parameter) and (x.is_cpu or x.is_cuda)
    return bool(ordinary and x.dtype == torch_dtype(spec))


def _as_tensor(raw: Raw, spec: Spec) -> Any:
    """A view of the start of `raw`, which can be written in inference mode and out of it."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        return torch.from_numpy(raw[: spec.nbytes]).view(torch_dtype(spec)).view(spec.shape)


def writer(raw: Raw, spec: Spec, home: Home) -> Callable[[Any], None]:
    """A function that copies a plain array of this spec to the start of `raw`."""
    size = spec.nbytes
    view = raw[:size].view(_NUMPY_TYPES[spec.dtype]).reshape(spec.shape)
    if home is None:
        return functools.partial(view.__setitem__, ...)
    if home.type == "cuda":
        copy_from = _as_tensor(raw, spec).copy_
        return lambda x: copy_from(x.detach())
    address = view.ctypes.data

    # PyTorch's own copy is slower, and wakes threads that then compete with the server's.
    def write(x: Any) -> None:
        if x.is_contiguous() and not x.is_neg() and (source := x.data_ptr()):
            ctypes.memmove(address, source, size)
        else:
            raw[:size] = _flatten(x)

    return write


def reader(raw: Raw, spec: Spec, home: Home) -> Callable[[], Any]:
    """A function that does what `copy_out` does, for the start of `raw`."""
    if home is not None and home.type == "cuda":
        return functools.partial(_as_tensor(raw, spec).to, home)
    # PyTorch does not know NumPy's BF16.
    as_bits = home is not None and spec.dtype == "bf16"
    dtype = np.int16 if as_bits else _NUMPY_TYPES[spec.dtype]
    copy: Callable[[], Any] = raw[: spec.nbytes].view(dtype).reshape(spec.shape).copy
    if home is None:
        return copy
    from_numpy, bfloat16 = sys.modules["torch"].from_numpy, sys.modules["torch"].bfloat16
    return (lambda: from_numpy(copy()).view(bfloat16)) if as_bits else lambda: from_numpy(copy())


def quantized_specs(format: str, shape: tuple[int, ...], scale_layout: str) -> tuple[Spec, Spec]:
    """The codes and the scales of a quantized tensor."""
    *leading, cols = shape or (1,)
    rows = math.prod(leading)
    codes = Spec("u8", (*leading, -(-cols // 2) if "fp4" in format else cols))
    if format == "fp8_tensor":
        return codes, Spec("f32", (1, 1))
    block_rows = {"fp8_128x128": 128, "nvfp4_16x16": 16}.get(format, 1)
    block_cols = (
        max(cols, 1) if format == "fp8_row" else {"fp": 128, "mx": 32, "nv": 16}[format[:2]]
    )
    scale_rows, scale_cols = -(-rows // block_rows), -(-cols // block_cols)
    if scale_layout == "swizzled_128x4":
        scale_rows, scale_cols = -(-scale_rows // 128) * 128, -(-scale_cols // 4) * 4
    return codes, Spec("f32" if format.startswith("fp8") else "u8", (scale_rows, scale_cols))
