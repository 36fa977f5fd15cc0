"""Dense MLPs, each sent as one call while its linear layers stay in place."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from qmm._types import FeedForwardLayer
from qmm.torch import _formula, _operators
from qmm.torch._linear import RemoteLinear

_STAND_IN_RANK = 16


class _StandIn(nn.Module):
    """A random linear layer. Its rank is low, so it costs little at any size."""

    def __init__(self, like: RemoteLinear, seed: int):
        super().__init__()
        self.out_features, self.in_features = rows, cols = like.weights.shape
        self._v = _formula.random(cols, _STAND_IN_RANK, seed=3 * seed + 1) / cols**0.5
        self._u = _formula.random(_STAND_IN_RANK, rows, seed=3 * seed + 2) / _STAND_IN_RANK**0.5
        self._offset = _formula.random(rows, seed=3 * seed + 3) / 8
        self.weight = self._v.new_empty(0)  # for its type

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return (input.float() @ self._v @ self._u + self._offset).to(input.dtype)


def _code_of(module: nn.Module) -> tuple[int, bytes] | None:
    """Stands for its class's forward. A pickle would hold only that function's name."""
    code = getattr(type(module).forward, "__code__", None)
    return None if code is None else (code.co_firstlineno, code.co_code)


def _settings_of(module: nn.Module) -> dict[str, Any]:
    ignored = ("training", "forward")
    return {name: v for name, v in vars(module).items() if name[0] != "_" and name not in ignored}


def _still_has(module: nn.Module, settings: Mapping[str, Any]) -> bool:
    """Numbers and text are compared by value, since a copy of a model has other objects."""
    now = _settings_of(module)
    if now.keys() != settings.keys() or module._buffers or module._parameters:
        return False
    return all(
        type(now[name]) is type(old) and now[name] == old
        if isinstance(old, int | float | str)
        else now[name] is old
        for name, old in settings.items()
    )


class FusedMlp:
    """Its `forward` replaces an MLP's, and falls back on that where one call would differ.

    One call differs once a child is replaced or has a hook, once the code or a setting of the MLP
    or a child has changed, and in a mode with dropout.
    """

    def __init__(
        self,
        mlp: nn.Module,
        children: Mapping[str, nn.Module],
        layer: FeedForwardLayer,
        matrices: Sequence[RemoteLinear],
        modes: Sequence[bool],
    ):
        self._mlp, self._children, self._modes = mlp, dict(children), tuple(modes)
        self._link, self._width = matrices[-1]._link, matrices[-1].out_features
        self._layer, self._digest = layer, layer.digest(each.weights for each in matrices)
        local = [mlp, *(each for each in children.values() if each not in matrices)]
        self._settings = [(each, _settings_of(each)) for each in local]
        self._code = [_code_of(each) for each in (mlp, *children.values())]
        self._handle = _operators.new_handle(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _handle=_operators.new_handle(self))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self._is_intact():
            return type(self._mlp).forward(self._mlp, *args, **kwargs)
        x = _operators.autocast(args[0])
        return _operators.feed_forward(x, self._handle, self._width, None, None)

    def call_server(self, x: torch.Tensor, *_: None) -> torch.Tensor:
        return self._link.client.feed_forward(x, self._layer, weights_digest=self._digest)

    def _is_intact(self) -> bool:
        now = self._mlp._modules
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return False
        return (
            len(now) == len(self._children)
            and self._mlp.training in self._modes
            and all(
                now.get(name) is child
                and child.training in self._modes
                and not (child._forward_hooks or child._forward_pre_hooks)
                and "forward" not in list(vars(child))  # torch.compile watches only a list
                for name, child in self._children.items()
            )
            and [_code_of(each) for each in (self._mlp, *now.values())] == self._code
            and all(_still_has(module, settings) for module, settings in self._settings)
        )


def _may_be_mlp(module: nn.Module, children: Mapping[str, nn.Module]) -> bool:
    """Two or three served matrices, and beside them only leaves that hold no tensors."""
    linears = [child for child in children.values() if isinstance(child, RemoteLinear)]
    others = [module, *(child for child in children.values() if child not in linears)]
    return (
        len(linears) in (2, 3)
        and all(each.v is None and each._link.client is linears[0]._link.client for each in linears)
        and not any(each is None or each._parameters or each._buffers for each in others)
        and not any(child._modules for child in children.values())
        and not any("forward" in vars(each) for each in others)
        and not any(isinstance(v, torch.Tensor) for each in others for v in vars(each).values())
    )


@torch.autocast("cpu", enabled=False)
def _find_formula(
    module: nn.Module, linears: Mapping[str, RemoteLinear]
) -> tuple[FeedForwardLayer, list[bool]] | None:
    """The layer, with the children's names, and the values of `training` for which it holds."""
    stand_ins = {name: _StandIn(each, seed) for seed, (name, each) in enumerate(linears.items())}
    for *gates, up, down in itertools.permutations(linears):
        (rows, width), inner = linears[up].weights.shape, linears[down].in_features
        packed = not gates and rows == 2 * inner
        if not (packed or rows == inner) or any(
            linears[gate].weights.shape != (rows, width) for gate in gates
        ):
            continue
        x = _formula.probe_input(width).unflatten(0, (2, -1))
        y = _formula.run_probe(module, type(module).forward, stand_ins, [x])
        if y is None or _formula.widens(module, type(module).forward, stand_ins, [x]):
            continue
        gate = gates[0] if gates else None
        outputs = stand_ins[gate](x) if gate else None, stand_ins[up](x)
        for layer in _formula.variants(
            module, FeedForwardLayer(gate=gate, up=up, down=down), packed
        ):
            if _formula.agree(y, stand_ins[down](_formula.hidden(layer, *outputs))):
                in_training = _formula.run_probe(module, type(module).forward, stand_ins, [x], True)
                return layer, [False, True] if _formula.agree(in_training, y) else [False]
    return None


def fuse(module: nn.Module, children: Mapping[str, nn.Module]) -> FusedMlp | None:
    """The module as one call, if with these children it is an MLP."""
    if not _may_be_mlp(module, children):
        return None
    linears = {name: child for name, child in children.items() if isinstance(child, RemoteLinear)}
    if not (found := _find_formula(module, linears)):
        return None
    local, modes = found
    matrices = [linears[name] for name in local.names()]
    *gates, up, down = (each.weights.name for each in matrices)
    layer = replace(local, gate=gates[0] if gates else None, up=up, down=down)
    if not _formula.is_served(matrices[0]._link.client, layer, [each.weights for each in matrices]):
        return None
    return FusedMlp(module, children, layer, matrices, modes)
