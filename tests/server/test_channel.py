"""The server's end of a channel: its answers, its kept plans, and clients that misuse it."""

import os
import random
import signal
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
import wire
from channel_client import (
    FAILED,
    HEADER_BYTES,
    SIZE,
    SLOT_BYTES,
    SUCCEEDED,
    TENSORS,
    WATCHED,
    Channel,
    serialized,
)
from harness import F32, HOLD, Region, fails, ones, product, sums, wait_until

X = np.random.default_rng(3).standard_normal((20, 48)).astype(F32)


@pytest.fixture
def channel(client):
    opened = Channel(client)
    yield opened
    opened.close()


@pytest.fixture
def own(start):
    """A server that the test may change."""
    return start("--allow_shared_memory").with_ones()


def shared_product(region, value, at=TENSORS, **fields):
    a = {"dense": region.tensor(at, np.full((1, 16), value, F32))}
    return product(value, a=a, output=region.slice(at + 256, 16), **fields)


def sums_in(region, answer):
    assert answer.WhichOneof("result") == "scaled_gemm", answer
    return set(np.frombuffer(region.get(answer.scaled_gemm.output.values), F32))


def refused(answer, code, text):
    assert answer.error.code == grpc.StatusCode[code].value[0], answer
    assert text in answer.error.message


def test_a_repeated_request_sees_new_inputs_and_is_counted(server, channel):
    names = ["qmm_channel_calls_total", 'qmm_requests_total{code="OK",rpc="ScaledGemm"}']
    before = server.metrics()
    for value in (1, 2, 3):
        answer = channel.run(scaled_gemm=shared_product(channel, value))
        assert sums_in(channel, answer) == {16 * value}
        assert answer.scaled_gemm.stats.batch_requests == 1
    assert [server.metrics()[name] - before[name] for name in names] == [3, 3]


@pytest.mark.parametrize("layout", [1, 2])
def test_quantize_gives_the_bits_and_statistics_of_an_rpc_every_time(client, channel, layout):
    request = {"options": wire.options("NVFP4"), "scale_layout": layout}
    outputs = {
        "output": channel.slice(TENSORS + 4096, 1000),
        "scales_output": channel.slice(TENSORS + 8192, 1000),
    }
    for x in (np.where(X > 2, np.inf, X), 3 * X):
        want = client.call("Quantize", input=wire.tensor(x), **request)
        sliced = request | outputs | {"input": channel.tensor(TENSORS, x)}
        got = channel.run(quantize=sliced).quantize
        assert channel.get(got.quantized.codes) == want.quantized.codes.data
        assert channel.get(got.quantized.scales) == want.quantized.scales.data
        assert (got.amax, got.non_finite_count) == (want.amax, want.non_finite_count)
        assert got.quantized.global_scale == want.quantized.global_scale


def test_an_empty_tensor_needs_no_slice(channel):
    answer = channel.run(scaled_gemm=product(1, rows=0))
    assert answer.scaled_gemm.output.shape == [0, 4]


def test_a_kept_plan_never_outlives_its_weights_or_regions(own):
    channel, other = Channel(own.client), Region(own.client, "HOST")
    request = shared_product(other, 1, at=0)
    assert sums_in(other, channel.run(scaled_gemm=request)) == {16}
    twos = {"dense": wire.tensor(np.full((4, 16), 2, F32)), "quantize": wire.options("FP8_ROW")}
    own.client.call("PutWeights", {"name": "ones", "weights": twos, "replace": True})
    assert list(sums_in(other, channel.run(scaled_gemm=request))) == [pytest.approx(32)]
    own.client.call("DeleteWeights", name="ones")
    refused(channel.run(scaled_gemm=request), "NOT_FOUND", "ones")
    own.client.put("ones", ones(4, 16))
    assert sums_in(other, channel.run(scaled_gemm=request)) == {16}

    other.call.cancel()
    own.wait_for("qmm_region_bytes", SIZE)  # with no further call to notice it
    refused(channel.run(scaled_gemm=request), "NOT_FOUND", ".region")


def test_more_requests_than_plans_are_kept_for(channel):
    outputs = [channel.slice(TENSORS + 1024 + 16 * i, 16) for i in range(64)]
    products = [{"b": {"weights": "ones"}, "output_dtype": 1, "output": at} for at in outputs]
    for tag in range(300):  # about 90 KB each
        a = shared_product(channel, tag % 100)["a"]
        answer = channel.run(tag=tag, multi_gemm={"shared_a": a, "products": products})
        last = channel.get(answer.multi_gemm.outputs[63].values)
        assert answer.tag == tag and set(np.frombuffer(last, F32)) == {16 * (tag % 100)}


def test_channels_and_rpcs_share_a_batch(own):
    first, second = Channel(own.client), Channel(own.client)
    held = own.hold()
    first.post(serialized(scaled_gemm=shared_product(first, 1)))
    first.post(serialized(scaled_gemm=shared_product(first, 2, at=TENSORS + 512)), slot=1)
    second.post(serialized(scaled_gemm=shared_product(second, 3)))
    rpc = own.client.start(product(4))
    own.wait_for("qmm_queue_depth", 4)
    own.release()
    got = [sums_in(c, c.answer(slot)) for c, slot in ((first, 0), (first, 1), (second, 0))]
    assert got == [{16}, {32}, {48}] and sums(held.result()) == {16000}
    assert rpc.result().stats.batch_requests == 4


def test_a_waiting_call_ends_at_its_deadline_or_when_cancelled(own):
    channel = Channel(own.client)
    own.hold()
    request = serialized(scaled_gemm=shared_product(channel, 1))
    channel.post(request, timeout_micros=1000)
    refused(channel.answer(), "DEADLINE_EXCEEDED", "deadline")
    channel.post(request, timeout_micros=2**64 - 1)
    own.wait_for("qmm_queue_depth", 1)
    channel.cancel()
    refused(channel.answer(), "CANCELLED", "cancelled")
    channel.post(request)
    own.release()
    assert sums_in(channel, channel.answer()) == {16}


def test_a_shed_call_gets_a_hint(start):
    server = start("--allow_shared_memory", "--max_queued_calls=1").with_ones()
    channel = Channel(server.client)
    held, waiting = server.hold(), server.client.start(product(1))
    server.wait_for("qmm_queue_depth", 1)
    answer = channel.run(scaled_gemm=shared_product(channel, 1))
    refused(answer, "RESOURCE_EXHAUSTED", "--max_queued_calls")
    assert answer.error.retry_after_millis > 0
    server.release()
    assert sums(held.result()) == {16000} and sums(waiting.result()) == {16}


def test_a_watching_server_needs_no_ring_and_says_when_it_stops(start):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("a server polls only if it has a core to spare")
    server = start("--allow_shared_memory", "--spin=1s").with_ones()
    channel = Channel(server.client)
    assert sums_in(channel, channel.run(scaled_gemm=shared_product(channel, 1))) == {16}
    unrung = 0
    for value in range(2, 12):
        channel.post(serialized(scaled_gemm=shared_product(channel, value)), ring=False)
        if channel.words[WATCHED]:
            unrung += 1
        else:
            channel.ring()
        assert sums_in(channel, channel.answer()) == {16 * value}
    assert unrung > 0
    wait_until(lambda: not channel.words[WATCHED])


def test_a_gpu_caller_never_rings_and_is_released_only_by_success(own):
    for _ in range(2):  # the server stops polling in between
        channel = Channel(own.client, gpu_caller=True)
        assert channel.info.gpu_caller
        for value in (1, 2):
            time.sleep(0.05)  # by when no worker watches
            request = shared_product(channel, value)
            assert channel.run_as_gpu(scaled_gemm=request) == (SUCCEEDED, value)
            assert sums_in(channel, channel.answer()) == {16 * value}
        roomy = request | {"output": channel.slice(TENSORS + 256, 32)}
        assert channel.run_as_gpu(scaled_gemm=roomy) == (FAILED, 2)
        refused(channel.answer(), "INVALID_ARGUMENT", "output.size: expected exactly 16 bytes")
        channel.close()
        own.wait_for("qmm_channels", 0)
    fails("INVALID_ARGUMENT", "channel_slots", Channel, own.client, slots=0, gpu_caller=True)


def test_no_thread_polls_for_idle_channels(own):
    channels = [Channel(own.client) for _ in range(4)]
    for channel in channels:
        assert sums_in(channel, channel.run(scaled_gemm=shared_product(channel, 1))) == {16}

    def running_threads():
        tasks = Path(f"/proc/{own.process.pid}/task").glob("*/stat")
        return sum(task.read_text().rpartition(")")[2].split()[0] == "R" for task in tasks)

    wait_until(lambda: not any(channel.words[WATCHED] for channel in channels))
    wait_until(lambda: running_threads() == 0)


def test_a_closed_channel_frees_its_waiting_calls_and_memory(own):
    channel = Channel(own.client)
    own.hold()
    channel.post(serialized(scaled_gemm=shared_product(channel, 1)))
    own.wait_for("qmm_queue_depth", 1)
    assert own.metrics()["qmm_channels"] == 1
    channel.close()
    for metric in ("qmm_queue_depth", "qmm_channels", "qmm_region_bytes"):
        own.wait_for(metric, 0)


def test_a_drain_answers_running_calls_before_it_ends_the_channel(start):
    server = start("--allow_shared_memory", "--shutdown_grace=0s").with_ones()
    channel = Channel(server.client)
    channel.post(serialized(scaled_gemm=shared_product(channel, HOLD)))
    server.wait_until_held()
    server.process.send_signal(signal.SIGTERM)

    def is_refused():
        channel.post(serialized(), slot=1)
        return "shutting down" in channel.answer(slot=1).error.message

    wait_until(is_refused)
    time.sleep(0.3)
    assert not channel.call.done()
    server.release()
    assert sums_in(channel, channel.answer()) == {16000}
    assert server.process.wait(60) == 0 and "--drain_timeout" not in server.log()


def test_a_bad_request_is_refused_with_its_cause(channel):
    sliced = shared_product(channel, 1)
    inline_output = {key: value for key, value in sliced.items() if key != "output"}
    refused(channel.run(scaled_gemm=inline_output), "INVALID_ARGUMENT", "output: expected a slice")
    inline_input = sliced | {"a": product(1)["a"]}
    refused(channel.run(scaled_gemm=inline_input), "INVALID_ARGUMENT", "a.dense")
    refused(channel.run(), "INVALID_ARGUMENT", "one of the compute calls")
    for request, text in ((b"\xff", "not a valid"), (bytes(8193), "at most 8192")):
        channel.post(request)
        refused(channel.answer(), "INVALID_ARGUMENT", text)
    channel.put(SIZE - 8, (5).to_bytes(4, "little"))
    for offset in (SIZE - 8, SIZE - 3, SIZE, 2**32 - 1):
        channel.post_offset(offset)
        refused(channel.answer(), "INVALID_ARGUMENT", "outside the channel")
    many = {"shared_a": product(1, rows=0)["a"], "products": [{"b": {"weights": "ones"}}] * 700}
    refused(channel.run(multi_gemm=many), "RESOURCE_EXHAUSTED", "a channel's slot holds")
    assert sums_in(channel, channel.run(scaled_gemm=sliced)) == {16}


def test_channels_are_checked_and_limited(start):
    assert start().client.call("GetServerInfo").max_channel_slots == 0
    server = start("--allow_shared_memory")
    client = server.client
    assert client.call("GetServerInfo").max_channel_slots == 64
    fails("INVALID_ARGUMENT", "at most 64", Channel, client, slots=65)
    fails("INVALID_ARGUMENT", "HOST", Channel, client, kind="DEVICE")
    fails("INVALID_ARGUMENT", "size", Channel, client, size=HEADER_BYTES + 2 * SLOT_BYTES)
    request = {"kind": "REGION_KIND_HOST", "size": 1 << 15, "channel_slots": 1}
    calls = [client.stub("OpenRegion")(request) for _ in range(256)]
    assert [next(call).channel_slots for call in calls] == [1] * 256
    fails("RESOURCE_EXHAUSTED", "256 channels", Channel, client)
    for call in calls:
        call.cancel()
    server.wait_for("qmm_region_bytes", 0)


@pytest.mark.parametrize("gpu_caller", [False, True])
def test_a_client_that_scribbles_on_its_channel_harms_only_itself(own, gpu_caller):
    vandal, honest = Channel(own.client, slots=8, gpu_caller=gpu_caller), Channel(own.client)
    valid = serialized(scaled_gemm=shared_product(vandal, 1))
    rng = random.Random(int(os.environ.get("QMM_FUZZ_SEED", "1")))
    for round_ in range(int(os.environ.get("QMM_FUZZ_RUNS", "100"))):
        honest.post(serialized(scaled_gemm=shared_product(honest, round_ % 100)))
        for _ in range(50):
            request = bytearray(valid)
            for _ in range(rng.randrange(3)):
                request[rng.randrange(len(request))] = rng.randrange(256)
            vandal.post(bytes(request), rng.randrange(8), rng.getrandbits(rng.choice([0, 8, 64])))
            control = rng.choice([0, HEADER_BYTES + rng.randrange(8) * SLOT_BYTES])
            vandal.put(control + rng.randrange(320), rng.randbytes(rng.choice([1, 4, 64])))
        assert sums_in(honest, honest.answer()) == {16 * (round_ % 100)}
    assert own.metrics()["qmm_channel_calls_total"] > 200
    vandal.close()
    own.wait_for("qmm_channels", 1)
