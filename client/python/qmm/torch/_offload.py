"""Chooses the layers of a model to serve, and puts remote modules in their places."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import nn

from qmm._client import Client
from qmm._types import QuantizeOptions, WeightsInfo
from qmm.torch import _formula, _identity, _low_rank, _mlp
from qmm.torch._coverage import Coverage
from qmm.torch._experts import Experts, RemoteExperts, find_experts
from qmm.torch._linear import RemoteLinear, is_quantized, matrix_of
from qmm.torch._link import Link
from qmm.torch._module import RemoteModule, is_patched, refuse_to_save
from qmm.torch._selection import Selection
from qmm.torch._sources import Residents, Uploads

Model = TypeVar("Model", bound=nn.Module)

# Siblings that usually share an input, in the order that models call them.
_CUSTOMARY_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_IF_RENAMED = "; if transformers renames the checkpoint's layers, use qmm.torch.from_pretrained"


def parameter_names(model: nn.Module) -> list[str]:
    """With the `weight` of each linear layer, which a quantized one keeps under other names."""
    modules = model.named_modules(remove_duplicate=False)
    return [
        *(name for name, _ in model.named_parameters(remove_duplicate=False)),
        *(f"{name}.weight" for name, module in modules if isinstance(module, nn.Linear)),
    ]


def _routers(model: nn.Module) -> set[nn.Module]:
    """Every module within a router. A "gate" is a router only if it stands beside experts."""
    found: set[nn.Module] = set()
    for module in model.modules():
        has_experts = any("experts" in name for name in module._modules)
        for name, child in module.named_children():
            if name == "router" or (has_experts and name in ("gate", "shared_expert_gate")):
                found.update(child.modules())
    return found


def choose(
    model: nn.Module, selected: Callable[[str], bool], with_experts: bool
) -> dict[str, tuple[nn.Module, Experts | None]]:
    """The selected linear layers and experts, under each of their names."""
    chosen: dict[str, tuple[nn.Module, Experts | None]] = {}
    routers, patched = _routers(model), []
    for name, module in model.named_modules(remove_duplicate=False):
        if matrix_of(module) is not None:
            if not selected(f"{name}.weight") or module in routers:
                continue
            # compressed-tensors replaces the forward of a quantized layer, only to dequantize.
            if is_patched(module) and not is_quantized(module):
                patched.append(name)
            else:
                chosen[name] = module, None
        elif (
            with_experts
            and all(selected(f"{name}.{each}") for each in module._parameters)
            and (experts := find_experts(module))
        ):
            chosen[name] = module, experts
    if patched:
        warnings.warn(
            f"a layer whose forward was replaced stays local; the first of {len(patched)} is"
            f" {patched[0]!r}. To serve them, replace it after offload",
            stacklevel=3,
        )
    if "" in chosen:
        raise ValueError("a lone layer cannot be replaced; wrap it in nn.Sequential")
    return chosen


def _fused_mlps(
    model: nn.Module, remotes: Mapping[str, RemoteModule]
) -> Iterator[tuple[nn.Module, _mlp.FusedMlp]]:
    """The MLPs that the model will have once `remotes` are in place."""
    for name in dict.fromkeys(each.rpartition(".")[0] for each in remotes):
        parent, stem = model.get_submodule(name), f"{name}." if name else ""
        children = {n: remotes.get(stem + n, child) for n, child in parent._modules.items()}
        if fused := _mlp.fuse(parent, children):
            yield parent, fused


def _adapt_parents(model: nn.Module, link: Link) -> None:
    for module in model.modules():
        children = {n: c for n, c in module.named_children() if isinstance(c, RemoteLinear)}
        for names in _CUSTOMARY_GROUPS:
            group = [children[name] for name in names if name in children]
            if weights := [each.weights for each in group if each._link is link]:
                link.expect(weights[0], weights[1:])
        # PyTorch's fused encoder paths would read the weights, not call the layers.
        if isinstance(module, nn.TransformerEncoderLayer) and children:
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        if hasattr(module, "save_pretrained") and any(
            isinstance(each, RemoteModule) for each in module.modules()
        ):
            module.save_pretrained = refuse_to_save
        # transformers pads and shares the bias of an output head whenever it ties weights.
        with contextlib.suppress(AttributeError, NotImplementedError):
            if isinstance(head := module.get_output_embeddings(), RemoteLinear):
                head.register_buffer("bias", None, persistent=False)


def _warn_of_unrelated(client: Client, found: Mapping[WeightsInfo, torch.Tensor]) -> None:
    """It is no error, since a caller may pass an uninitialized model for the server to fill."""
    for info, w in found.items():
        if not w.is_meta and w.any() and _identity.is_unrelated(client, info, w):
            warnings.warn(
                f"the server's {info.name!r} is unrelated to this model's weights, and is used in"
                " their place; keep models apart under prefixes",
                stacklevel=3,
            )
            return


def yield_cores(client: Client, share: float) -> None:
    """PyTorch's idle threads spin between operators, on the cores that a local CPU server needs.

    `share` is the part of the model that the server takes.
    """
    chosen_by_user = {"OMP_NUM_THREADS", "OMP_WAIT_POLICY"} & os.environ.keys()
    if share < 0.5 or torch.get_num_threads() == 1 or chosen_by_user:
        return
    if client._dialer.address.local and client.server_info().backend == "cpu":
        torch.set_num_threads(1)
        print(
            "qmm: PyTorch now has one thread, as the server shares its cores;"
            " set OMP_WAIT_POLICY=passive to keep them all",
            file=sys.stderr,
        )


def install(model: nn.Module, link: Link, remotes: Mapping[str, RemoteModule]) -> None:
    """Puts remote modules in the places that they are named for. What can fail comes first."""
    mlps = list(_fused_mlps(model, remotes))
    for name, remote in remotes.items():
        parent, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(parent), leaf, remote)
    for module, fused in mlps:
        module.forward = fused.forward
    _adapt_parents(model, link)


def offload(
    model: Model,
    client: Client,
    format: str | QuantizeOptions | None = "fp8_row",
    *,
    activations: str | QuantizeOptions | None = None,
    rank: int = 0,
    include: str | Sequence[str] = "*",
    exclude: str | Sequence[str] = (),
    prefix: str = "",
    strict: bool = False,
) -> Model:
    """Moves the model's linear layers and experts to the server, all or none, and returns it.

    They become RemoteLinear and RemoteExperts, and an MLP goes as one call. Routers stay here.

    Args:
      format: What to quantize the weights to. They are stored as PREFIX + NAME.weight@HASH, so
        that models never collide. None uses the layers that the server has as PREFIX + NAME.weight,
        from `qmm put` or `--weights`, and leaves the others here.
      activations: What to quantize each input to. By default BF16, where the format allows it.
      rank: Of a correction (x V) U, fitted to each layer's quantization error and computed here.
        Experts have none, so with a rank they stay here.
      include, exclude: Shell patterns for a layer's name, or for a run of its dotted parts.
      prefix: Text before every name on the server.
      strict: Raises ValueError, before any upload, if large matrices would stay here though no
        pattern leaves them out. Otherwise that is a warning.
    """
    if not isinstance(client, Client):
        raise TypeError("offload needs a qmm.Client, since a model's layers cannot await")
    options = QuantizeOptions(format) if isinstance(format, str) else format
    if options is None and (rank or activations):
        raise ValueError("rank and activations need a format")
    if rank < 0 or (rank and options and options.stochastic_seed is not None):
        raise ValueError("rank must not be negative, nor go with stochastic rounding")

    selected = Selection(include, exclude)
    selected.warn_of_unmatched(parameter_names(model))
    chosen = choose(model, selected, with_experts=not rank)
    source: Uploads | Residents
    if options is None:
        source = Residents(client)
    else:
        for name, (module, _) in chosen.items():
            if is_quantized(module):
                raise ValueError(
                    f"{name} is quantized already; `qmm put` its checkpoint and pass format=None"
                )
        if strict:
            Coverage(model, [module for module, _ in chosen.values()], selected).require_whole()
        staying = {
            parameter.untyped_storage().data_ptr()
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if name.rpartition(".")[0] not in chosen
        }
        source = Uploads(client, options, activations, staying)
    link = Link(client)

    def serve_linear(name: str, module: nn.Module) -> RemoteModule | None:
        w = matrix_of(module)
        if not (info := source.matrix(f"{prefix}{name}.weight", w, getattr(module, "bias", None))):
            return None
        factors = _low_rank.correction(client, w, options, rank) if options and rank else None
        return RemoteLinear(name, module, link, info, factors)

    def serve_experts(name: str, module: nn.Module, experts: Experts) -> RemoteModule | None:
        found = source.experts(prefix + name, experts)
        if not found or not _formula.is_served(client, *found):
            return None
        return RemoteExperts(name, module, link, *found)

    served: dict[nn.Module, RemoteModule] = {}  # a module may have several names
    for name, (module, experts) in chosen.items():
        if module not in served:
            new = serve_experts(name, module, experts) if experts else serve_linear(name, module)
            if new is not None:
                served[module] = new
    coverage = Coverage(model, served, selected)
    if strict:
        coverage.require_whole()
    if not served:
        where = "" if options else f" and is on the server{_IF_RENAMED}"
        raise ValueError(f"the model has no linear layer that is selected{where}")
    if isinstance(source, Residents):
        _warn_of_unrelated(client, source.found)
    remotes = {name: served[module] for name, (module, _) in chosen.items() if module in served}
    yield_cores(client, coverage.share)
    install(model, link, remotes)
    coverage.report()
    return model
