"""What the modules that stand in for served ones have in common."""

import re
import warnings
from collections import OrderedDict
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from qmm.torch._operators import new_handle

FORWARD_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
# These hooks compute a layer's `weight`, and the server has their result.
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
# The functions that give a tensor's values as they are, in another type or place.
_CONVERSIONS = ("__get__", "bfloat16", "cpu", "cuda", "detach", "float", "half", "to")
_SERVED_PARAMETER = re.compile(r"weight|bias|(gate_up|up|down)_proj(_bias)?")


def is_patched(module: nn.Module) -> bool:
    """Whether the module has a `forward` of its own, which may compute anything."""
    forward, hook = vars(module).get("forward"), vars(module).get("_hf_hook")
    kinds = {type(each).__name__ for each in getattr(hook, "hooks", [hook])}
    if isinstance(forward, partial) and kinds == {"AlignDevicesHook"}:
        forward = module._old_forward  # accelerate's wrapper only moves tensors between devices
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


class _AbsentWeight(torch.Tensor):
    """An empty tensor that tells its type and device, and refuses to be used or changed."""

    layer_name: str

    @classmethod
    def of(cls, layer_name: str, empty: torch.Tensor) -> torch.Tensor:
        absent = empty.as_subclass(cls)
        absent.layer_name = layer_name
        return absent

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = [*args, *(kwargs or {}).values()]
        operands += [item for each in operands if isinstance(each, list | tuple) for item in each]
        weight = next(each for each in operands if isinstance(each, cls))
        name = function.__name__
        assigns_data = name == "__set__" and isinstance(args[1], torch.Tensor) and args[1].numel()
        if assigns_data or name == "__setitem__":
            weight.refuse()
        borrows_type = name.startswith("new_") or (
            name in ("to", "type_as") and args[0] is not weight
        )
        try:
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **(kwargs or {}))
        except (RuntimeError, IndexError, ValueError):
            weight.refuse()
        if name in _CONVERSIONS and args[0] is weight and isinstance(result, torch.Tensor):
            return cls.of(weight.layer_name, result)
        parts = result if isinstance(result, tuple) else (result,)
        if not borrows_type and any(isinstance(part, torch.Tensor) for part in parts):
            weight.refuse()
        return result

    def refuse(self) -> NoReturn:
        raise RuntimeError(
            f"the weights of {self.layer_name} are on a qmm server, so only a call of that layer"
            f" can use them; to keep them here, pass exclude={self.layer_name!r}"
        ) from None


class RemoteModule(nn.Module):
    """Takes the place of `local`, which the model calls `name`, with its hooks and mode."""

    def __init__(self, name: str, local: nn.Module, like: torch.Tensor):
        super().__init__()
        self._name, self._handle, self.training = name, new_handle(self), local.training
        self.register_buffer("weight", like.new_empty(0), persistent=False)
        # The tables are shared, so that the handles of earlier hooks can still remove them.
        for table in FORWARD_HOOK_TABLES:
            setattr(self, table, getattr(local, table))
        hooks = local._forward_pre_hooks
        kept = {key: hook for key, hook in hooks.items() if not isinstance(hook, _WEIGHT_HOOKS)}
        if len(kept) < len(hooks):
            self._forward_pre_hooks = OrderedDict(kept)

    @property
    def weight(self) -> torch.Tensor:
        """Empty. It is there for the models that ask it for their type and device."""
        return self._guarded(super().__getattr__("weight"))

    def _guarded(self, empty: torch.Tensor) -> torch.Tensor:
        if empty.numel() or torch.compiler.is_compiling():  # a caller may have tied it anew
            return empty
        return _AbsentWeight.of(self._name, empty)

    def __setattr__(self, name: str, value: Any) -> None:
        self._warn_if_served(name)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in state_dict:
            self._warn_if_served(key.removeprefix(prefix))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _warn_if_served(self, parameter: str) -> None:
        if _SERVED_PARAMETER.fullmatch(parameter):
            warnings.warn(
                f"{self._name}.{parameter} is on a qmm server, and its new value has no effect;"
                " change the model before it is served",
                stacklevel=3,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = new_handle(self)

    def _save_to_state_dict(self, *args: Any) -> None:
        warnings.warn("this state_dict lacks the weights that are on a qmm server", stacklevel=1)
        super()._save_to_state_dict(*args)


def refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    """Replaces a served model's `save_pretrained`, which would leave the served layers out."""
    raise RuntimeError(
        "this model's weights are on a qmm server; call save_pretrained before offload, or write a"
        " quantized checkpoint with `qmm quantize`"
    )
