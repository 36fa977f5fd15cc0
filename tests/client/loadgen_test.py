"""qmm-loadgen as users run it. The arguments are the programs' folder and the mock back end."""

import csv
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "server"))
from server_process import ServerProcess

PROGRAMS, MOCK_BACKEND, MOCK_DRIVER = map(Path, sys.argv[1:4])
BRIEF = ["--warmup=0", "--duration=300ms", "--shape=3x24x80"]


def serve(*flags):
    return ServerProcess(PROGRAMS / "qmm-server", "--backend=cpu", "--allow_shared_memory", *flags)


def serve_mock(*flags):
    return serve(f"--plugins={MOCK_BACKEND}", "--backend=mock", *flags)


class LoadgenTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.report = self.folder / "report.json"

    def start(self, address, *flags, **environment):
        command = [PROGRAMS / "qmm-loadgen", f"--server={address}", f"--json={self.report}"]
        libraries = f"{MOCK_DRIVER.parent}:{os.environ.get('LD_LIBRARY_PATH', MOCK_DRIVER.parent)}"
        process = subprocess.Popen(
            [*command, *BRIEF, *flags],
            env={**os.environ, "LD_LIBRARY_PATH": libraries, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def finish(self, process, status=0):
        self.output = process.communicate(timeout=300)[0]
        self.assertEqual(process.returncode, status, self.output)
        return json.loads(self.report.read_text()) if status != 2 else None

    def load(self, server, *flags, status=0, **environment):
        return self.finish(self.start(server.address, *flags, **environment), status)

    def await_metric(self, server, name, condition):
        deadline = time.monotonic() + 120
        while not condition(server.metrics()[name]):
            self.assertLess(time.monotonic(), deadline, name)
            time.sleep(0.01)

    def test_a_soak_mix_is_right_and_leaves_nothing_behind(self):
        with serve_mock() as server:
            process = self.start(
                server.address,
                "--rpc=gemm,quantize",
                "--format=all",
                "--transport=auto,unary,stream,shm,device,channel",
                "--shape=1x24x80@4,131x17x263",
                "--cancel_fraction=0.2",
                "--churn_interval=20ms",
                "--concurrency=8",
                "--verify_budget=0.5",
                "--duration=10m",
            )
            self.await_metric(server, "qmm_batch_rows_count", lambda batches: batches > 1500)
            process.send_signal(signal.SIGINT)
            [point] = self.finish(process)["points"]
            self.assertEqual(server.metrics()["qmm_resident_weights"], 0)
        self.assertEqual(len(point["operations"]), 6 * 2 * (16 + 8))
        for count in ("requests", "verified", "cancelled", "churns"):
            self.assertGreater(point[count], 0, count)

    def test_a_preset_is_a_chain_of_four_calls_a_layer(self):
        with serve() as server:
            flags = ["--shape=", "--preset=SmolLM2-135M-decode:2", "--layers=3", "--format=MXFP4"]
            [point] = self.load(server, *flags, "--transport=shm", "--verify_budget=1")["points"]
        self.assertEqual(point["calls"], 12 * point["requests"])
        self.assertEqual(point["batch"]["mean_rows"] % 2, 0)
        self.assertIn("3 of its 30 blocks", self.output)

    def test_the_channel_carries_more_callers_than_it_has_slots(self):
        for blocking in ("--blocking=false", "--blocking"):
            with serve() as server:
                flags = ["--transport=channel", "--concurrency=40", blocking]
                [point] = self.load(server, *flags)["points"]
                self.assertEqual(server.metrics()["qmm_channel_calls_total"], point["calls"])
                self.assertEqual(point["verified"], point["calls"])

    def test_staggered_callers_begin_in_the_middle_of_the_chain(self):
        flags = ["--shape=", "--preset=smollm2-135m-decode", "--layers=3", "--concurrency=3"]
        with serve() as server:
            for blocking in ("--blocking=false", "--blocking"):
                [point] = self.load(server, *flags, "--stagger", blocking)["points"]
                self.assertEqual(point["calls"], 12 * point["requests"] + 8 + 4)
                self.assertGreater(point["overhead_us"]["p50"], 0)

    def test_layers_of_experts_are_right_on_every_transport(self):
        flags = ["--rpc=feed_forward", "--shape=1x48x96,70x40x64", "--format=all", "--experts=6"]
        flags += ["--transport=unary,stream,shm,device,channel", "--verify_budget=1"]
        flags += ["--duration=1s"]
        with serve_mock() as server:
            [point] = self.load(server, *flags, "--concurrency=4")["points"]
            self.assertEqual(server.metrics()["qmm_resident_weights"], 0)
        self.assertGreater(point["verified"], 0)
        self.assertIn("feed_forward 1x48x96 top 2 of 6", point["operations"][0]["name"])

    def test_the_presets_of_experts_have_their_models_sizes(self):
        with serve("--max_resident_bytes=16MiB") as server:
            for model, size in [("qwen3-30b", 128 * 768 * 2048), ("gpt-oss-20b", 32 * 2880 * 2880)]:
                flags = ["--shape=", f"--preset={model}-decode", "--layers=1"]
                failure = self.load(server, *flags, status=1)["failure"]
                self.assertIn(f"the weights would take {3 * size} bytes", failure)

    def test_all_layers_are_the_whole_model(self):
        flags = ["--shape=", "--layers=all", "--format=bf16:mxfp4", "--verify_budget=1"]
        flags += ["--duration=2s"]
        head, attention = 49155 * 1024, 2 * (1024 + 512) * 1024
        with serve() as server:
            [point] = self.load(server, *flags, "--preset=granite-1b-decode")["points"]
        self.assertEqual(point["calls"], (3 * 24 + 1) * point["requests"])
        self.assertIn("granite-1b-decode is 1 token through the whole model", self.output)
        self.assertGreater(point["verified"], 0)
        with serve("--max_resident_bytes=16MiB") as server:
            for phase, size in [("decode", head), ("prefill", 0)]:
                report = self.load(server, *flags, f"--preset=granite-1b-{phase}", status=1)
                size += 24 * (attention + 32 * 3 * 512 * 1024)
                self.assertIn(f"the weights would take {size // 2} bytes", report["failure"])

    def test_reports_keep_the_released_fields(self):
        table = self.folder / "report.csv"
        with serve() as server:
            report = self.load(server, f"--csv={table}")

        def fields(value, path):
            items = value.items() if isinstance(value, dict) else []
            if isinstance(value, list) and value:
                yield from fields(value[0], path)
            for key, inner in items:
                yield f"{path}.{key}"
                yield from fields(inner, f"{path}.{key}")

        released = Path(__file__).with_name("loadgen_fields.txt").read_text().split()
        self.assertLessEqual(
            {name for name in released if name.startswith(".")}, set(fields(report, ""))
        )
        columns = [name for name in released if not name.startswith(".")]
        self.assertEqual(table.read_text().splitlines()[0].split(",")[: len(columns)], columns)

    def test_a_full_disk_keeps_the_earlier_report_and_fails_the_run(self):
        def fill_the_disk():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))

        self.report.write_text("earlier")
        with serve() as server, open("/dev/full", "w") as full:
            command = [PROGRAMS / "qmm-loadgen", f"--server={server.address}", *BRIEF]
            to_file = [*command, f"--json={self.report}"]
            cut = subprocess.run(to_file, preexec_fn=fill_the_disk, capture_output=True)
            unprinted = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
        self.assertEqual((cut.returncode, unprinted.returncode), (1, 1))
        self.assertIn("standard output", unprinted.stderr)
        self.assertEqual([path.read_text() for path in self.folder.iterdir()], ["earlier"])

    def test_ctrl_c_ends_a_run_whose_server_is_frozen(self):
        with serve() as server:
            process = self.start(
                server.address, "--duration=10m", "--timeout=1h", "--max_attempts=999"
            )
            self.await_metric(server, "qmm_batch_rows_count", lambda batches: batches > 10)
            server.process.send_signal(signal.SIGSTOP)
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=120)
        self.assertTrue(json.loads(self.report.read_text())["interrupted"])

    def test_help_and_version(self):
        program = PROGRAMS / "qmm-loadgen"
        usage = subprocess.check_output([program, "--help"], text=True)
        self.assertIn("--concurrency", usage)
        self.assertNotIn(".cc", usage)
        self.assertRegex(
            subprocess.check_output([program, "--version"], text=True), r"^qmm-loadgen 0\."
        )

    def test_reports_agree_and_keep_the_servers_text_as_text(self):
        table, page = self.folder / "a b.csv", self.folder / "<i>.html"
        with serve_mock() as server:
            report = self.load(server, "--concurrency=1..3", f"--csv={table}", f"--html={page}")
        rows = list(csv.DictReader(table.read_text().splitlines()))
        self.assertEqual([row["concurrency"] for row in rows], ["1", "2", "3"])
        for row, point in zip(rows, report["points"], strict=True):
            self.assertEqual(float(row["latency_us_p99"]), point["latency_us"]["p99"])
        html = page.read_text()
        self.assertIn("<svg", html)
        self.assertIn("&lt;b&gt;a mock", html)
        for unwanted in ("<b>a mock", "<i>.html", "<script", "http:", "nan,", "inf,"):
            self.assertNotIn(unwanted, html)

    def test_wrong_answers_fail_the_run(self):
        with serve_mock("--plugin_arg=mock.spoil_every=1") as server:
            for flag in (
                "--rpc=gemm",
                "--rpc=quantize",
                "--rpc=feed_forward",
                "--transport=device",
            ):
                report = self.load(server, flag, status=1)
                self.assertGreater(report["points"][0]["wrong"], 0)
                self.assertIn("WRONG", self.output)

    def test_answers_that_nothing_checks_get_a_warning(self):
        chain = ["--shape=", "--preset=smollm2-135m-decode", "--layers=1"]
        with serve_mock() as server:
            for flags, warned in [([], False), (["--transport=device"], True), (chain, True)]:
                self.load(server, "--verify_budget=0", *flags)
                self.assertEqual("nothing checks" in self.output, warned, flags)

    def test_answers_that_do_not_fit_in_shared_memory_get_a_warning(self):
        with serve("--max_region_bytes=2MiB") as server:
            for shape, fits in [("4x256x16", True), ("64x32768x16", False)]:
                [point] = self.load(server, "--transport=shm", f"--shape={shape}")["points"]
                self.assertEqual(point["misplaced"], 0 if fits else point["calls"])
                self.assertEqual("--max_region_bytes" in self.output, not fits)

    def test_errors_are_counted_by_code_and_fail_the_run(self):
        with serve("--max_reply_bytes=1KiB") as server:
            table = self.folder / "report.csv"
            [point] = self.load(server, "--shape=30x24x80", f"--csv={table}", status=1)["points"]
            self.assertEqual(point["errors_by_code"], {"RESOURCE_EXHAUSTED": point["errors"]})
            [row] = csv.DictReader(table.read_text().splitlines())
            self.assertEqual(row["errors_by_code"], f"RESOURCE_EXHAUSTED:{point['errors']}")
            mix = ["--shape=30x24x80,1x2x80", "--rate=200", "--tolerate=Resource_Exhausted"]
            [point] = self.load(server, *mix, "--duration=1s")["points"]
            self.assertGreater(point["errors"], 0)
        self.assertFalse(self.load(server, "--max_attempts=1", status=1)["passed"])
        self.assertIn("UNAVAILABLE", self.output)

    def test_a_point_with_no_answers_shows_no_latency(self):
        page = self.folder / "report.html"
        with serve("--max_reply_bytes=1KiB") as server:
            flags = ["--shape=30x24x80", "--concurrency=1,2", "--progress=on", f"--html={page}"]
            self.load(server, *flags, status=1)
        for text in (self.output, page.read_text()):
            self.assertIn("no request succeeded", text)
            self.assertNotRegex(text, r"[ >]0 us")

    def test_an_open_loop_counts_the_wait_to_send_and_warns(self):
        with serve("--batch_delay=100ms") as server:
            report = self.load(server, "--rate=1000", "--max_in_flight=1", "--duration=1s")
        [point] = report["points"]
        self.assertFalse(point["rate_held"])
        self.assertIn("could not hold the rate", self.output)
        self.assertGreater(point["latency_us"]["max"], 800e3)

    def test_a_search_fails_if_no_rate_is_fast_enough(self):
        with serve() as server:
            flags = ["--max_p99=1us", "--rate=800", "--arrival=poisson", "--duration=50ms"]
            report = self.load(server, *flags, status=1)
        self.assertIsNone(report["search"]["rate"])
        self.assertFalse(report["interrupted"])
        self.assertEqual([point["rate"] for point in report["points"][:3]], [800, 400, 200])

    def test_a_search_reports_the_highest_rate_that_held(self):
        with serve("--batch_delay=20ms") as server:
            report = self.load(server, "--max_p99=1m", "--rate=40", "--max_in_flight=1")
        # One call at a time can be sent at most 50 times a second, and a short run adds a little.
        self.assertLess(report["search"]["rate"], 60)
        self.assertIn(report["search"]["rate"], [point["rate"] for point in report["points"]])

    def test_an_interrupted_search_gives_a_lower_bound_and_its_page_leads_with_it(self):
        page = self.folder / "report.html"
        with serve() as server:
            flags = ["--max_p99=1m", "--rate=0.001", "--duration=2s", f"--html={page}"]
            process = self.start(server.address, *flags)
            # Each rate this low sends one call, so the first rate has held by the second call.
            self.await_metric(server, "qmm_batch_rows_count", lambda batches: batches > 2)
            process.send_signal(signal.SIGINT)
            report = self.finish(process)
        rate = report["search"]["rate"]
        self.assertTrue(report["interrupted"])
        for text in (self.output, page.read_text()):
            self.assertIn("was interrupted", text)
        self.assertIn(f"is at least {rate:g} requests/s", self.output)
        self.assertIn(f"requests/s, {rate:g}/s offered", page.read_text())

    def test_an_interrupted_upload_stops_and_leaves_nothing_behind(self):
        with serve() as server:
            process = self.start(server.address, "--preset=smollm2-135m-decode", "--layers=128")
            self.await_metric(server, "qmm_resident_weights", lambda count: count > 0)
            process.send_signal(signal.SIGINT)
            self.assertIn("interrupted while uploading", self.finish(process, 1)["failure"])
            self.assertEqual(server.metrics()["qmm_resident_weights"], 0)

    def test_a_closed_pipe_loses_no_report_and_leaves_nothing_behind(self):
        with serve() as server:
            process = self.start(server.address)
            process.stdout.close()
            self.assertEqual(process.wait(timeout=300), 0)
            self.assertEqual(server.metrics()["qmm_resident_weights"], 0)
        self.assertTrue(json.loads(self.report.read_text())["passed"])

    def test_a_killed_client_frees_its_regions_and_its_channel(self):
        with serve_mock() as server:
            process = self.start(server.address, "--transport=shm,device,channel", "--duration=10m")
            self.await_metric(server, "qmm_batch_rows_count", lambda batches: batches > 100)
            self.assertGreater(server.metrics()["qmm_region_bytes"], 0)
            self.await_metric(server, "qmm_channels", lambda channels: channels == 1)
            process.kill()
            self.await_metric(server, "qmm_channels", lambda channels: channels == 0)
            self.await_metric(server, "qmm_region_bytes", lambda size: size == 0)
            self.load(server, "--transport=shm,device")

    def test_mutual_tls_and_tokens(self):
        certificate, key, token = (self.folder / name for name in ("crt", "key", "token"))
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        names = ["-subj", "/CN=qmm.test", "-addext", "subjectAltName=DNS:qmm.test"]
        files = ["-out", certificate, "-keyout", key]
        subprocess.run([*request.split(), *names, *files], check=True, capture_output=True)
        token.write_text("secret\n")
        identity = [f"--tls_cert={certificate}", f"--tls_key={key}"]
        trust = [f"--tls_ca={certificate}", "--tls_server_name=qmm.test", "--max_attempts=1"]
        with serve(
            *identity, f"--tls_client_ca={certificate}", f"--write_token_file={token}"
        ) as server:
            token.write_bytes(b"\xef\xbb\xbfsecret\r\n")
            every_route = "--transport=unary,stream,shm"
            self.load(server, *identity, *trust, f"--token_file={token}", every_route)
            self.load(server, *identity, *trust, QMM_TOKEN="secret")
            self.load(server, *identity, *trust, QMM_TOKEN="wrong", status=1)
            self.assertIn("UNAUTHENTICATED", self.output)
            self.load(server, *trust, QMM_TOKEN="secret", status=1)

    def test_loopback_ignores_a_proxy(self):
        with serve() as server, serve() as not_a_proxy:
            self.load(server, grpc_proxy=f"http://{not_a_proxy.address}", no_proxy="")

    def test_impossible_workloads_are_refused_before_they_are_made(self):
        with serve() as server:
            for flag, cause in [
                ("--shape=1x1000000000x1000000000", "the weights would take"),
                ("--shape=1000000000x1x100000", "an input would take"),
                ("--format=nvfp4:fp8_row", "does not multiply nvfp4:fp8_row"),
                ("--transport=device", "device"),
            ]:
                self.assertIn(cause, self.load(server, flag, status=1)["failure"])

    def test_weights_that_fit_only_one_by_one_are_refused_before_any_upload(self):
        with serve("--max_resident_bytes=16MiB") as server:
            report = self.load(server, "--preset=smollm2-135m-decode", "--layers=30", status=1)
            self.assertEqual(server.metrics()["qmm_batch_rows_count"], 0)
        self.assertRegex(report["failure"], "the weights would take .* --max_resident_bytes")

    def test_bad_flags_are_named(self):
        with serve() as server:
            for flags in [
                "--shape=1x0x4",
                "--shape=4x4",
                "--shape=1x2x3@nan",
                "--shape=1x2x99999999999",
                "--preset=llama3-8b",
                "--format=int8",
                "--format=bf16",
                "--rpc=",
                "--transport=pigeon",
                "--concurrency=0",
                "--concurrency=1.5",
                "--concurrency=8..2",
                "--rate=-1",
                "--rate=5 --concurrency=2",
                "--arrival=poisson",
                "--blocking=true --rate=5",
                "--blocking=true --concurrency=2000",
                "--duration=0",
                "--duration=inf",
                "--cancel_fraction=1",
                "--tolerate=ok",
                "--tls_ca=/missing",
                "--tls_ca=",
                "--token_file=",
                "--experts=4",
                "--experts=5000 --rpc=feed_forward",
                "--top_k=5 --experts=4 --rpc=feed_forward",
                "--top_k=65 --experts=100 --rpc=feed_forward",
                "--top_k=4 --rpc=feed_forward",
                "--token_file=/dev/null",
                "--concurency=4",
                "--duration=10",
                "--max_p99=5",
                "--layers=many",
                "--layers=257",
                "--seed=-1",
                "--tls=perhaps",
                "--warmup",
            ]:
                self.load(server, *flags.split(), status=2)
                self.assertIn(flags.split("=")[0], self.output)
            self.load(server, f"--html={self.folder}/missing/report.html", status=2)
            self.assertIn("cannot write", self.output)
            (self.folder / "link").symlink_to(self.report)
            for same in (self.report, f"{self.folder}/./{self.report.name}", self.folder / "link"):
                self.load(server, f"--csv={same}", status=2)
                self.assertIn("a file of their own", self.output)
            self.load(server, "--csv=/dev/stdout", "--html=/dev/stdout", status=2)
            self.assertIn("a file of their own", self.output)

    def test_flags_take_each_of_abseils_forms(self):
        flags = self.folder / "flags"
        flags.write_text("--shape=2x8x16\n")
        with serve() as server:
            report = self.load(server, "-concurrency", "3", "--notls", f"--flagfile={flags}")
        [point] = report["points"]
        self.assertEqual(point["concurrency"], 3)
        self.assertIn("2x8x16", point["operations"][0]["name"])


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *sys.argv[4:]])
