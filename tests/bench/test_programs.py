"""qmm-bench and scripts/benchmark as users run them. No time is judged."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("QMM_BUILD", ROOT / "build"))
sys.path.insert(0, str(ROOT / "kernels/tools/bench"))

from report import render, results  # noqa: E402


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def bench(*flags, prefix=BUILD):
    return run(prefix / "bin/qmm-bench", "--backend=cpu", "--rounds=1", *flags)


def test_checks_and_times_ragged_shapes_beside_the_peers(tmp_path):
    pairs = "--pair=fp8_tensor,fp8_1x128:fp8_128x128,nvfp4:nvfp4_16x16,bf16:mxfp4"
    done = bench("--shape=3x300x1333", pairs, f"--json={tmp_path}/a.json")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = results.load(tmp_path / "a.json")["rows"]
    assert len(rows) == 4
    for (shape,) in (row["shapes"] for row in rows):
        assert shape["own"]["work"] == 2 * 3 * 300 * 1333
        assert shape["peer_failures"] == []
        assert len(shape["peers"]) == done.stdout.count("# peer ")


def test_checks_and_times_a_layer():
    done = bench("--suite=layers", "--rows=qwen3-30b bf16:mxfp4 M=16 ")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("FLOP/s") == 1


@pytest.mark.parametrize(("flag", "text"), [("--help", "--suite"), ("--version", "qmm-bench ")])
def test_help_and_version_succeed(flag, text):
    done = bench(flag)
    assert done.returncode == 0
    assert text in done.stdout


def test_runs_without_peers_and_says_why(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "lib/qmm/bench").mkdir(parents=True)
    shutil.copy(BUILD / "bin/qmm-bench", tmp_path / "bin")
    shutil.copy(BUILD / "lib/qmm/libqmm_backend_cpu.so", tmp_path / "lib/qmm")
    (tmp_path / "lib/qmm/bench/onednn.so").write_text("not a library")
    done = bench("--shape=1x64x64", prefix=tmp_path)
    assert done.returncode == 0
    assert "# without openblas" in done.stdout
    assert "# without onednn" in done.stdout
    assert "no peer" in done.stdout


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--shape=1x0x4"], "--shape=1x0x4"),
        (["--shape=1x4x4", "--pair=bf16"], "--pair=bf16"),
        (["--shape=4x4", "--format=int4"], "nvfp4"),
        (["--shape=1x4x4", "--pair=nvfp4:fp8_row"], "does not serve"),
        (["--shape=1073741824x1073741824"], "are free"),
        (["--suite=tpu"], "--suite=tpu"),
        (["--rows=nothing"], "--list"),
        (["--rounds=0"], "--rounds"),
        (["--shape=1x4x4", "--json=/no/such/folder"], "cannot write"),
        (["--plugin_arg=cpu.first=1", "--plugin_arg=cpu.threads=1"], "first"),
    ],
)
def test_bad_input_is_named(flags, named):
    done = bench(*flags)
    assert done.returncode == 1
    assert named in done.stdout + done.stderr


def test_the_script_measures_and_publishes(tmp_path):
    script = ROOT / "scripts/benchmark"
    flags = ["--backend=cpu", "--no_torch", "--shape=1x64x64", "--rounds=1"]
    done = run(script, f"--build={BUILD}", f"--out={tmp_path}", *flags)
    assert done.returncode == 0, done.stderr
    page = Path(shutil.copy(ROOT / "docs/benchmarks.md", tmp_path))
    for _ in range(2):
        assert run(script, f"--page={page}", "--publish", tmp_path / "cpu.json").returncode == 0
    table = (tmp_path / "cpu.md").read_text().replace("(cpu.svg)", "(benchmarks-cpu.svg)")
    assert page.read_text().count(table) == 1
    ElementTree.parse(tmp_path / "benchmarks-cpu.svg")


@pytest.mark.parametrize(
    ("micros", "verdict"), [([11.3, 20], "met"), ([11.1, 90], "missed"), ([13, 14], "short")]
)
def test_an_added_peer_is_judged_by_the_same_rule(micros, verdict):
    shape = {"shape": "1x1x1", "own": {"name": "qmm", "cost": 10, "work": 2}}
    row = results.against({"label": "a", "shapes": [shape] * 2}, "g", "peer", micros, 1.4)
    assert row["verdict"] == verdict

    report = {"backend": "x", "device": "<b> & a|b", "rows": [row]}
    assert "<b> & a|b" in "".join(ElementTree.fromstring(render.plot(report)).itertext())
    assert r"\<b\> \& a\|b" in render.table(report, "plot.svg")


def test_the_strongest_peers_make_a_grid_of_pairs_and_heights():
    def raced(label, *micros):
        shapes = [{"shape": "1x1x1", "own": {"name": "qmm", "cost": 10, "work": 1}}] * len(micros)
        return results.against({"label": label, "shapes": shapes}, "peers", "a peer", micros, 1)

    rows = [raced("bf16:nvfp4 M=1", 5, 20), raced("bf16:nvfp4 M=16", 9), raced("a:b M=16", 12)]
    table = render.table({"backend": "x", "device": "y", "rows": rows}, "plot.svg")
    assert table.splitlines()[-2:] == [
        "| bf16:nvfp4 | 1.00 (0.50) | 0.90 (0.90) |",
        "| a:b |  | 1.20 (1.20) |",
    ]


def test_the_python_round_trip_is_timed_on_both_transports():
    flags = [f"--build={BUILD}", "--shape=tiny", "--rounds=1", "--seconds=0"]
    done = run(sys.executable, ROOT / "tests/bench/python_round_trip.py", *flags)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if "NumPy" in line]
    assert [row[2] for row in rows] == ["channel", "unary"]
    assert all(float(row[3]) > float(row[4]) > 0 for row in rows)


def test_walkers_are_timed_with_batching_off_and_on():
    flags = [f"--build={BUILD}", "--layers=2", "--rounds=1", "--seconds=0.05"]
    done = run(sys.executable, ROOT / "tests/bench/walkers.py", *flags)
    assert done.returncode == 0, done.stderr
    assert 1 <= float(done.stdout.rpartition("mean batch")[2]) <= 4
