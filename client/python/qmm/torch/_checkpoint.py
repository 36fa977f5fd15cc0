"""A model's safetensors files. Only dense matrices are read here; `qmm put` reads all others."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from qmm._client import Client
from qmm._types import Tls

_DENSE_TYPES = ("F32", "F16", "BF16")
_MASK_AND_INDEX_TYPES = ("BOOL", "I64")
KV_CACHE_SCALE = re.compile(r"\.([qkv]|kv)_(scale|zero_point)$")


class StoredTensor(NamedTuple):
    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]

    def read(self, *index: Any) -> torch.Tensor:
        """Maps the file anew each time, so that the pages go when the result does."""
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.name)[(*index, ...)]


@dataclass(frozen=True)
class DenseMatrix:
    """Where a layer is in the files."""

    weights: StoredTensor
    bias: StoredTensor | None
    expert: tuple[int, ...]  # its index, if the tensors are stacks
    transposed: bool  # stored as [K, N]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape[-2:][:: -1 if self.transposed else 1]

    def read(self, rows: slice = slice(None)) -> torch.Tensor:
        if self.transposed:
            return self.weights.read(*self.expert).T[rows]
        return self.weights.read(*self.expert, rows)

    def read_bias(self) -> torch.Tensor | None:
        return self.bias.read(*self.expert) if self.bias else None


class Checkpoint:
    """`layers` has the name that `qmm put` gives each layer that it can load."""

    def __init__(self, files: Sequence[str], says_quantized: bool):
        self.folder = os.path.dirname(os.path.abspath(files[0]))
        self.tensors: dict[str, StoredTensor] = {}
        for path in map(os.path.abspath, files):
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    header = file.get_slice(name)
                    shape = tuple(header.get_shape())
                    self.tensors[name] = StoredTensor(path, name, header.get_dtype(), shape)
        self.quantized = says_quantized or any(map(_shows_quantization, self.tensors.values()))
        self.refusals: list[str] = []
        self.layers: set[str] = set()
        if self.quantized:
            plan = self._put("--dry_run", "--format=fp8_row")
            self.layers.update(re.findall(r"^\[ *\d+/\d+\] +(\S+)", plan, re.MULTILINE))
            skipped = re.findall(r"^skipped +(\S+) +(?!not a matrix)(\S.*)", plan, re.MULTILINE)
            self.refusals = [f"{name}: {reason}" for name, reason in skipped]
            return
        for name, (*_, dtype, shape) in self.tensors.items():
            if dtype not in _DENSE_TYPES:
                continue
            if len(shape) == 2:
                self.layers.add(name)
            elif len(shape) == 3:
                self.layers.update(f"{name}.{expert}" for expert in range(shape[0]))

    def dense(self, layer: str, transposed: bool = False) -> DenseMatrix | None:
        """One of `layers`, unless it is quantized."""
        name, expert = split_expert(layer)
        weights = self.tensors.get(name)
        if weights is None or weights.dtype not in _DENSE_TYPES:
            return None
        return DenseMatrix(weights, self.tensors.get(_bias_name(name)), expert, transposed)

    def put_quantized(self, client: Client, prefix: str) -> None:
        """Uploads the quantized layers. It fails if the server has others under their names."""
        address, tls = client._settings["address"], client._settings["tls"]
        flags = [f"--server={address}", f"--prefix={prefix}", *(["--tls"] if tls else [])]
        if isinstance(tls, Tls):
            flags += [f"--tls_{key}={value}" for key, value in asdict(tls).items() if value]
        self._put(*flags, token=token_of(client))

    def _put(self, *flags: str, token: str = "") -> str:
        if not shutil.which("qmm"):
            raise FileNotFoundError(
                f"{self.folder} is quantized, and reading it needs the `qmm` program on the PATH"
            )
        done = subprocess.run(
            ["qmm", "put", *flags, self.folder],
            env=os.environ | {"QMM_TOKEN": token},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise ValueError(f"`qmm put {self.folder}` failed: {done.stderr.strip()}")
        return done.stdout


def token_of(client: Client) -> str:
    return dict(client._dialer.metadata).get("authorization", "").removeprefix("Bearer ")


def split_expert(layer: str) -> tuple[str, tuple[int, ...]]:
    """The name of a layer's tensor, and the layer's index in it if that is a stack."""
    stack, _, index = layer.rpartition(".")
    return (stack, (int(index),)) if index.isdecimal() else (layer, ())


def _bias_name(weights: str) -> str:
    return f"{weights[:-6]}bias" if weights.endswith("weight") else f"{weights}_bias"


def _shows_quantization(tensor: StoredTensor) -> bool:
    coded = len(tensor.shape) > 1 and tensor.dtype not in (*_DENSE_TYPES, *_MASK_AND_INDEX_TYPES)
    return coded or "weight_scale" in tensor.name
