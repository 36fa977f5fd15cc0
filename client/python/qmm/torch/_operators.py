"""The custom operators through which every call goes, so that torch.compile can trace a model."""

import secrets
import weakref
from collections.abc import Callable
from typing import Any

import grpc
import torch
from torch.autograd import forward_ad

from qmm._types import Error

_NO_GRADIENT = "a layer that qmm serves has no gradient"
_TARGETS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def new_handle(target: Any) -> torch.Tensor:
    """Stands for `target` in an operator's arguments, within this process and its forks.

    It is a tensor, so that identical blocks of a model can share compiled code.
    """
    key = secrets.randbits(63)
    _TARGETS[key] = target
    return torch.tensor(key, device="cpu")


def _call(x: torch.Tensor, handle: torch.Tensor, width: int, *routing: Any) -> torch.Tensor:
    if (target := _TARGETS.get(handle.item())) is None:
        raise RuntimeError("this graph calls a layer that qmm does not serve in this process")
    try:
        y = target.call_server(x, *routing)
    except Error as error:
        link = target._link
        if error.code == grpc.StatusCode.FAILED_PRECONDITION and "digest" in error.message:
            error.add_note("the server's weights have changed; load the model again")
        if error.code != grpc.StatusCode.NOT_FOUND or link.restore is None:
            raise
        link.restore(link.client)
        y = target.call_server(x, *routing)
    return y if y.dtype == x.dtype else y.to(x.dtype)


def autocast(x: torch.Tensor) -> torch.Tensor:
    """`x` in the type that nn.Linear would compute in."""
    device = "cpu" if x.is_cpu else x.device.type  # which is slow to ask for
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x


@torch.library.custom_op("qmm::no_gradient", mutates_args=())
def _no_gradient(gradient: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """An operator, so that it fails when a backward pass runs, and not when one is traced."""
    raise RuntimeError(_NO_GRADIENT)


_no_gradient.register_fake(lambda gradient, shape: gradient.new_empty(shape))


def _keep_shapes(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shapes = [getattr(each, "shape", None) for each in inputs]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return tuple(
        _no_gradient(gradient, shape) if needed else None
        for shape, needed in zip(ctx.shapes, ctx.needs_input_grad, strict=True)
    )


def _empty_output(x: torch.Tensor, handle: torch.Tensor, width: int, *_: Any) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], width))


def _define(name: str, routing: str = "") -> Callable[..., torch.Tensor]:
    """PyTorch's wrappers for autograd and for dynamo cost as much as a round trip.

    So eager inference takes an overload that has neither.
    """
    full, bare = f"qmm::{name}", f"qmm::{name}.no_grad"
    for operator in (full, bare):
        schema = f"(Tensor x, Tensor handle, SymInt width{routing}) -> Tensor"
        torch.library.define(operator, schema)
        torch.library.register_fake(operator, _empty_output)
    torch.library.register_kernel(full, None, _call)
    torch.library.register_autograd(full, _backward, setup_context=_keep_shapes)
    torch.library.impl(bare, "default", _call)
    overloads = getattr(torch.ops.qmm, name)
    default, no_grad = overloads.default, overloads.no_grad

    def dispatch(*args: Any) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return default(*args)
        for each in (args[0], *args[4:]):  # the input, and any routing weights
            if each is not None and forward_ad.unpack_dual(each).tangent is not None:
                raise RuntimeError(_NO_GRADIENT)  # an operator would drop the tangent in silence
        return default(*args) if torch.is_grad_enabled() else no_grad(*args)

    return dispatch


linear = _define("linear")
feed_forward = _define("feed_forward", ", Tensor? expert_ids, Tensor? routing_weights")
