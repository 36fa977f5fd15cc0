"""The quantization method as vLLM sees it. Every vLLM process imports this, so it does little."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.platforms import current_platform

if TYPE_CHECKING:
    from qmm.vllm._layers import Layers

NamedTensors = Iterable[tuple[str, torch.Tensor]]

# KMP_BLOCKTIME overrides OMP_WAIT_POLICY, and vLLM would otherwise set it for Intel's OpenMP.
_IDLE_THREADS_SLEEP = {"OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0"}


def _yield_cores() -> None:
    """On a CPU, vLLM's idle threads would spin on the cores that a local server needs.

    Its workers do not let their thread count change, but they are yet to start and read these.
    """
    if current_platform.is_cpu() and not _IDLE_THREADS_SLEEP.keys() & os.environ.keys():
        os.environ.update(_IDLE_THREADS_SLEEP)
        init_logger("vllm.qmm").info("qmm sets OMP_WAIT_POLICY=passive for vLLM's workers")


class QmmConfig(QuantizationConfig):
    def __init__(self, quantized: bool = False):
        super().__init__()
        self._quantized = quantized
        self._renamings: list[Any] = []
        _yield_cores()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """vLLM calls this for a quantized checkpoint, whose config only `qmm put` interprets."""
        return cls(quantized=True)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return "qmm" if user_quant == "qmm" else None

    def get_name(self) -> str:
        return "qmm"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._renamings.append(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return self._layers.method_for(layer, prefix, self.packed_modules_mapping)

    def get_checkpoint_weight_mapper(self) -> Any:
        """vLLM asks for this once it has built the model, to pass the checkpoint through it."""
        from vllm.model_executor.models.utils import WeightsMapper

        def keep_dense(tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
            return (each for each in tensors if not self._layers.is_quantized_part(each[0]))

        self._layers.finish()
        return WeightsMapper(weights_transforms=[keep_dense])

    @cached_property
    def _layers(self) -> "Layers":
        """Made in the worker that builds the model."""
        from vllm.config import get_current_vllm_config

        from qmm.vllm._layers import Layers

        return Layers(get_current_vllm_config(), self._quantized, self._renamings)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_layers"}
