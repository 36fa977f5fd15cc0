#!/usr/bin/env python3
"""Times processes that walk the same layers from different starts, with batching off and on.

A layer is one product of 1 x 6144 x 4096 in FP8, called from NumPy through the channel. The two
servers take turns, and each turn starts the processes apart again.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests/server"), str(ROOT / "client/python")]
from server_process import ServerProcess  # noqa: E402

import qmm  # noqa: E402

N, K = 6144, 4096
PROCESSES = 4


def walk(address: str, names: list[str], start: float, seconds: float) -> float:
    """Returns the calls a second."""
    x = np.random.default_rng(0).standard_normal((1, K), np.float32).astype(ml_dtypes.bfloat16)
    with qmm.Client(address, transport="channel") as client:
        for name in names:
            client.gemm(x, name)
        time.sleep(max(start - time.monotonic(), 0))
        start, calls, turns = time.monotonic(), 0, itertools.cycle(names)
        while (elapsed := time.monotonic() - start) < seconds:
            client.gemm(x, next(turns))
            calls += 1
        return calls / elapsed


def batches(server: ServerProcess) -> np.ndarray:
    """The calls that the server has run, and the batches that they made."""
    metrics = server.metrics()
    return np.array([metrics[f"qmm_batch_requests_{part}"] for part in ("sum", "count")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each turn in a round")
    flags = parser.parse_args()

    names = [f"layer{i}" for i in range(flags.layers)]
    starts = [i * flags.layers // PROCESSES for i in range(PROCESSES)]
    weights = np.random.default_rng(1).standard_normal((N, K), np.float32)
    options = flags.build / "bin/qmm-server", f"--backend={flags.backend}", "--allow_shared_memory"
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pool = stack.enter_context(ProcessPoolExecutor(PROCESSES, spawn))
        list(pool.map(time.sleep, [0.2] * PROCESSES))  # so that all have started
        servers = [
            stack.enter_context(ServerProcess(*options, f"--batching={on}"))
            for on in ("false", "true")
        ]
        for server in servers:
            with qmm.Client(server.address, restore_weights=False) as client:
                quantized = client.quantize(weights, "fp8_row")
                for name in names:
                    client.put_weights(name, quantized)

        def turn(server: ServerProcess) -> tuple[float, float]:
            before, start = batches(server), time.monotonic() + 0.2
            walks = [
                pool.submit(walk, server.address, names[at:] + names[:at], start, flags.seconds)
                for at in starts
            ]
            rate = sum(each.result() for each in walks)
            calls, count = batches(server) - before
            return rate, calls / count

        rounds = [[*turn(servers[0]), *turn(servers[1])] for _ in range(flags.rounds)]
    off, _, on, batch = map(statistics.median, zip(*rounds, strict=True))
    print(f"{off:.0f} calls/s unbatched, {on:.0f} batched: {on / off:.2f}x, mean batch {batch:.2f}")


if __name__ == "__main__":
    main()
