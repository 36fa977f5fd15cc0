#!/usr/bin/env python3
"""Times qmm's round trip on each transport, beside a no-work echo of the same bytes.

Runs the programs that lie beside it. The weights are FP8 6144x4096, with BF16 in and out. A row
alternates between its floor and qmm, and reports each side's median round. Rounds are many and
short because each depends on the cores that its threads land on, however long it lasts. The floor's
echo runs on gRPC's own threads; "polled" is the same echo on qmm's event loop. In a row of the
channel the floor's column has the same call on a stream, and in a row of batching the same load
with --batching=false.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

N, K = 6144, 4096
TINY = "1x16x64"  # a product that takes next to no time
START_TIMEOUT = 120
RUN_TIMEOUT = 300


class RowError(Exception):
    """A measurement could not be taken."""


def ending(status: int) -> str:
    return f"exited with {status}" if status >= 0 else f"was killed by signal {-status}"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


@dataclasses.dataclass
class Reading:
    p50: float  # microseconds
    throughput: float
    batch: float = 0
    execute: float = 0
    p99: float = 0
    overhead_p50: float = 0  # of each call's round trip less its execute time
    overhead_p99: float = 0

    @classmethod
    def parse(cls, point: dict[str, Any]) -> "Reading":
        if point["throughput"] == 0:
            raise RowError("no call ended in time; raise --seconds")
        batch = point.get("batch", {}).get("mean", 0)
        execute = point.get("execute_us", {}).get("p50", 0)
        latency, overhead = point["latency_us"], point.get("overhead_us", {})
        tails = latency.get("p99", 0), overhead.get("p50", 0), overhead.get("p99", 0)
        return cls(latency["p50"], point["throughput"], batch, execute, *tails)

    @classmethod
    def median(cls, rounds: list["Reading"]) -> "Reading":
        return cls(*map(statistics.median, zip(*map(dataclasses.astuple, rounds), strict=True)))


Side = Callable[[], Reading]


@dataclasses.dataclass
class Server:
    process: subprocess.Popen[bytes]
    log: Path
    address: str = ""

    def failure(self, how: str) -> RowError:
        return RowError(f"qmm-server {how}: {self.log.read_text().strip()[-300:]}")

    def check_running(self) -> None:
        if (status := self.process.poll()) is not None:
            raise self.failure(ending(status))


@dataclasses.dataclass
class Row:
    floor: float
    target: float | None
    measured: float
    unit: str  # "us" must stay under the target, and "/s" reach it
    note: str = ""
    also: bool = True  # any second condition

    @property
    def verdict(self) -> str:
        if self.target is None:
            return "measured"
        within = self.measured <= self.target if self.unit == "us" else self.measured >= self.target
        return "met" if within and self.also else "missed"

    @property
    def figures(self) -> str:
        values = (self.floor, self.target, self.measured)
        return "".join(" " * 12 if v is None else f"{figure(v):>9} {self.unit}" for v in values)


class Bench:
    def __init__(self, args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self.args = args
        self.stack = stack
        self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.servers: dict[bool, Server] = {}
        self.shared_flags = [
            f"--connections={args.connections}",
            f"--duration={args.seconds}s",
            "--warmup=200ms",
        ]

    def run(self, program: str, *flags: str) -> str:
        command = [self.args.programs / program, *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=RUN_TIMEOUT)
        if done.returncode != 0:
            last_lines = (done.stdout + done.stderr).strip().splitlines()[-2:]
            raise RowError(" | ".join([f"{program} {ending(done.returncode)}", *last_lines]))
        return done.stdout

    def run_for_json(self, program: str, *flags: str) -> tuple[Any, str]:
        """The program's report, and what it printed."""
        path = self.scratch / "result.json"
        output = self.run(program, *flags, f"--json={path}")
        return json.loads(path.read_text()), output

    def server(self, batching: bool) -> Server:
        """Starts one on first use."""
        if batching not in self.servers:
            address_file = self.scratch / f"address-{batching}"
            log = self.scratch / f"log-{batching}"
            command = [
                self.args.programs / "qmm-server",
                f"--backend={self.args.backend}",
                f"--batching={batching}".lower(),
                f"--address_file={address_file}",
                "--listen=127.0.0.1:0",
                "--allow_shared_memory",
                *self.args.server_flag,
            ]
            with log.open("w") as output:
                process = subprocess.Popen(command, stdout=output, stderr=output)
            self.stack.enter_context(process)
            self.stack.callback(process.kill)
            server = Server(process, log)
            deadline = time.monotonic() + START_TIMEOUT
            while not address_file.exists():
                server.check_running()
                if time.monotonic() > deadline:
                    raise server.failure("did not start")
                time.sleep(0.02)
            server.address = address_file.read_text().split()[0].removeprefix("grpc=")
            self.servers[batching] = server
        return self.servers[batching]

    def qmm(self, callers: int, transport: str, *load: str, batching: bool = True) -> Reading:
        """`load` is qmm-loadgen's flags for what the callers send."""
        server = self.server(batching)
        flags = [f"--server={server.address}", f"--concurrency={callers}"]
        flags += [f"--transport={transport}", *self.shared_flags, *load, *self.args.loadgen_flag]
        try:
            report, _ = self.run_for_json("qmm-loadgen", *flags)
        finally:
            server.check_running()  # its end would be the cause of any failure of the client's
        [point] = report["points"]
        if point["misplaced"]:
            raise RowError(" | ".join(point["remarks"]))
        return Reading.parse(point)

    def echo(self, request: int, reply: int, callers: int, streamed: bool, polled: bool) -> Reading:
        command = [
            self.args.programs / "qmm-echo",
            f"--bytes={reply}",
            f"--polled={polled}".lower(),
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            assert server.stdout is not None
            address = server.stdout.readline().decode().strip()
            if not address:
                raise RowError(f"qmm-echo {ending(server.wait())}")
            flags = [f"--server={address}", f"--bytes={request}", f"--concurrency={callers}"]
            flags += [f"--streamed={streamed}".lower(), *self.shared_flags]
            return Reading.parse(json.loads(self.run("qmm-echo", *flags)))

    def alternate(self, *sides: Side, rounds: int | None = None) -> list[list[Reading]]:
        """Each side's rounds."""
        readings = [[side() for side in sides] for _ in range(rounds or self.args.rounds)]
        return [list(side) for side in zip(*readings, strict=True)]

    def compare(self, *sides: Side) -> list[Reading]:
        return [Reading.median(rounds) for rounds in self.alternate(*sides)]

    def beside_echo(self, m: int, callers: int, transport: str) -> list[Side]:
        """qmm and both echoes."""
        echo = functools.partial(self.echo, 2 * m * K, 2 * m * N, callers, transport != "unary")
        return [
            lambda: self.qmm(callers, transport, f"--shape={m}x{N}x{K}"),
            lambda: echo(polled=False),
            lambda: echo(polled=True),
        ]

    def kernel_micros(self, m: int) -> float:
        """Quantizing `m` rows of BF16 and multiplying them, through the plugin ABI."""
        flags = [f"--backend={self.args.backend}", "--peers=false", "--format=fp8_row"]
        report, output = self.run_for_json("qmm-bench", *flags, f"--shape={m}x{K},{m}x{N}x{K}")
        for line in output.splitlines():
            if line.startswith("# without"):  # the host's clock would count launches as kernel time
                raise RowError(f"the kernels cannot be timed on the GPU {line.removeprefix('# ')}")
        return float(sum(row["shapes"][0]["own"]["cost"] for row in report["rows"]))

    def latency(self, m: int, allowance: float | None) -> Row:
        rounds = self.alternate(*self.beside_echo(m, 1, "unary"))
        ours, floor, polled = map(Reading.median, rounds)
        gaps = [own.p50 - echo.p50 for own, echo, _ in zip(*rounds, strict=True)]
        note = f"rounds at floor {min(gaps):+.0f} to {max(gaps):+.0f} us"
        note += f", polled {polled.p50:.0f} us, execute {ours.execute:.0f} us"
        return Row(
            floor.p50, None if allowance is None else floor.p50 + allowance, ours.p50, "us", note
        )

    def channel(self, shape: str, target: float | None, memory: str = "auto") -> Row:
        """A caller's whole round trip. Only its blocking calls take the channel."""
        call = functools.partial(self.qmm, 1, memory, f"--shape={shape}")
        ours, stream = self.compare(lambda: call("--blocking"), call)
        note = f"p99 {figure(ours.p99)} us, and {figure(stream.p99)} us on a stream"
        return Row(stream.p50, target, ours.p50, "us", f"{note}; execute {figure(ours.execute)} us")

    def device_latency(self) -> Row:
        kernels = self.kernel_micros(4096)
        row = self.channel(f"4096x{N}x{K}", kernels + 50, "device")
        return dataclasses.replace(row, note=f"{row.note}, kernels {kernels:.0f} us")

    def channel_overhead(self) -> Row:
        """What a blocking call takes beyond its kernels, with tensors in shared memory.

        A CPU's kernels vary by more than the rest of the call takes, so each call's own execute
        time is taken off. A GPU's execute time includes launches and copies, so there the kernels
        are timed apart.
        """
        cpu = self.args.backend == "cpu"
        kernels = 0 if cpu else self.kernel_micros(1)

        def beyond(each: Reading) -> tuple[float, float]:
            if cpu:
                return each.overhead_p50, each.overhead_p99
            return each.p50 - kernels, each.p99 - kernels

        flags = (f"--shape=1x{N}x{K}", "--blocking")
        sides = [functools.partial(self.qmm, 1, by, *flags) for by in ("channel", "auto", "stream")]
        readings = self.compare(*sides)
        ours, private, stream = map(beyond, readings)
        note = f"p99 {figure(ours[1])} us, and {figure(stream[1])} us on a stream"
        note += f"; private tensors {figure(private[0])} us, p99 {figure(private[1])} us"
        note += f"; kernels {figure(kernels or readings[0].execute)} us"
        return Row(stream[0], 5 if cpu else 25, ours[0], "us", note)

    def call_rate(self, transport: str) -> Row:
        ours, floor, polled = self.compare(*self.beside_echo(1, 64, transport))
        note = f"{ours.throughput / floor.throughput:.2f}x, polled {polled.throughput:.0f} /s"
        note += f", mean batch {ours.batch:.1f}"
        return Row(floor.throughput, 0.75 * floor.throughput, ours.throughput, "/s", note)

    def device_throughput(self) -> Row:
        [ours] = self.compare(lambda: self.qmm(4, "device", f"--shape=4096x{N}x{K}"))
        peak = 1e6 / self.kernel_micros(4096)
        return Row(peak, 0.85 * peak, ours.throughput, "/s", f"{ours.throughput / peak:.0%}")

    def batching(self) -> Row:
        off, on = self.compare(
            lambda: self.qmm(32, "auto", "--shape=1x4096x4096", batching=False),
            lambda: self.qmm(32, "auto", "--shape=1x4096x4096"),
        )
        note = f"{on.throughput / off.throughput:.2f}x, mean batch {on.batch:.1f}"
        if self.args.backend != "cpu":  # a GPU keeps up with the socket, so it has no target
            return Row(off.throughput, None, on.throughput, "/s", note)
        note += " (needs > 2)"
        return Row(off.throughput, 1.5 * off.throughput, on.throughput, "/s", note, on.batch > 2)

    def model_batching(self, *load: str) -> tuple[Reading, Reading, str]:
        """Four blocking callers of a preset, with batching off and on, and a note on the two.

        Uploading a model takes seconds, and so do a few passes through it, so the rounds are a
        quarter as many and ten times as long.
        """
        load += ("--blocking", f"--duration={10 * self.args.seconds}s", "--warmup=1s")
        sides = [functools.partial(self.qmm, 4, "auto", *load, batching=on) for on in (False, True)]
        off, on = map(Reading.median, self.alternate(*sides, rounds=-(-self.args.rounds // 4)))
        return off, on, f"{on.throughput / off.throughput:.2f}x, mean batch {on.batch:.2f}"

    def walk(self) -> Row:
        preset = f"--preset={self.args.model}-decode"
        off, on, note = self.model_batching(preset, "--layers=24", "--stagger")
        if self.args.backend != "cpu":
            return Row(off.throughput, None, on.throughput, "/s", note)
        note += " (needs 2.5)"
        return Row(off.throughput, 1.5 * off.throughput, on.throughput, "/s", note, on.batch >= 2.5)

    def experts(self) -> Row:
        off, on, note = self.model_batching("--preset=qwen3-30b-decode:32", "--layers=1")
        target = 2 * off.throughput if self.args.backend == "cpu" else None
        return Row(off.throughput, target, on.throughput, "/s", note)

    def cases(self) -> Iterator[tuple[str, Callable[[], Row]]]:
        yield "M=1, 1 client, unary", lambda: self.latency(1, 80)
        yield "M=1, 64 clients, unary", lambda: self.call_rate("unary")
        yield "M=1, 64 clients, streamed", lambda: self.call_rate("stream")
        yield "M=256, inline", lambda: self.latency(256, None)
        yield "channel, tiny call", lambda: self.channel(TINY, None)
        yield "channel, M=1, less the kernels", self.channel_overhead
        yield "channel, M=256, shared memory", lambda: self.channel(f"256x{N}x{K}", 250, "shm")
        yield "channel, M=4096, device memory", self.device_latency
        yield "M=4096, device memory, 4 clients", self.device_throughput
        yield "batching on against off, 32 clients", self.batching
        yield "batching, 4 clients walk 24 layers", self.walk
        yield "batching, 4 clients of experts", self.experts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seconds", type=float, default=0.2, help="measured time of a round")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--rows", default="", help="run only the rows that contain this text")
    parser.add_argument("--model", default="smollm2-135m", help="whose layers the clients walk")
    parser.add_argument("--connections", type=int, default=4, help="of each client")
    parser.add_argument("--server_flag", action="append", default=[], help="passed to qmm-server")
    parser.add_argument("--loadgen_flag", action="append", default=[], help="and to qmm-loadgen")
    parser.add_argument("--programs", type=Path, default=Path(__file__).absolute().parent)
    parser.add_argument("--json", type=Path, help="a file that gets the rows too")
    parser.add_argument("--strict", action="store_true", help="fail unless every target is met")
    args = parser.parse_args()
    if not args.seconds > 0 or args.rounds < 1:
        parser.error("--seconds and --rounds must be positive")
    return args


def main() -> int:
    args = parse_arguments()
    results: list[dict[str, Any]] = []
    print(f"{'case':36}{'floor':>12}{'target':>12}{'measured':>12}  verdict")
    with contextlib.ExitStack() as stack:
        for case, measure in Bench(args, stack).cases():
            if args.rows not in case:
                continue
            if args.backend == "cpu" and "device" in case:
                print(f"{case:72}  skipped  the cpu back end has no device memory")
                continue
            try:
                row = measure()
            except (RowError, OSError, subprocess.TimeoutExpired) as error:
                results.append({"case": case, "verdict": "failed", "note": str(error)})
                figures = ""
            else:
                results.append({"case": case, "verdict": row.verdict, **dataclasses.asdict(row)})
                figures = row.figures
            result = results[-1]
            print(f"{case:36}{figures:36}  {result['verdict']:8} {result['note']}", flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1) + "\n")
    if not results:
        sys.exit(f"--rows={args.rows}: no row that this back end can run contains this text")
    unacceptable = {"failed", "missed"} if args.strict else {"failed"}
    return int(any(result["verdict"] in unacceptable for result in results))


if __name__ == "__main__":
    sys.exit(main())
