"""Layers of experts that keep their matrices in stacks, as those of transformers do."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from qmm._types import FeedForwardLayer, WeightsInfo
from qmm.torch import _formula, _operators
from qmm.torch._link import Link
from qmm.torch._module import RemoteModule


@dataclass(frozen=True)
class Stack:
    """One projection of every expert."""

    weights: torch.Tensor  # [E, N, K]
    bias: torch.Tensor | None  # [E, N]

    def apply(self, x: torch.Tensor, experts: Sequence[int]) -> torch.Tensor:
        """x[i] through expert experts[i]."""
        y = torch.stack([x[i] @ self.weights[e].T for i, e in enumerate(experts)])
        return y if self.bias is None else y + self.bias[list(experts), None]


@dataclass(frozen=True)
class Experts:
    """A module that computes `layer`, whose `up` and `down` are the names of its parameters."""

    layer: FeedForwardLayer
    up: Stack
    down: Stack
    transposed: bool  # whether the parameters are [E, K, N]

    def stacks(self, stored: FeedForwardLayer) -> dict[str, Stack]:
        """What each matrix of `stored` must be shaped like. That may name the gates apart."""
        half = Stack(self.up.weights.chunk(2, dim=1)[0], self.up.bias)
        stacks = [half, half, self.down] if stored.gate else [self.up, self.down]
        return dict(zip(stored.names(), stacks * stored.expert_count, strict=True))


def _stack(parameters: dict[str, torch.Tensor], name: str, transposed: bool) -> Stack:
    weights = parameters[name].mT if transposed else parameters[name]
    return Stack(weights, parameters.get(f"{name}_bias"))


def _stand_in(like: torch.Tensor, seed: int) -> torch.Tensor:
    """A random stack or bias. Its rows overlap in memory, so it is small at any shape."""
    strides = (101, 7, 1)[-like.ndim :]
    length = sum(extent * stride for extent, stride in zip(like.shape, strides, strict=True))
    values = _formula.random(length, seed=seed) / max(like.shape[1:]) ** 0.5
    return values.as_strided(like.shape, strides)


@torch.autocast("cpu", enabled=False)
def find_experts(module: nn.Module) -> Experts | None:
    """Describes a module whose forward(x, expert_ids, routing_weights) is a FeedForward."""
    up = "gate_up_proj" if "gate_up_proj" in module._parameters else "up_proj"
    if not {up, "down_proj"} <= module._parameters.keys() or any(True for _ in module.buffers()):
        return None
    inner_hooks = any(each._forward_hooks or each._forward_pre_hooks for each in module.children())
    if inner_hooks or "forward" in vars(module):
        return None
    real = {name: parameter.detach() for name, parameter in module.named_parameters()}
    known = {up: 3, "down_proj": 3, f"{up}_bias": 2, "down_proj_bias": 2}
    if any(each.ndim != known.get(name) or each.itemsize == 1 for name, each in real.items()):
        return None  # there is more to it than the formula, or it is quantized
    count = len(real[up])
    if any(len(each) != count for each in real.values()):
        return None

    stand_ins = {name: _stand_in(each, seed) for seed, (name, each) in enumerate(real.items(), 1)}
    chosen = [count - 1, 0]
    ids = torch.tensor([chosen] * _formula.PROBE_ROWS, device="cpu")
    routing = _formula.random(*ids.shape, seed=0)
    forward = inspect.unwrap(type(module).forward)  # transformers wraps it in a choice of kernels
    for transposed in (False, True):
        ups, downs = (_stack(stand_ins, name, transposed) for name in (up, "down_proj"))
        (_, rows, width), inner = ups.weights.shape, downs.weights.shape[2]
        if rows not in (inner, 2 * inner) or downs.weights.shape[1] != width:
            continue
        x = _formula.probe_input(width)
        if (y := _formula.run_probe(module, forward, stand_ins, [x, ids, routing])) is None:
            continue
        if _formula.widens(module, forward, stand_ins, [x, ids, routing]):
            return None
        beyond = _formula.run_probe(
            module, forward, stand_ins, [x, torch.full_like(ids, count), routing]
        )
        if beyond is not None and beyond.any():
            return None  # on the server, an id past the last expert adds nothing
        projected = ups.apply(x.expand(len(chosen), -1, -1), chosen)
        plain = FeedForwardLayer(up=up, down="down_proj", expert_count=count)
        for layer in _formula.variants(module, plain, packed=rows != inner):
            products = downs.apply(_formula.hidden(layer, None, projected), chosen)
            if _formula.agree(y, (products * routing.T[..., None]).sum(0)):
                ups, downs = (_stack(real, name, transposed) for name in (up, layer.down))
                return Experts(layer, ups, downs, transposed)
    return None


class RemoteExperts(RemoteModule):
    """A layer of experts on the server, less its router.

    `offload` makes these. `layer` is its formula, and `weights` describes each of `layer.names()`.
    """

    gate_up_proj = up_proj = down_proj = RemoteModule.weight

    def __init__(
        self,
        name: str,
        local: nn.Module,
        link: Link,
        layer: FeedForwardLayer,
        weights: Sequence[WeightsInfo],
    ):
        super().__init__(name, local, local.down_proj.detach())
        self._link, self._digest = link, layer.digest(weights)
        self.layer, self.weights = layer, tuple(weights)
        self.num_experts, self.hidden_dim = layer.expert_count, weights[-1].shape[0]

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return _operators.feed_forward(
            hidden_states, self._handle, self.hidden_dim, top_k_index, top_k_weights
        )

    def call_server(self, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
        return self._link.client.feed_forward(x, self.layer, *routing, weights_digest=self._digest)

    def extra_repr(self) -> str:
        width, inner = self.weights[-1].shape
        return f"{self.num_experts}, {width}, {inner}, format={self.weights[-1].format}"
