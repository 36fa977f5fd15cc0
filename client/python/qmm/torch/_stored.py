"""Keeps a checkpoint's layers on the server under their own names, with no copy in this process."""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import grpc

from qmm._calls import Scheme
from qmm._client import Client
from qmm._types import Error, WeightsInfo
from qmm.torch import _identity
from qmm.torch._checkpoint import Checkpoint, DenseMatrix, token_of
from qmm.torch._sources import default_activations

_HEAD_FORMAT = "fp8_row"


def _forgetful(client: Client) -> Client:
    """A client of the same server that holds on to no upload."""
    settings: dict[str, Any] = client._settings | {"restore_weights": False}
    return Client(**settings, token=token_of(client))


def _upload(
    client: Client, name: str, matrix: DenseMatrix, scheme: Scheme, activations: Scheme
) -> WeightsInfo:
    w, bias = matrix.read(), matrix.read_bias()
    return client.put_weights(name, w, scheme, bias=bias, activations=activations)


def _formats(info: WeightsInfo) -> str:
    """That of the weights, and that of the activations if it is not the default."""
    if info.activations.format == default_activations(info.format):
        return info.format
    return f"{info.format} with {info.activations.format} activations"


def _by_formats(infos: Iterable[WeightsInfo]) -> str:
    counts = Counter(map(_formats, infos))
    return " and ".join(f"{count} in {formats}" for formats, count in counts.items()) or "none"


class StoredWeights:
    """`select` each layer to serve, and then `load` them all."""

    _restoring = threading.Lock()

    def __init__(
        self, checkpoint: Checkpoint, held: Iterable[WeightsInfo], format: str | None, prefix: str
    ):
        self._checkpoint, self._format, self.prefix = checkpoint, format, prefix
        self._held = {info.name: info for info in held}
        # By their names on the server. Quantized layers have no DenseMatrix.
        self._selected: dict[str, tuple[DenseMatrix | None, str | None]] = {}
        self._schemes: dict[str, Scheme] = {}  # what quantized each dense matrix
        self.infos: dict[str, WeightsInfo] = {}

    def select(
        self, layers: Mapping[str, DenseMatrix | None], head: bool = False
    ) -> list[str] | None:
        """The layers' names on the server. None if some are dense, absent, and have no format."""
        found = {}
        for layer, matrix in layers.items():
            name, format = self.prefix + layer, self._format
            if head and matrix:
                format = format and (_HEAD_FORMAT if "fp4" in format else format)
                if self._head_is_apart(name):
                    name, format = f"{name}@{_HEAD_FORMAT}", format and _HEAD_FORMAT
                if name in self._held:
                    format = None  # any eight bits will do
            if matrix and not format and name not in self._held:
                return None
            found[name] = matrix, format
        self._selected |= found
        return list(found)

    def _head_is_apart(self, name: str) -> bool:
        """Whether the head has a name of its own, since `name` stands for its four-bit form."""
        format = self._held[name].format if name in self._held else self._format
        return format is None or "fp4" in format

    def load(self, client: Client) -> None:
        """Checks what the server has before it uploads anything."""
        # The checks leave regions and prepared calls in a client, which decoding would never use.
        with _forgetful(client) as temporary:
            self._load(temporary)

    def _load(self, client: Client) -> None:
        dense = {name: each for name, each in self._selected.items() if each[0]}
        attached = {name: self._held[name] for name in dense if name in self._held}
        for name, info in attached.items():
            matrix, _ = dense[name]
            if not (
                matrix
                and info.shape == matrix.shape
                and _identity.has_bias(client, info, matrix.read_bias())
                and (scheme := _identity.scheme_of(client, info, matrix.read))
            ):
                raise _identity.foreign(name)
            self._schemes[name] = scheme
        if other := [
            i for name, i in attached.items() if dense[name][1] not in (None, _formats(i))
        ]:
            warnings.warn(
                f"format={self._format!r} does not apply to the matrices that the server has"
                f" already ({_by_formats(other)}); pass format=None, or for a second copy a prefix",
                stacklevel=5,
            )
        self.infos |= attached
        if len(dense) < len(self._selected):
            self._checkpoint.put_quantized(client, self.prefix)
            listed = {info.name: info for info in client.list_weights()}
            self.infos |= {name: listed[name] for name in self._selected.keys() - dense.keys()}
        for name, (matrix, format) in dense.items():
            if matrix and format and name not in attached:
                self._schemes[name], activations = format, default_activations(format)
                try:
                    self.infos[name] = _upload(client, name, matrix, format, activations)
                except Error as error:
                    if error.code != grpc.StatusCode.PERMISSION_DENIED:
                        raise
                    advice = f"the server lacks {name!r}, which format=None would keep local"
                    raise Error(error.code, f"{error.message}; {advice}") from None
        old = _by_formats(info for name, info in self.infos.items() if name in self._held)
        new = _by_formats(info for name, info in self.infos.items() if name not in self._held)
        print(f"qmm: matrices found on the server: {old}; uploaded: {new}", file=sys.stderr)
        self._held = {}

    def restore(self, client: Client) -> None:
        """Sends again, from the files, what the server has lost. Calls still insist on digests."""
        with self._restoring, _forgetful(client) as uploader:
            lost = self.infos.keys() - {info.name for info in client.list_weights()}
            if any(self._selected[name][0] is None for name in lost):
                self._checkpoint.put_quantized(client, self.prefix)
            for name in sorted(lost):
                if matrix := self._selected[name][0]:
                    activations = self.infos[name].activations
                    _upload(uploader, name, matrix, self._schemes[name], activations)
            sent = [info for info in client.list_weights() if info.name in lost]
            if changed := [i.name for i in sent if i.digest != self.infos[i.name].digest]:
                for name in changed:
                    uploader.delete_weights(name)
                raise ValueError(
                    f"{changed[0]!r} cannot be restored: {self._checkpoint.folder} has changed"
                )
