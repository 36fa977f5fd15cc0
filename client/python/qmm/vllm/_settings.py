"""What the plugin takes from vLLM's configuration, and what it refuses there."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from vllm.config import CUDAGraphMode, VllmConfig

from qmm._client import Client
from qmm._types import Tls


@dataclass(frozen=True)
class Settings:
    """The object under "qmm" in --additional-config."""

    include: str | Sequence[str] = "*"
    exclude: str | Sequence[str] = ()
    prefix: str = ""
    tls: bool | dict[str, str] = False
    timeout: float = 60.0

    @classmethod
    def of(cls, config: VllmConfig) -> Self:
        given: dict[str, Any] = config.additional_config.get("qmm", {})
        known = [each.name for each in fields(cls)]
        if not isinstance(given, dict) or given.keys() - known:
            raise ValueError(f'"qmm" in --additional-config takes {known}, not {given}')
        return cls(**given)

    def client(self) -> Client:
        """The address and the token come from $QMM_SERVER and $QMM_TOKEN."""
        tls = Tls(**self.tls) if isinstance(self.tls, dict) else self.tls
        return Client(tls=tls, timeout=self.timeout)


def require_supported(config: VllmConfig) -> None:
    parallel = config.parallel_config
    graphs = config.compilation_config.cudagraph_mode not in (None, CUDAGraphMode.NONE)
    unsupported = {
        "tensor parallelism": parallel.tensor_parallel_size > 1,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism; start separate engines on one server": parallel.data_parallel_size > 1,
        "context parallelism": parallel.prefill_context_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "LoRA": config.lora_config is not None,
        "speculative decoding": config.speculative_config is not None,
        "--quantization-config": config.model_config.quantization_config is not None,
        "CUDA graphs; pass --enforce-eager": graphs,
    }
    for feature, asked_for in unsupported.items():
        if asked_for:
            raise ValueError(f"--quantization qmm does not support {feature}")
