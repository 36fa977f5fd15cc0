"""Single linear layers."""

import torch
from torch import nn

from qmm._types import WeightsInfo
from qmm.torch import _operators
from qmm.torch._link import Link
from qmm.torch._module import RemoteModule


def is_quantized(module: nn.Module) -> bool:
    """compressed-tensors leaves a layer's class alone, and puts codes in place of its weights."""
    return getattr(module, "weight_scale", None) is not None


def matrix_of(module: nn.Module) -> torch.Tensor | None:
    """A linear layer's weights as [N, K]. A quantized layer has only their shape and device."""
    if type(module) is nn.Linear:  # a subclass may compute something else
        if is_quantized(module):
            zero = torch.zeros((), device=module.weight_scale.device)
            return zero.expand(module.out_features, module.in_features)
        return module.weight.detach()
    if type(module).__name__ == "Conv1D" and isinstance(module.weight, torch.Tensor):
        return module.weight.detach().T  # GPT-2's, from transformers
    return None


class RemoteLinear(RemoteModule):
    """y = x Wq^T + bias on the server, plus (x V) U here if there is a low-rank term.

    `offload` makes these. `weights` describes Wq.
    """

    v: torch.Tensor | None
    u: torch.Tensor | None

    def __init__(
        self,
        name: str,
        local: nn.Module,
        link: Link,
        weights: WeightsInfo,
        low_rank: tuple[torch.Tensor, torch.Tensor] | None,
    ):
        super().__init__(name, local, matrix_of(local))
        self._link, self.weights = link, weights
        self.out_features, self.in_features = weights.shape
        self._has_low_rank = low_rank is not None
        empty = self._buffers["weight"].clone() if weights.has_bias else None
        self.register_buffer("bias", empty, persistent=False)
        for letter, factor in zip("vu", low_rank or (None, None), strict=True):
            self.register_buffer(letter, factor, persistent=False)

    @property
    def bias(self) -> torch.Tensor | None:
        """Empty, as `weight` is, if the server adds a bias."""
        bias = super().__getattr__("bias")
        return None if bias is None else self._guarded(bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        y = _operators.linear(_operators.autocast(input), self._handle, self.out_features)
        if self._has_low_rank:  # a buffer is slow to look up
            y = y + (input @ self.v) @ self.u
        return y

    def call_server(self, x: torch.Tensor) -> torch.Tensor:
        return self._link.product(self.weights, x)

    def extra_repr(self) -> str:
        rank = "" if self.v is None else f", rank={self.v.shape[1]}"
        return f"{self.in_features}, {self.out_features}, format={self.weights.format}{rank}"
