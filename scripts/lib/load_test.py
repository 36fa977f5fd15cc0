"""What scripts/soak and scripts/overload share: a server on loopback, watched under load."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests/server"))

from server_process import ServerProcess  # noqa: E402

MEMORY = "process_resident_memory_bytes"
MIB = 1 << 20
Metrics = dict[str, float]
Point = dict[str, Any]  # one of the "points" in qmm-loadgen's JSON


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        description=description, epilog="Other flags go to qmm-loadgen.", allow_abbrev=False
    )
    flags.add_argument("--build", type=Path, default=ROOT / "build", help="or an install prefix")
    flags.add_argument("--backend", default="auto")
    flags.add_argument(
        "--server_flag", action="append", default=[], help="such as --server_flag=--streams=2"
    )
    return flags


class Testbed:
    def __init__(self, programs: Path, server: ServerProcess) -> None:
        self._programs = programs
        self.server = server

    def load(self, *flags: str) -> tuple[list[Point], list[Metrics]]:
        """Runs qmm-loadgen. Returns its points, and the server's metrics at each half second."""
        samples = []
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.json")
            command = [f"{self._programs}/qmm-loadgen", *flags, f"--json={report}"]
            with subprocess.Popen([*command, f"--server={self.server.address}"]) as loadgen:
                while loadgen.returncode is None:
                    with contextlib.suppress(OSError):  # the load fails if the server has died
                        samples.append(self.server.metrics())
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        loadgen.wait(0.5)
            if loadgen.returncode != 0:
                sys.exit("FAILED: qmm-loadgen did not pass")
            return json.loads(report.read_text())["points"], samples


@contextlib.contextmanager
def testbed(args: argparse.Namespace) -> Iterator[Testbed]:
    programs = args.build / "bin"
    for name in ("qmm-server", "qmm-loadgen"):
        if not (programs / name).exists():
            sys.exit(f"{programs} has no {name}: build it first, or give --build")
    flags = [f"--backend={args.backend}", "--allow_shared_memory", *args.server_flag]
    with ServerProcess(programs / "qmm-server", *flags) as server:
        yield Testbed(programs, server)


def judge(findings: list[tuple[bool, str]]) -> int:
    """Prints each finding, and returns an exit status."""
    print()
    for good, text in findings:
        print("ok    " if good else "FAILED", text)
    return 0 if all(good for good, _ in findings) else 1
