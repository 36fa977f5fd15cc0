#!/usr/bin/env python3
"""Times PyTorch's calls from a GPU to a local server, at 1 x 6144 x 4096 in FP8.

The caller runs a kernel of its own between calls, whose time is taken off. A sample is the mean of
a short run of calls, up to the end of the last on the GPU. The server's kernels are taken off too:
on a CPU the mean time that it reports for those very calls, and on a GPU what qmm-bench measures.
To measure under MPS, start its daemon first.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests/server"), str(ROOT / "client/python")]
from server_process import ServerProcess  # noqa: E402

import qmm  # noqa: E402

N, K = 6144, 4096
CALLS_IN_A_RUN = 32


def gpu_kernel_micros(build: Path, backend: str) -> float:
    with tempfile.NamedTemporaryFile("r") as report:
        flags = [f"--backend={backend}", "--nopeers", "--pair=bf16:fp8_row", f"--shape=1x{N}x{K}"]
        command = [build / "bin/qmm-bench", *flags, f"--json={report.name}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=60)
        return float(
            json.loads(Path(report.name).read_text())["rows"][0]["shapes"][0]["own"]["cost"]
        )


def executed(server: ServerProcess) -> np.ndarray:
    """The seconds that the server has spent running calls, and their number."""
    metrics, name = server.metrics(), 'qmm_stage_duration_seconds_{}{{stage="execute"}}'
    return np.array([metrics.get(name.format(part), 0) for part in ("sum", "count")])


def runner(
    x: torch.Tensor, call: Callable[[], torch.Tensor | None], in_graph: bool
) -> Callable[[], None]:
    def run() -> None:
        for _ in range(CALLS_IN_A_RUN):
            x.neg_()
            call()

    if not in_graph:
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def sample(run: Callable[[], None], seconds: float) -> np.ndarray:
    """Microseconds for each call."""
    times, end = [], time.monotonic() + seconds
    while len(times) < 4 or time.monotonic() < end:
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / CALLS_IN_A_RUN)
    return np.array(times[2:])  # the first runs prepare the call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--backend", action="append", help="by default, cpu and cuda")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each row")
    flags = parser.parse_args()

    x = torch.randn(1, K, dtype=torch.bfloat16).cuda()
    print(f"{torch.cuda.get_device_name()}; in us\n")
    print("| Server | Caller | Round trip | Kernels | Overhead: p50 | p99 |")
    print("|---|---|--:|--:|--:|--:|")
    for backend in flags.backend or ["cpu", "cuda"]:
        on_gpu = 0 if backend == "cpu" else gpu_kernel_micros(flags.build, backend)
        options = f"--backend={backend}", "--allow_shared_memory"
        with (
            ServerProcess(flags.build / "bin/qmm-server", *options) as server,
            qmm.Client(server.address) as client,
        ):
            client.put_weights("w", torch.randn(N, K, dtype=torch.bfloat16), "fp8_row")
            for name, call, in_graph in (
                ("in a graph", lambda: client.gemm(x, "w"), True),
                ("submitted", lambda: client.submit_gemm(x, "w").wait(), False),
                ("blocking", lambda: client.gemm(x, "w"), False),
            ):
                own = np.median(sample(runner(x, lambda: None, in_graph), 0.02))
                run, before = runner(x, call, in_graph), executed(server)
                total = sample(run, flags.seconds) - own
                client.synchronize()
                seconds, calls = executed(server) - before
                assert torch.equal(call().cpu(), client.gemm(x.cpu(), "w")), "a wrong answer"
                kernels = on_gpu or seconds / calls * 1e6
                figures = np.median(total), kernels, *np.percentile(total - kernels, [50, 99])
                print(f"| {backend} | {name} |", *(f"{us:.1f} |" for us in figures), flush=True)


if __name__ == "__main__":
    main()
