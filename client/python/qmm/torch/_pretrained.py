"""Loads a transformers model less the layers that the server will run."""

import ctypes
import os
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qmm import _wire
from qmm._client import Client
from qmm._types import FeedForwardLayer
from qmm.torch import _formula, _offload
from qmm.torch._checkpoint import KV_CACHE_SCALE, Checkpoint
from qmm.torch._conversions import Conversions
from qmm.torch._coverage import Coverage
from qmm.torch._experts import Experts, RemoteExperts
from qmm.torch._linear import RemoteLinear, matrix_of
from qmm.torch._link import Link
from qmm.torch._module import RemoteModule
from qmm.torch._selection import Selection
from qmm.torch._sources import require_fit
from qmm.torch._stored import StoredWeights

# These say where a model is, so its config and its weights both need them.
_HUB_ARGUMENTS = (
    "cache_dir",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


class _Hook(QuantizationConfigMixin):
    """Has transformers call `prepare` with the empty model and its files, before it loads them."""

    def __init__(self, prepare: Callable[[PreTrainedModel, Sequence[str]], None]):
        self.quant_method, self.prepare = "qmm", prepare


@register_quantizer("qmm")
class _HookRunner(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        self.quantization_config.prepare(model, kwargs["checkpoint_files"])

    def postprocess_model(self, model: PreTrainedModel, **kwargs: Any) -> None:
        self.remove_quantization_config(model)


@dataclass
class _Served:
    """A module to serve: a linear layer with the name of its weights, or experts."""

    name: str
    weights: str | FeedForwardLayer
    experts: Experts | None
    parameters: dict[str, nn.Parameter]  # on the meta device
    tie: str | None  # the parameter whose values its weights share


class _Loader:
    def __init__(self, client: Client, format: str | None, prefix: str, selected: Selection):
        self._client, self._format, self._prefix, self._selected = client, format, prefix, selected
        self._served: dict[nn.Module, _Served] = {}

    def prepare(self, model: PreTrainedModel, files: Sequence[str], says_quantized: bool) -> None:
        """Chooses the modules to serve, and hides their parameters from transformers."""
        if not all(os.fspath(file).endswith(".safetensors") for file in files):
            raise ValueError(f"qmm reads only safetensors files, not {files[0]}")
        self._selected.warn_of_unmatched(_offload.parameter_names(model))
        self._checkpoint = checkpoint = Checkpoint(files, says_quantized)
        self._weights = StoredWeights(
            checkpoint, self._client.list_weights(), self._format, self._prefix
        )
        conversions = Conversions(model, checkpoint)
        with torch.device("cpu"):
            candidates = _offload.choose(model, lambda _: True, with_experts=True)
        for name, (module, experts) in candidates.items():
            if module in self._served:
                continue
            stored = (
                conversions.experts(name, experts.layer)
                if experts
                else conversions.matrix(f"{name}.weight")
            )
            if checkpoint.quantized and not stored:
                cause = "; ".join(checkpoint.refusals[:3]) or "transformers rearranges it"
                raise ValueError(f"qmm cannot read {name} from {checkpoint.folder}: {cause}")
            parameters = dict(module.named_parameters(recurse=False))
            ties = model.all_tied_weights_keys
            if (
                stored
                and all(
                    self._selected(f"{name}.{leaf}")
                    for leaf in (parameters if experts else ["weight"])
                )
                and not any(f"{name}.{leaf}" in ties.values() for leaf in parameters)
                # The server keeps a bias with its weights, so a tie to either would take both.
                and not ("bias" in parameters and ties.keys() & {f"{name}.weight", f"{name}.bias"})
                and (weights := self._select(model, module, experts, stored))
            ):
                self._served[module] = _Served(
                    name, weights, experts, parameters, ties.pop(f"{name}.weight", None)
                )
                conversions.quantized -= {f"{name}.{leaf}" for leaf in parameters}
                _hide(model, name, stored)
        if conversions.quantized:
            raise ValueError(
                f"{min(conversions.quantized)} is quantized, so it cannot stay here, but qmm does"
                " not serve such a layer or the patterns leave it out"
            )
        if not self._served:
            where = "" if self._format else " and is quantized or on the server"
            raise ValueError(f"the model has no linear layer that is selected{where}")

    def _select(
        self,
        model: PreTrainedModel,
        module: nn.Module,
        experts: Experts | None,
        stored: str | FeedForwardLayer,
    ) -> str | FeedForwardLayer | None:
        """`stored` as the server will name it, if the server has it or can be given it."""
        dense, prefix = self._checkpoint.dense, self._prefix
        if isinstance(stored, str):
            layers = {stored: dense(stored, transposed=type(module) is not nn.Linear)}
            names = self._weights.select(layers, head=module is model.get_output_embeddings())
            return names[0] if names else None
        assert experts
        layers = {name: dense(name, experts.transposed) for name in stored.names()}
        if not self._weights.select(layers):
            return None
        gate = stored.gate and prefix + stored.gate
        return replace(stored, gate=gate, up=prefix + stored.up, down=prefix + stored.down)

    def finish(self, model: PreTrainedModel, report: dict[str, Any], strict: bool) -> Coverage:
        """Once the rest is loaded, fills the server and puts the remote modules in their places."""
        odd = [
            *report["missing_keys"],
            *(k for k in report["unexpected_keys"] if not KV_CACHE_SCALE.search(k)),
        ]
        if self._checkpoint.quantized and odd:
            raise ValueError(f"qmm does not know how {min(odd)!r} bears on this quantized model")
        for module, each in self._served.items():
            for leaf, meta in each.parameters.items():
                dtype = _loaded_dtype(model, f"{each.name}.{leaf}", meta.dtype)
                zero = torch.zeros((), dtype=dtype, device=model.device)
                setattr(module, leaf, nn.Parameter(zero.expand(meta.shape)))
            if each.tie:
                module.weight = model.get_parameter(each.tie)
        coverage = Coverage(model, self._served, self._selected)
        if strict:
            coverage.require_whole()
        _offload.yield_cores(self._client, coverage.share)
        self._weights.load(self._client)
        link = Link(self._client, self._weights.restore)
        remotes = {module: self._remote(module, link) for module in self._served}
        modules = model.named_modules(remove_duplicate=False)
        _offload.install(model, link, {name: remotes[m] for name, m in modules if m in remotes})
        return coverage

    def _remote(self, module: nn.Module, link: Link) -> RemoteModule:
        served, infos = self._served[module], self._weights.infos
        if isinstance(served.weights, str):
            info = require_fit(infos[served.weights], matrix_of(module), module.bias)
            return RemoteLinear(served.name, module, link, info, None)
        assert served.experts
        layer = served.weights
        weights = [
            require_fit(infos[name], stack.weights[0], stack.bias)
            for name, stack in served.experts.stacks(layer).items()
        ]
        if not _formula.is_served(self._client, layer, weights):
            raise ValueError(f"the server cannot run {served.name} in these formats; exclude it")
        return RemoteExperts(served.name, module, link, layer, weights)


def _loaded_dtype(model: PreTrainedModel, name: str, dtype: torch.dtype) -> torch.dtype:
    """The type that transformers would give a parameter, which its model may cast inputs to."""
    for pattern, kept in model._get_dtype_plan(dtype).items():
        if re.search(pattern.replace("*", ".*"), name):
            return kept
    return dtype


def _hide(model: PreTrainedModel, name: str, stored: str | FeedForwardLayer) -> None:
    """Makes a module's parameters mere attributes, which transformers neither loads nor misses."""
    module = model.get_submodule(name)
    for leaf, _ in list(module.named_parameters(recurse=False)):
        vars(module)[leaf] = module._parameters.pop(leaf)
    module._is_hf_initialized = True
    stems = {f"{name}.", f"{name.removeprefix(model.base_model_prefix + '.')}."}
    if isinstance(stored, FeedForwardLayer):  # a stack's scales may keep the checkpoint's names
        stems |= {each.removesuffix("weight.{}") for each in (stored.up, stored.down)}
    model._keys_to_ignore_on_load_unexpected = {
        *(model._keys_to_ignore_on_load_unexpected or ()),
        *(f"^{re.escape(stem)}" for stem in stems),
    }


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    client: Client,
    format: str | None = "fp8_row",
    *,
    include: str | Sequence[str] = "*",
    exclude: str | Sequence[str] = (),
    prefix: str = "",
    strict: bool = False,
    model_class: Any = AutoModelForCausalLM,
    **kwargs: Any,
) -> PreTrainedModel:
    """A transformers model whose linear layers and experts are on the server, and never here.

    It uses the layers that the server has under the checkpoint's names, once it has checked that
    they are this checkpoint's, and uploads the others from the files. Routers stay here.

    Args:
      format: For the dense matrices that the server lacks. With four bits, the output head gets
        eight. None leaves those matrices here. Quantized ones go as they are.
      include, exclude, prefix, strict: As for `offload`.
      model_class: The class whose `from_pretrained` loads the rest.
      kwargs: For that method, such as `dtype` or `revision`.
    """
    if not isinstance(client, Client):
        raise TypeError("from_pretrained needs a qmm.Client, since a model's layers cannot await")
    if refused := kwargs.keys() & {
        "config",
        "gguf_file",
        "output_loading_info",
        "quantization_config",
        "state_dict",
        "key_mapping",
        "variant",
    }:
        raise TypeError(f"from_pretrained does not take {min(refused)!r}")
    format = None if format is None else _wire.FORMATS.canonical(format)
    loader = _Loader(client, format, prefix, Selection(include, exclude))
    kept = {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}
    kept |= {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
    config, rest = AutoConfig.from_pretrained(name_or_path, return_unused_kwargs=True, **kwargs)
    rest.pop("name_or_path", None)
    # transformers must not set about the checkpoint's quantization itself.
    described = [
        vars(each).pop("quantization_config", None)
        for each in (config, config.get_text_config(decoder=True))
    ]
    hook = _Hook(lambda model, files: loader.prepare(model, files, any(described)))
    model, report = model_class.from_pretrained(
        name_or_path,
        config=config,
        quantization_config=hook,
        output_loading_info=True,
        **rest | kept,
    )
    loader.finish(model, report, strict).report()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # decoding does not need the buffers of the checks
    return model
