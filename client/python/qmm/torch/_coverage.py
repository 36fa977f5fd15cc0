"""Says how much of a PyTorch model `offload` takes, by the rules of `qmm put`."""

import re
import sys
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import nn

_LARGE_MATRIX_BYTES = 256 << 10
# Output heads and routers, which quantized checkpoints leave dense.
_CUSTOMARILY_LOCAL = re.compile(
    r"(^|\.)(lm_head|embed_out|router|(shared_expert_)?gate\.(weight|wg))\b"
)


def _bytes_of(parameters: Iterable[torch.Tensor]) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in parameters)


class Coverage:
    """Make one before the `taken` modules are replaced. `selected` applies the user's patterns."""

    def __init__(
        self, model: nn.Module, taken: Iterable[nn.Module], selected: Callable[[str], bool]
    ):
        served = {parameter for module in taken for parameter in module.parameters()}
        embeddings = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
        self._taken, self._total = _bytes_of(served), max(_bytes_of(model.parameters()), 1)
        self.share = self._taken / self._total
        self._left = {
            name: _bytes_of([parameter])
            for name, parameter in model.named_parameters()
            if sum(extent > 1 for extent in parameter.shape) > 1
            and parameter not in served
            and parameter not in embeddings
            and selected(name)
            and not _CUSTOMARILY_LOCAL.search(name)
        }

    def _warning(self) -> str | None:
        sizes = self._left.values()
        if not sizes or (max(sizes) < _LARGE_MATRIX_BYTES and sum(sizes) < self._total / 100):
            return None
        return (
            f"offload leaves {sum(sizes) / self._total:.1%} of the model's bytes behind in matrices"
            f" that it does not serve; the largest of {len(sizes)} is"
            f" {max(self._left, key=self._left.__getitem__)!r}"
        )

    def require_whole(self) -> None:
        """Raises ValueError if large matrices are left."""
        if warning := self._warning():
            raise ValueError(warning)

    def report(self) -> None:
        print(
            f"qmm: offloaded {self._taken / 2**20:.1f} MiB of the model's"
            f" {self._total / 2**20:.1f} MiB ({self.share:.1%})",
            file=sys.stderr,
        )
        if warning := self._warning():
            warnings.warn(warning, stacklevel=3)
