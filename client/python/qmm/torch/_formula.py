"""Finds out which of FeedForward's formulas a module computes, by running it.

A copy of the module runs in float32 on random weights, and on inputs from small to large enough to
reach any clamp. So the check neither reads nor needs the real weights.
"""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
import torch
from torch import nn
from torch.nn import functional

from qmm._client import Client
from qmm._types import Error, FeedForwardLayer, WeightsInfo
from qmm.torch._module import FORWARD_HOOK_TABLES

PROBE_ROWS = 16
_TOLERANCE = 4e-5  # of a row's norm; the two forms of GELU differ by several times as much
_QUICK_GELU_ALPHA = 1.702
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu_squared": lambda v: functional.relu(v).square(),
}


def random(*shape: int, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def probe_input(width: int) -> torch.Tensor:
    sizes = torch.logspace(-1, 3, PROBE_ROWS, dtype=torch.float32, device="cpu")
    return random(PROBE_ROWS, width, seed=0) * sizes[:, None]


def _copy_without_hooks(module: nn.Module, training: bool) -> nn.Module:
    twin = copy.copy(module)
    vars(twin).update({table: OrderedDict() for table in FORWARD_HOOK_TABLES})
    twin.training, twin._parameters = training, dict(module._parameters)
    twin._modules = {
        name: None if child is None else _copy_without_hooks(child, training)
        for name, child in module._modules.items()
    }
    return twin


def run_probe(
    module: nn.Module,
    forward: Callable[..., Any],
    stand_ins: Mapping[str, nn.Module | torch.Tensor],
    inputs: Sequence[torch.Tensor],
    training: bool = False,
) -> torch.Tensor | None:
    """The output of a copy of `module` with `stand_ins` for its children or parameters.

    It is None if the module fails, returns something else, or keeps state from the call.
    """
    twin = _copy_without_hooks(module, training)
    for name, part in stand_ins.items():
        (twin._modules if isinstance(part, nn.Module) else twin._parameters)[name] = part
    state = dict(vars(twin))
    try:
        with torch.random.fork_rng(devices=[]):  # dropout must not advance the caller's generator
            y = forward(twin, *(each.clone() for each in inputs))
    except Exception:  # whatever the module is, it is not a feed-forward layer
        return None
    unchanged = all(name in state and value is state[name] for name, value in vars(twin).items())
    return y if unchanged and isinstance(y, torch.Tensor) else None


def widens(
    module: nn.Module,
    forward: Callable[..., Any],
    stand_ins: Mapping[str, nn.Module | torch.Tensor],
    inputs: Sequence[torch.Tensor],
) -> bool:
    """Whether it answers a 16-bit input in another type, as T5 does to stay clear of overflow.

    A FeedForward in its place would answer in the input's type.
    """
    y = run_probe(module, forward, stand_ins, [inputs[0].bfloat16(), *inputs[1:]])
    return y is not None and y.dtype != torch.bfloat16


def agree(y: torch.Tensor | None, expected: torch.Tensor) -> bool:
    if y is None or y.shape != expected.shape:
        return False
    return bool(((y - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())


def _settings(module: nn.Module, word: str) -> list[float]:
    """The positive numbers among the attributes whose names have `word`."""
    return [
        float(value)
        for each in module.modules()
        for name, value in vars(each).items()
        if word in name and isinstance(value, int | float) and 0 < value < torch.inf
    ]


def variants(
    module: nn.Module, layer: FeedForwardLayer, packed: bool
) -> Iterator[FeedForwardLayer]:
    """`layer` with each formula, simplest first. If `packed`, its `up` has the gate's rows too."""
    gated = packed or layer.gate is not None
    curves: list[tuple[str, float | None]] = [(name, None) for name in _ACTIVATIONS]
    curves += [("silu", alpha) for alpha in (*_settings(module, "alpha"), _QUICK_GELU_ALPHA)]
    limits: list[float | None] = [None, *_settings(module, "limit")] if gated else [None]
    packings: list[str | None] = ["halves", "interleaved"] if packed else [None]
    for limit, offset, packing, (activation, alpha) in itertools.product(
        limits, [0.0, 1.0] if gated else [0.0], packings, curves
    ):
        curved = replace(layer, activation=activation, alpha=alpha)
        yield replace(curved, gate_packing=packing, limit=limit, up_offset=offset)


def hidden(layer: FeedForwardLayer, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
    """The input of `down`, from the outputs of the layer's other matrices."""

    def activate(v: torch.Tensor) -> torch.Tensor:
        if layer.alpha is None:
            return _ACTIVATIONS[layer.activation](v)
        return v * torch.sigmoid(layer.alpha * v)

    if layer.gate_packing == "halves":
        gate, up = up.chunk(2, dim=-1)
    elif layer.gate_packing == "interleaved":
        gate, up = up[..., ::2], up[..., 1::2]
    if gate is None:
        return activate(up)
    if layer.limit is not None:
        gate, up = gate.clamp(max=layer.limit), up.clamp(-layer.limit, layer.limit)
    return activate(gate) * (up + layer.up_offset)


def is_served(client: Client, layer: FeedForwardLayer, weights: Sequence[WeightsInfo]) -> bool:
    """Whether the server runs this layer: an older one may not, nor any with this mix of formats.

    `weights` are in the order of `layer.names()`.
    """
    x = torch.zeros(1, weights[0].shape[1], device="cpu")
    routing = ([[0]], [[1.0]]) if layer.expert_count else ()
    try:
        client.feed_forward(x, layer, *routing, weights_digest=layer.digest(weights))
    except Error as error:
        if error.code not in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNIMPLEMENTED):
            raise
        return False
    return True
