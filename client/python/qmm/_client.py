"""The two clients: the same calls, blocking or awaited."""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from qmm import _arrays, _gpu, _prepared, _steps
from qmm._calls import Calls
from qmm._dispatcher import Computation
from qmm._gpu_calls import SubmittedCall
from qmm._prepared import Signature, Split
from qmm._steps import Steps
from qmm._types import Error

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(call: Callable[P, Steps[T]]) -> Callable[P, T]:
    @functools.wraps(call)
    def method(*args: P.args, **kwargs: P.kwargs) -> T:
        return _steps.run(call(*args, **kwargs))

    return method


def _awaited(call: Callable[P, Steps[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(call)
    async def method(*args: P.args, **kwargs: P.kwargs) -> T:
        return await _steps.run_async(call(*args, **kwargs))

    return method


def _blocking_computation(
    call: Callable[Concatenate[Calls, P], Computation[T]],
) -> Callable[Concatenate[Calls, P], T]:
    @functools.wraps(call)
    def method(client: Calls, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _steps.run(client._dispatcher.run(call(client, *args, **kwargs)))

    return method


def _awaited_computation(
    call: Callable[Concatenate[Calls, P], Computation[T]],
) -> Callable[Concatenate[Calls, P], Coroutine[Any, Any, T]]:
    @functools.wraps(call)
    async def method(client: Calls, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await _steps.run_async(client._dispatcher.run(call(client, *args, **kwargs)))

    return method


def _sign(name: str, split: Split) -> Signature:
    arrays, _, key = split
    for x in arrays:
        key += (name, type(x), x.dtype, x.shape, getattr(x, "device", None))
    return Signature(key, arrays)


def _submitted_computation(
    call: Callable[Concatenate[Calls, P], Computation[T]], split: Callable[..., Split]
) -> Callable[Concatenate[Calls, P], SubmittedCall[T]]:
    @functools.wraps(call)
    def method(client: Calls, /, *args: P.args, **kwargs: P.kwargs) -> SubmittedCall[T]:
        try:
            _, timeout, _ = parts = split(*args, **kwargs)
            key, arrays = _sign(call.__name__, parts)
            hash(key)
        except (TypeError, AttributeError) as error:
            why = "a call on a GPU's stream takes dense tensors, and resident weights"
            raise TypeError(why) from error

        def build(swap: Callable[[Any], Any]) -> Computation[T]:
            def swapped(value: Any) -> Any:
                return swap(value) if any(value is x for x in arrays) else value

            named = {name: swapped(value) for name, value in kwargs.items()}
            return call(client, *map(swapped, args), **named)

        timeout = client._timeout if timeout is None else timeout
        return client._gpu_calls.submit(
            Signature(key, arrays), client._catalog.generation, timeout, build
        )

    return method


def _repeatable_computation(
    call: Callable[Concatenate[Calls, P], Computation[T]], split: Callable[..., Split]
) -> Callable[Concatenate[Calls, P], T]:
    """A blocking method that first tries a prepared call, and leaves all else to the dispatcher.

    While a graph is being captured, it has the GPU's stream make the call.
    """
    name, submit = call.__name__, _submitted_computation(call, split)

    @functools.wraps(call)
    def method(client: Calls, /, *args: P.args, **kwargs: P.kwargs) -> T:
        channel = client._channels.current
        signature: Signature | None
        try:
            arrays, timeout, _ = parts = split(*args, **kwargs)
            signature = _sign(name, parts)
            by_slot = (channel.prepared if channel else {}).get(signature.key)
        except (TypeError, AttributeError):  # arguments that no key stands for, or wrong ones
            signature = by_slot = None
        if signature and _arrays.is_on_gpu(arrays[0]):
            if _gpu.is_capturing():
                return submit(client, *args, **kwargs).wait()
            client._gpu_calls.failures.raise_if_new()

        deadline = failure = None
        if by_slot and channel and not channel.region.ended.is_set():
            deadline = time.monotonic() + (client._timeout if timeout is None else timeout)
            try:
                result: T | None = channel.repeat(
                    by_slot, client._catalog.generation, arrays, deadline
                )
                if result is not None:
                    return result
            except Error as error:
                failure = error

        computation = call(client, *args, **kwargs)
        computation.signature = signature
        computation.failure = failure
        if deadline is not None:
            computation.call.retries.deadline = deadline
        return _steps.run(client._dispatcher.run(computation))

    return method


class Client(Calls):
    """The client of a qmm server or of a set of replicas. Share one among a process's threads."""

    quantize = _repeatable_computation(Calls._quantize, _prepared.split_quantize)
    fake_quantize = _repeatable_computation(Calls._fake_quantize, _prepared.split_quantize)
    dequantize = _blocking_computation(Calls._dequantize)
    gemm = _repeatable_computation(Calls._gemm, _prepared.split_gemm)
    multi_gemm = _repeatable_computation(Calls._multi_gemm, _prepared.split_multi_gemm)
    feed_forward = _repeatable_computation(Calls._feed_forward, _prepared.split_feed_forward)
    submit_fake_quantize = _submitted_computation(Calls._fake_quantize, _prepared.split_quantize)
    submit_gemm = _submitted_computation(Calls._gemm, _prepared.split_gemm)
    submit_multi_gemm = _submitted_computation(Calls._multi_gemm, _prepared.split_multi_gemm)
    submit_feed_forward = _submitted_computation(Calls._feed_forward, _prepared.split_feed_forward)
    run_op = _blocking_computation(Calls._run_op)
    put_weights = _blocking(Calls._put_weights)
    delete_weights = _blocking(Calls._delete_weights)
    list_weights = _blocking(Calls._list_weights)
    server_info = _blocking(Calls._server_info)
    transport = _blocking(Calls._transport_info)

    def synchronize(self) -> None:
        """Waits for the calls on PyTorch's current stream, and raises if any call has failed."""
        self._gpu_calls.synchronize()

    def close(self) -> None:
        """Ends unfinished calls. Weights stay on the server, and results stay valid."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(Calls):
    """Client for asyncio. Leave a call's arrays unchanged until it has ended."""

    _may_block = False

    quantize = _awaited_computation(Calls._quantize)
    fake_quantize = _awaited_computation(Calls._fake_quantize)
    dequantize = _awaited_computation(Calls._dequantize)
    gemm = _awaited_computation(Calls._gemm)
    multi_gemm = _awaited_computation(Calls._multi_gemm)
    feed_forward = _awaited_computation(Calls._feed_forward)
    run_op = _awaited_computation(Calls._run_op)
    put_weights = _awaited(Calls._put_weights)
    delete_weights = _awaited(Calls._delete_weights)
    list_weights = _awaited(Calls._list_weights)
    server_info = _awaited(Calls._server_info)
    transport = _awaited(Calls._transport_info)

    async def close(self) -> None:
        """Ends unfinished calls. Weights stay on the server, and results stay valid."""
        # A pool of its own, since uploads that only closing can end may fill the shared pool.
        await asyncio.wrap_future(_steps.Workers().submit(self._close))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
