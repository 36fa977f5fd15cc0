"""Follows docs/plugins.md from an installed qmm to answers over gRPC.

usage: install_test.py CMAKE BUILD_DIR [CMAKE_SETTING...]
PYTHONPATH must hold tests/contract and tests/server.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import oracle
import wire
from server_process import ServerProcess

ROOT = Path(__file__).resolve().parents[2]
CMAKE, BUILD_DIR, *CMAKE_SETTINGS = sys.argv[1:]
WIDTH, HIDDEN = 96, 200

rng = np.random.default_rng(7)
WEIGHTS = {
    name: (rng.standard_normal(shape) / np.sqrt(shape[1])).astype(np.float32)
    for name, shape in {
        "gate": (HIDDEN, WIDTH),
        "up": (HIDDEN, WIDTH),
        "down": (WIDTH, HIDDEN),
    }.items()
}


def attempt(*command):
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, timeout=500, check=False)


def run(*command):
    result = attempt(*command)
    assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def swiglu(x, weights_format):
    def layer(values, name):
        return oracle.gemm(values, oracle.quantize(WEIGHTS[name], weights_format))[0]

    gate = layer(x, "gate")
    return layer(gate / (1 + np.exp(-gate)) * layer(x, "up"), "down")


def relative_error(got, wanted):
    assert got.shape == wanted.shape
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


class InstalledQmm(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        # Moving the prefix shows that nothing in it names the place where it was installed.
        run(CMAKE, "--install", BUILD_DIR, "--prefix", cls.folder / "staged")
        cls.prefix = (cls.folder / "staged").rename(cls.folder / "my prefix")
        cls.bin = cls.prefix / "bin"

        plugins = cls.build("docs/examples/plugin", "-DCMAKE_DISABLE_FIND_PACKAGE_gRPC=ON")
        cls.consumer = cls.build("tests/plugin/consumer") / "consumer"
        paths = f"{plugins}/libexample.so:{plugins}/libswiglu.so"
        cls.enterClassContext(mock.patch.dict(os.environ, QMM_PLUGIN_PATHS=paths))

    @classmethod
    def build(cls, project, *settings):
        source = shutil.copytree(ROOT / project, cls.folder / Path(project).name)
        build = source / "build"
        run(
            CMAKE,
            "-S",
            source,
            "-B",
            build,
            f"-Dqmm_ROOT={cls.prefix}",
            *CMAKE_SETTINGS,
            *settings,
        )
        run(CMAKE, "--build", build)
        return build

    def serve(self, weights_format, *flags):
        server = self.enterContext(ServerProcess(str(self.bin / "qmm-server"), *flags))
        client = wire.Client(server.address)
        self.addCleanup(client.channel.close)
        for name, values in WEIGHTS.items():
            client.put(name, values, weights_format)
        return server.address, client

    def test_the_example_back_end_answers(self):
        _, client = self.serve("FP8_ROW", "--backend=example", "--plugin_arg=example.streams=2")
        self.assertEqual(client.call("GetServerInfo").backend, "example")
        x = rng.standard_normal((5, WIDTH)).astype(oracle.BF16)
        codes = oracle.quantize(x, "FP8_ROW")
        self.assertEqual(client.quantize(x, "FP8_ROW").quantized.codes.data, codes.codes.tobytes())
        wanted = oracle.gemm(codes, oracle.quantize(WEIGHTS["up"], "FP8_ROW"))[0]
        self.assertLess(relative_error(client.gemm(x, "up", "FP8_ROW"), wanted), 1e-5)
        nvfp4 = {"input": wire.tensor(x), "options": wire.options("NVFP4")}
        self.assertEqual(client.refusal("Quantize", **nvfp4), "UNIMPLEMENTED")

    # Both bounds allow for the few hidden values that round to another BF16 than in float64.
    def test_swiglu_through_the_command_line_on_a_built_in_back_end(self):
        address, _ = self.serve("NVFP4", "--backend=cpu")
        x = rng.standard_normal((2, 3, WIDTH)).astype(np.float32)
        x_file, y_file = self.folder / "x.npy", self.folder / "y.npy"
        np.save(x_file, x)
        names = [f"--arg={name}={name}" for name in WEIGHTS]
        qmm = [self.bin / "qmm", f"--server={address}"]
        run(*qmm, "op", "swiglu", x_file, f"--output={y_file}", *names)
        wanted = swiglu(x.reshape(-1, WIDTH), "NVFP4").reshape(x.shape)
        self.assertLess(relative_error(np.load(y_file), wanted), 1e-3)

    def test_swiglu_through_the_cpp_client_on_the_example_back_end(self):
        address, _ = self.serve("FP8_ROW", "--backend=example")
        plugins, operations, values = run(self.consumer, address, WIDTH).splitlines()
        self.assertEqual(plugins.split(), ["example-1.0", "swiglu-1.0"])
        self.assertEqual(operations.split(), ["swiglu"])
        wanted = swiglu(np.arange(1, WIDTH + 1, dtype=np.float32)[None], "FP8_ROW")[0]
        self.assertLess(relative_error(np.array(values.split(), float), wanted), 1e-3)

    def test_a_load_failure_stops_the_server(self):
        missing = self.folder / "libabsent.so"
        result = attempt(self.bin / "qmm-server", "--listen=127.0.0.1:0", f"--plugins={missing}")
        self.assertNotEqual(result.returncode, 0)
        self.assertRegex(result.stdout + result.stderr, "libabsent.so: .*No such file or directory")

    def test_the_example_conforms(self):
        report = run(self.bin / "qmm-conformance", "--backend=example")
        self.assertIn("OK ] Gemm.ExactOnIntegers/bf16_x_fp8_row", report)
        self.assertIn("SKIPPED ] Quantize.ShapesAndTypes/nvfp4", report)

    def test_the_example_can_be_timed(self):
        results = self.folder / "bench.json"
        flags = [
            "--backend=example",
            "--shape=2x64x128",
            "--rounds=1",
            f"--json={results}",
        ]
        self.assertIn("2x64x128", run(self.bin / "qmm-bench", *flags))
        self.assertEqual(json.loads(results.read_text())["backend"], "example")


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
