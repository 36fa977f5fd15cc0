"""A served model's way to its server, which sends the layers that share an input in one call.

A model calls its layers one at a time, so the first of a group computes for the rest, which then
collect their results if they are indeed given the same values. Groups start from customary names,
and follow what the model is seen to do.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch

from qmm import _gpu
from qmm._client import Client
from qmm._types import WeightsInfo


class _Round(NamedTuple):
    """One input, the layer that saw it first, and the results that wait to be collected."""

    leader: WeightsInfo
    input: torch.Tensor  # a copy: compiled code rewrites a tensor without counting a new version
    waiting: dict[str, torch.Tensor]  # by the weights' names
    capture: _gpu.Capture | None  # just after the call; `input` is then not a copy

    def has_input(self, x: torch.Tensor) -> bool:
        """A graph's values cannot be read, but they stay the same while it records no work."""
        mine = self.input
        if x.dtype != mine.dtype or x.device != mine.device or _capture_of(x) != self.capture:
            return False
        if self.capture is None:
            return bool(torch.equal(x, mine))
        return (x.data_ptr(), x.shape, x.stride()) == (mine.data_ptr(), mine.shape, mine.stride())


def _capture_of(x: torch.Tensor) -> _gpu.Capture | None:
    return _gpu.current_capture() if x.is_cuda else None


class Link:
    """Thread-safe: each thread has its own round, and a wrong guess costs only time.

    Copies of a model share their link. An unpickled link opens a client of its own.
    """

    def __init__(self, client: Client, restore: Callable[[Client], None] | None = None):
        """`restore` brings back weights that the server has lost and the client did not keep."""
        self.client, self.restore = client, restore
        # By the name of each group's first weights. Within a link, a name has one content.
        self._groups: dict[str, tuple[WeightsInfo, ...]] = {}
        self._thread = threading.local()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        return self.client._settings, self._groups, self.restore

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        settings, self._groups, self.restore = state
        self.client, self._thread = Client(**settings), threading.local()

    def expect(self, leader: WeightsInfo, others: Sequence[WeightsInfo]) -> None:
        """Has the leader's calls compute the products of the others too."""
        group = self._groups.get(leader.name, (leader,))
        self._groups[leader.name] = group + tuple(
            each
            for each in others
            if each not in group
            and each.shape[1] == leader.shape[1]
            and each.activations == leader.activations
        )

    def product(self, weights: WeightsInfo, x: torch.Tensor) -> torch.Tensor:
        last: _Round | None = getattr(self._thread, "round", None)
        if last is not None:
            leader, waiting = last.leader, last.waiting
            if weights.name != leader.name and last.has_input(x):
                if weights.name in waiting:
                    return waiting.pop(weights.name)
                self.expect(leader, [weights])
                return self.client.gemm(x, weights)
            if waiting:
                group = self._groups[leader.name]
                self._groups[leader.name] = tuple(w for w in group if w.name not in waiting)

        group, waiting = self._groups.get(weights.name, ()), {}
        if len(group) > 1:
            results = self.client.multi_gemm(x, group)
            waiting = {each.name: y for each, y in zip(group, results, strict=True)}
        y = waiting.pop(weights.name) if waiting else self.client.gemm(x, weights)
        capture = _capture_of(x)
        kept = x.detach() if capture else x.detach().clone()
        self._thread.round = _Round(weights, kept, waiting, capture)
        return y
