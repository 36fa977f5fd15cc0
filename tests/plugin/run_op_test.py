"""Holds RunOp to the server's limits, deadlines and metrics.

usage: run_op_test.py SERVER PLUGIN_DIR DESCRIPTORS
PYTHONPATH must hold tests/contract and tests/server.
"""

import os
import sys
import tempfile
import time
import unittest
from pathlib import Path

import grpc
import numpy as np
import wire
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from server_process import ServerProcess

SERVER, PLUGIN_DIR, DESCRIPTORS = sys.argv[1:]
# The contract's own descriptor has no RunOp.
POOL = descriptor_pool.DescriptorPool()
POOL.Add(descriptor_pb2.FileDescriptorSet.FromString(Path(DESCRIPTORS).read_bytes()).file[0])
wire.SERVICE = POOL.FindServiceByName(wire.SERVICE.full_name)

X = np.random.default_rng(7).standard_normal((8, 8)).astype(np.float32)
SWIGLU = {
    "name": "swiglu",
    "inputs": [wire.tensor(X)],
    "arguments": dict.fromkeys(("gate", "up", "down"), "w"),
}


def probe(**arguments):
    return {"name": "probe", "arguments": {key: str(value) for key, value in arguments.items()}}


class RunOp(unittest.TestCase):
    def setUp(self):
        plugins = ":".join(f"{PLUGIN_DIR}/lib{name}.so" for name in ("example", "swiglu", "probe"))
        limits = ["--max_reply_bytes=1MiB", "--max_request_bytes=1MiB", "--max_queued_bytes=8MiB"]
        flags = [f"--plugins={plugins}", "--backend=example", "--streams=1", "--max_queued_calls=1"]
        self.server = self.enterContext(ServerProcess(SERVER, *flags, *limits))
        self.client = wire.Client(self.server.address)
        self.addCleanup(self.client.channel.close)
        self.pipe = Path(self.enterContext(tempfile.TemporaryDirectory()), "pipe")
        os.mkfifo(self.pipe)

    def stub(self, rpc, kind):
        method = wire.SERVICE.methods_by_name[rpc]
        request = message_factory.GetMessageClass(method.input_type)
        response = message_factory.GetMessageClass(method.output_type)
        return kind(
            f"/{wire.SERVICE.full_name}/{rpc}",
            lambda fields: request(**fields).SerializeToString(),
            response.FromString,
        )

    def start(self, request):
        return self.stub("RunOp", self.client.channel.unary_unary).future(request, timeout=120)

    def assert_refused(self, request, code, reason):
        call = self.start(request)
        self.assertEqual(call.code(), code)
        self.assertIn(reason, call.details())

    def await_metric(self, name, value):
        deadline = time.monotonic() + 120
        while self.server.metrics().get(name) != value:
            self.assertLess(time.monotonic(), deadline, f"{name} never became {value}")
            time.sleep(0.01)

    def await_count(self, code, count):
        self.await_metric(f'qmm_requests_total{{code="{code}",rpc="RunOp"}}', count)

    def test_outputs_and_scratch_count_against_the_limits(self):
        reply = self.start(probe(elements=1 << 17, scratch=4 << 20)).result()
        np.testing.assert_array_equal(wire.array(reply.outputs[0]), np.zeros(1 << 17))
        cases = [
            (probe(elements=(1 << 18) + 1), "--max_reply_bytes"),
            (probe(elements=1 << 48), "--max_reply_bytes"),
            (probe(elements=2**63 - 1), "2^48 elements"),
            (probe(scratch=(8 << 20) + 1), "--max_queued_bytes"),
            (probe(scratch=1 << 50), "--max_queued_bytes"),
        ]
        for request, reason in cases:
            self.assert_refused(request, grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        self.await_count("OK", 1)
        self.await_count("RESOURCE_EXHAUSTED", len(cases))

    def test_malformed_requests_name_their_fault(self):
        def with_input(**fields):
            return probe() | {"inputs": [wire.tensor(X) | fields]}

        for request, reason in [
            ({}, "name: "),
            (probe(element=1), 'unknown argument "element"'),
            (probe(elements="1\0"), "NUL"),
            (probe(elements=-1), "negative"),
            (probe(scratch=-1), "negative"),
            (with_input(dtype=0), "inputs[0].dtype"),
            (with_input(shape=[]), "inputs[0].shape"),
            (with_input(shape=[2**63, 2]), "inputs[0].shape"),
            (with_input(shape=[8, 9]), "inputs[0].values"),
            (probe() | {"outputs": [{}, {}]}, "outputs: expected none or 1"),
        ]:
            self.assert_refused(request, grpc.StatusCode.INVALID_ARGUMENT, reason)

    def test_a_deadline_stops_a_running_operation(self):
        stub = self.stub("StreamCalls", self.client.channel.stream_stream)
        # On a busy machine, the shorter deadlines pass before the operation starts.
        for timeout in (10**4, 10**5, 10**6, 10**7):
            calls = [{"timeout_micros": timeout, "run_op": probe(endless=1)}]
            (response,) = stub(iter([{"calls": calls}]), timeout=120)
            (answer,) = response.answers
            self.assertEqual(answer.error.code, grpc.StatusCode.DEADLINE_EXCEEDED.value[0])
            if answer.error.message.startswith("probe: "):
                return
        self.fail("the operation never saw its deadline")

    def test_cancelling_stops_a_running_operation(self):
        call = self.start(probe(pipe=self.pipe, endless=1))
        with self.pipe.open("w"):
            call.cancel()
        self.await_count("CANCELLED", 1)
        self.assertEqual(len(self.start(probe()).result().outputs), 1)

    def test_a_queued_operation_takes_a_place_and_keeps_its_weights(self):
        self.client.put("w", X, "FP8_ROW")
        wanted = self.start(SWIGLU).result().outputs
        running = self.start(probe(pipe=self.pipe))
        with self.pipe.open("w"):
            queued = self.start(SWIGLU)
            self.await_metric("qmm_queue_depth", 1)
            self.assert_refused(probe(), grpc.StatusCode.RESOURCE_EXHAUSTED, "--max_queued_calls")
            self.client.call("DeleteWeights", name="w")
        running.result()
        self.assertEqual(queued.result().outputs, wanted)
        self.assert_refused(SWIGLU, grpc.StatusCode.NOT_FOUND, '"w"')


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
