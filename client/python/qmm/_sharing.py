"""Sends the layers that share an input in one call.

A model calls its layers one at a time, so the first of a group computes for the rest, which then
collect their results if they are indeed given the same tensor. Groups start from customary names,
and follow what the model is seen to do.
"""

import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Protocol

import torch

from qmm._client import Client
from qmm._types import WeightsInfo


class Layer(Hashable, Protocol):
    weights: WeightsInfo


class _Round:
    """One input, the layer that saw it first, and the results that wait to be collected."""

    def __init__(self, leader: Layer, x: torch.Tensor, waiting: dict[Layer, torch.Tensor]):
        self.leader, self.waiting = leader, waiting
        self.input = weakref.ref(x)
        # Tensors made in inference mode do not count their changes, so those are compared.
        self._version = None if x.is_inference() else x._version
        self._copy = x.clone() if waiting and x.is_inference() else None

    def unchanged(self, x: torch.Tensor) -> bool:
        if self._copy is not None:
            return bool(torch.equal(x, self._copy))
        return self._version is None or bool(x._version == self._version)


class SharedInputs:
    """Thread-safe: each thread has its own round, and a wrong guess costs only time."""

    def __init__(self, client: Client):
        self.client = client
        self._followers: dict[Layer, tuple[Layer, ...]] = {}
        self._thread = threading.local()

    def expect(self, leader: Layer, others: Sequence[Layer]) -> None:
        known = self._followers.get(leader, ())
        self._followers[leader] = known + tuple(
            layer
            for layer in others
            if layer not in (leader, *known)
            and layer.weights.shape[1] == leader.weights.shape[1]
            and layer.weights.activations == leader.weights.activations
        )

    def product(self, layer: Layer, x: torch.Tensor) -> torch.Tensor:
        last: _Round | None = getattr(self._thread, "round", None)
        if last is not None:
            if last.input() is x and layer is not last.leader and last.unchanged(x):
                if layer in last.waiting:
                    return last.waiting.pop(layer)
                self.expect(last.leader, [layer])
                return self.client.gemm(x, layer.weights)
            if last.waiting:
                known = self._followers[last.leader]
                self._followers[last.leader] = tuple(f for f in known if f not in last.waiting)

        followers = self._followers.get(layer, ())
        if followers:
            y, *rest = self.client.multi_gemm(x, [each.weights for each in (layer, *followers)])
        else:
            y, rest = self.client.gemm(x, layer.weights), []
        self._thread.round = _Round(layer, x, dict(zip(followers, rest, strict=True)))
        return y
