"""One definition of each call for both clients.

A call is a generator that yields whatever it must wait for. `run` waits by blocking and `run_async`
by awaiting; each sends back the step's result, or throws in its exception.
"""

import asyncio
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Step(Protocol):
    def run(self) -> Any: ...

    async def run_async(self) -> Any: ...


Steps = Generator[Step, Any, T]


@dataclass
class Sleep:
    seconds: float

    def run(self) -> None:
        time.sleep(self.seconds)

    async def run_async(self) -> None:
        await asyncio.sleep(self.seconds)


@dataclass
class Blocking:
    """Rare, slow work, which an event loop leaves to a thread."""

    function: Callable[[], Any]

    def run(self) -> Any:
        return self.function()

    async def run_async(self) -> Any:
        return await asyncio.to_thread(self.function)


def run(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = step.run()
            except BaseException as error:  # the call cleans up after an interrupt too
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as finished:
        value: T = finished.value
        return value


async def run_async(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = await step.run_async()
            except BaseException as error:  # and after cancellation
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as finished:
        value: T = finished.value
        return value
