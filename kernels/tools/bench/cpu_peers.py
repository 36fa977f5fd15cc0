#!/usr/bin/env python3
"""Times the cpu back end beside PyTorch's BF16 and the memory's read bandwidth.

usage: cpu_peers.py [--bandwidth] QMM_BENCH [FLAG...]     the flags go to qmm-bench

The first table has one token of a product or a layer beside the fastest plain read. The two take
turns in qmm-cpu-bandwidth, which a build with tests puts beside qmm-bench, so that each round has
its own ratio where bandwidth drifts. --bandwidth stops there. The second table needs PyTorch
and 8 GB of memory. On all sides, calls rotate through more memory than the caches hold.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

# PyTorch takes seconds to load, so only the functions that use it import it.
if TYPE_CHECKING:
    from torch import Tensor

ROUNDS = 5
ROUND_SECONDS = 0.05
ROTATION_BYTES = 1 << 30
N, K = 14336, 4096
# A layer's experts, top k, hidden width and intermediate width.
LAYERS = {"qwen3-30b": (128, 8, 2048, 768), "gpt-oss-20b": (32, 4, 2880, 2880)}
PAIRS = ("fp8_1x128:fp8_128x128", "bf16:mxfp4")

Expert = tuple["Tensor", "Tensor"]


def spread(values: Sequence[float], style: str) -> str:
    """The median, and in brackets the quartiles."""
    low, median, high = statistics.quantiles(values)
    return f"{median:{style}} ({low:{style}} to {high:{style}})"


def print_bandwidths(command: list[str]) -> None:
    program = Path(command[0]).with_name("qmm-cpu-bandwidth")
    if not program.exists():
        sys.exit(f"{program} is missing; configure the build with -DQMM_BUILD_TESTS=ON")
    flag = "--plugin_arg="
    settings = ",".join(word.removeprefix(flag) for word in command if word.startswith(flag))
    print("| Median (quartiles) | qmm, GB/s | Read, GB/s | Ratio | Fastest read | Each round, % |")
    print("|---|--:|--:|--:|---|---|", flush=True)
    with subprocess.Popen([program, flag + settings], stdout=subprocess.PIPE) as race:
        lines = map(json.loads, race.stdout or ())
        for row, group in itertools.groupby(lines, key=lambda line: line["row"]):
            rounds = list(group)
            ratios = [turn["qmm"] / turn["read"] for turn in rounds]
            print_row(
                row,
                spread([turn["qmm"] for turn in rounds], ".0f"),
                spread([turn["read"] for turn in rounds], ".0f"),
                spread(ratios, ".0%"),
                rounds[0]["method"],
                " ".join(f"{100 * ratio:.0f}" for ratio in ratios),
            )
    if race.returncode != 0:
        sys.exit(f"{program} failed with status {race.returncode}")


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def micros(calls: Sequence[Callable[[], object]]) -> float:
    turns = itertools.cycle(calls)
    times = []
    for _ in range(ROUNDS + 1):  # the first round warms up
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
            next(turns)()
            count += 1
        times.append(elapsed / count * 1e6)
    return statistics.median(times[1:])


def copies(rows: int, cols: int, count: int) -> list["Tensor"]:
    import torch

    weights = (torch.randn(rows, cols) / cols**0.5).bfloat16()
    return [weights.clone() for _ in range(count)]


def experts_forward(experts: list[Expert], x: "Tensor", ids: "Tensor") -> "Tensor":
    """Sorts the rows by expert, and multiplies each expert's rows at once."""
    import torch
    from torch.nn.functional import linear, silu

    tokens = ids.flatten().argsort() // ids.shape[1]
    counts = ids.flatten().bincount(minlength=len(experts)).tolist()
    results = []
    for (gate_up, down), rows in zip(experts, x[tokens].split(counts), strict=True):
        if len(rows):
            gate, up = linear(rows, gate_up).chunk(2, dim=1)
            results.append(linear(silu(gate) * up, down))
    return torch.zeros_like(x).index_add_(0, tokens, torch.cat(results) / ids.shape[1])


def bench_micros(command: list[str], *flags: str) -> list[float]:
    with tempfile.NamedTemporaryFile("r") as report:
        common = ["--backend=cpu", "--peers=false", f"--rounds={ROUNDS}", f"--json={report.name}"]
        subprocess.run([*command, *common, *flags], check=True, stdout=sys.stderr)
        return [row["shapes"][0]["own"]["cost"] for row in json.load(report)["rows"]]


def print_times(name: str, peer: float, own: list[float]) -> None:
    print_row(name, f"{peer:.0f}", *(f"{cost:.0f} ({peer / cost:.2f}x)" for cost in own))


def print_beside_pytorch(command: list[str]) -> None:
    import torch
    from torch.nn.functional import linear

    print("| Microseconds | PyTorch BF16 | qmm, FP8 blocks | qmm, BF16 x MXFP4 |")
    print("|---|--:|--:|--:|")

    matrices = copies(N, K, ROTATION_BYTES // (2 * N * K))
    for m in (1, 16, 256, 2048):
        x = torch.randn(m, K).bfloat16()
        peer = micros([partial(linear, x, weights) for weights in matrices])
        own = bench_micros(command, f"--shape={m}x{N}x{K}", "--pair=" + ",".join(PAIRS))
        print_times(f"{m} x {N} x {K}", peer, own)

    for name, (count, top_k, hidden, inner) in LAYERS.items():
        gates_and_ups, downs = copies(2 * inner, hidden, count), copies(hidden, inner, count)
        experts = list(zip(gates_and_ups, downs, strict=True))
        for tokens in (1, 256, 4096):
            x = torch.randn(tokens, hidden).bfloat16()
            routings = torch.rand(32, tokens, count).topk(top_k).indices
            peer = micros([partial(experts_forward, experts, x, ids) for ids in routings])
            rows = ",".join(f"{name} {pair} M={tokens} " for pair in PAIRS)
            own = bench_micros(command, "--suite=layers", f"--rows={rows}")
            print_times(f"{name}, M = {tokens}", peer, own)


def main(words: list[str]) -> None:
    command = [word for word in words if word != "--bandwidth"] or sys.exit(__doc__)
    print_bandwidths(command)
    if command == words:
        print()
        print_beside_pytorch(command)


if __name__ == "__main__":
    main(sys.argv[1:])
