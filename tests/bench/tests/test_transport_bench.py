"""How qmm-transport-bench reports a row that it could not measure."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[1] / "transport/transport_bench.py"
POINT = json.dumps({"points": [{"throughput": 1, "misplaced": 0, "latency_us": {"p50": 1}}]})
# Stand-ins that get a row as far as the next program.
WORKING = {
    "qmm-server": """echo grpc=127.0.0.1:1 >"$0.tmp"; mv "$0.tmp" "${3#*=}"; exec sleep 300""",
    "qmm-loadgen": f"for last; do :; done; echo '{POINT}' >\"${{last#*=}}\"",
}


def bench(*flags):
    command = [sys.executable, SCRIPT, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_rows_that_match_nothing_are_named():
    done = bench("--rows=zzz")
    assert done.returncode == 1
    assert "--rows=zzz" in done.stderr


@pytest.mark.parametrize("program", ["qmm-server", "qmm-loadgen", "qmm-echo"])
@pytest.mark.parametrize(
    ("fault", "ending"), [("kill -9 $$", "was killed by signal 9"), ("exit 3", "exited with 3")]
)
def test_a_program_that_ends_without_a_word_is_named(tmp_path, program, fault, ending):
    for name, body in {**WORKING, program: fault}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    done = bench(f"--programs={tmp_path}", "--rows=1 client")
    assert done.returncode == 1
    assert f"failed   {program} {ending}" in done.stdout
