"""Limits, shedding, cancellation, and clients that stall."""

import queue
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import wire
from harness import (
    F32,
    HOLD,
    TIMEOUT,
    Client,
    connect,
    fails,
    ones,
    product,
    pushback,
    sums,
    wait_until,
)


def test_what_can_never_fit_is_refused_without_a_retry_hint(start):
    limits = ("request", "64KiB"), ("reply", "4KiB"), ("queued", "32KiB")
    limits += ("resident", "1KiB"), ("upload", "2KiB")
    server = start(*(f"--max_{name}_bytes={size}" for name, size in limits)).with_ones()
    client = server.client
    fails("RESOURCE_EXHAUSTED", "", client.call, "ScaledGemm", **product(1, rows=1024))
    for flag, call, *arguments in [
        ("--max_reply_bytes", client.gemm, np.ones((257, 16), F32), "ones"),
        ("--max_queued_bytes", client.gemm, np.ones((1, 7000), F32), ones(1, 7000)),
        ("--max_resident_bytes", client.put, "w", ones(64, 16)),
        ("--max_upload_bytes", client.put, "w", np.ones((32, 16), F32), "FP8_ROW"),
    ]:
        assert pushback(fails("RESOURCE_EXHAUSTED", flag, call, *arguments)) == -1
    assert sums(client.call("ScaledGemm", **product(1, rows=256))) == {16}


def test_thin_weights_count_at_their_padded_size(start):
    client = start("--backend=cpu", "--max_resident_bytes=1MiB", "--max_queued_bytes=3MiB").client
    thin = ones(1, 1 << 15)
    fails("RESOURCE_EXHAUSTED", "2097152 bytes", client.put, "w", thin)
    request = {"shared_a": wire.operand(thin), "products": [{"b": wire.operand(thin)}] * 2}
    fails("RESOURCE_EXHAUSTED", "products[1].b", client.call, "MultiGemm", **request)


@pytest.mark.parametrize("per_message", [1, 50])
def test_one_stream_leaves_staging_memory_to_others(start, per_message):
    server = start("--max_queued_bytes=16MiB").with_ones()
    server.client.put("wide", ones(1024, 16))
    held, stream = server.hold(), server.client.stream()
    request = product(1, rows=64, weights="wide")
    calls = [{"tag": tag, "scaled_gemm": request} for tag in range(100)]  # 25 MiB of replies
    for first in range(0, 100, per_message):
        stream.requests.put({"calls": calls[first : first + per_message]})
    wait_until(lambda: server.metrics()["qmm_queued_bytes"] >= 3 << 20)
    other = server.client.start(product(1, rows=128, weights="wide"))
    assert sums(other.result()) == {16} and server.metrics()["qmm_queued_bytes"] < 8 << 20
    server.release()
    codes = [answer.error.code for answer in stream.finish().values()]
    assert codes == [0] * 100 and held.result()


def test_a_full_queue_sheds_with_a_retry_hint(start):
    server = start("--max_queued_calls=2", "--max_queued_bytes=8KiB").with_ones()
    client = server.client
    calls = [server.hold(), client.start(product(1, rows=64))]
    server.wait_for("qmm_queue_depth", 1)
    error = fails("RESOURCE_EXHAUSTED", "--max_queued_bytes", client.start(product(1, 64)).result)
    assert pushback(error) > 0
    calls.append(client.start(product(1)))
    server.wait_for("qmm_queue_depth", 2)
    stream = client.stream()
    stream.send(1, scaled_gemm=product(1))
    assert stream.finish()[1].error.retry_after_millis > 0
    server.release()
    assert [sums(call.result()) for call in calls] == [{16000}, {16}, {16}]
    shed = [server.metrics()[f'qmm_shed_total{{reason="{why}"}}'] for why in ("bytes", "calls")]
    assert shed == [1, 1]


def test_thousands_of_calls_that_arrive_together_are_answered_or_shed(start):
    server = start("--backend=cpu", "--spin=0").with_ones()
    clients = [Client(connect(server.address)) for _ in range(32)]
    stubs, request = [client.stub("ScaledGemm") for client in clients], product(1)
    assert all(stub(request) for stub in stubs)
    server.process.send_signal(signal.SIGSTOP)  # as a container's CPU quota would
    calls = [stub.future(request, TIMEOUT) for stub in stubs * 250]
    server.process.send_signal(signal.SIGCONT)
    for error in filter(None, (call.exception() for call in calls)):
        assert error.code().name == "RESOURCE_EXHAUSTED" and pushback(error) > 0


def test_cancelled_and_expired_calls_leave_the_queue_unlaunched(start):
    server = start().with_ones()
    held = server.hold()
    cancelled = server.client.start(product(1))
    server.wait_for("qmm_queue_depth", 1)
    cancelled.cancel()
    stream = server.client.stream()
    stream.send(1, scaled_gemm=product(1), timeout_micros=1000)
    assert stream.finish()[1].error.code == grpc.StatusCode.DEADLINE_EXCEEDED.value[0]
    server.wait_for("qmm_queue_depth", 0)
    server.release()
    held.result()
    assert server.metrics()["qmm_batch_rows_count"] == 1


def test_a_stream_is_not_read_beyond_its_limit(start):
    server = start("--max_stream_calls=4").with_ones()
    stream = server.client.stream()
    held = server.hold()
    for tag in range(50):
        stream.send(tag, scaled_gemm=product(tag))
    server.wait_for("qmm_queue_depth", 4)
    server.release()
    answers = stream.finish()
    assert len(answers) == 50 and held.result()
    assert max(answer.scaled_gemm.stats.batch_requests for answer in answers.values()) == 4


def test_a_connection_has_no_more_calls_than_its_limit(start):
    server = start("--max_connection_calls=3").with_ones()
    calls = [server.hold(), *(server.client.start(product(1)) for _ in range(10))]
    wait_until(lambda: server.metrics()["qmm_queue_depth"] >= 2)
    other = Client(connect(server.address))
    calls.append(other.start(product(1)))
    wait_until(lambda: server.metrics()["qmm_queue_depth"] >= 3)
    assert server.metrics()["qmm_queue_depth"] == 3
    server.release()
    # Newer gRPC refuses a call that takes the place of one that it has not finished freeing.
    codes = [call.code().name for call in calls]
    assert codes.count("OK") >= 4 and set(codes) <= {"OK", "UNAVAILABLE"}


@pytest.mark.parametrize("stall_timeout", ["1h", "500ms"])
def test_unread_replies_count_until_the_client_leaves_or_is_cut_off(start, stall_timeout):
    server = start("--backend=cpu", f"--stall_timeout={stall_timeout}", "--max_queued_bytes=64MiB")
    wide = wire.operand(ones(4096, 16))
    stalled = Client(connect(server.address, options=[("grpc.http2.bdp_probe", 0)])).stream()
    for tag in range(100):  # 400 MiB of replies
        stalled.send(tag, scaled_gemm=product(1, rows=256, b=wide))
    wait_until(lambda: server.metrics()['qmm_requests_total{code="OK",rpc="ScaledGemm"}'] > 0)
    if stall_timeout == "1h":
        wait_until(lambda: server.metrics()["qmm_queued_bytes"] >= 16 << 20)
        stalled.responses.cancel()
    server.wait_for("qmm_queued_bytes", 0)
    assert server.metrics()["qmm_staging_pool_bytes"] <= 96 << 20
    fails("CANCELLED", "", stalled.finish)


def test_abandoned_and_stalled_uploads_change_nothing(start):
    server = start("--stall_timeout=2s").with_ones()
    whole = {"name": "ones", "replace": True, "weights": wire.operand(ones(8, 16))}
    for cancel in (True, False):
        messages = queue.SimpleQueue()
        messages.put(whole)
        upload = server.client.stub("PutWeights").future(iter(messages.get, None))
        wait_until(lambda upload=upload: server.metrics()["qmm_upload_bytes"] > 0 or upload.done())
        if cancel:
            upload.cancel()
        else:
            fails("CANCELLED", "", upload.result)
        server.wait_for("qmm_upload_bytes", 0)
        messages.put(None)
    assert server.client.call("ListWeights").weights[0].shape == [4, 16]


def test_a_call_keeps_the_weights_that_it_found(start):
    server = start().with_ones()
    calls = [server.hold(), server.client.start(product(1))]
    server.wait_for("qmm_queue_depth", 1)
    server.client.put("ones", np.full((4, 16), 2, F32), "MXFP4")
    calls.append(server.client.start(product(1)))
    server.wait_for("qmm_queue_depth", 2)
    server.client.call("DeleteWeights", name="ones")
    server.release()
    assert [sums(call.result()) for call in calls] == [{16 * (HOLD - 1)}, {16}, {32}]


def test_cancellation_races_completion(start):
    server = start("--spin=0").with_ones()
    stub, requests = server.client.stub("ScaledGemm"), [product(value) for value in range(64)]
    latencies = []

    def call(index, timeout=None):
        began = time.monotonic()
        try:
            assert sums(stub(requests[index % 64], timeout=timeout)) == {16 * (index % 64)}
        except grpc.RpcError as error:
            assert error.code().name in ("DEADLINE_EXCEEDED", "CANCELLED", "RESOURCE_EXHAUSTED")
            return False
        latencies.append(time.monotonic() - began)
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(200)))
        timeouts = statistics.median(latencies) * np.geomspace(0.05, 20, 100)
        survived = list(pool.map(call, range(10_000), np.tile(timeouts, 100)))
    assert any(survived)
    server.wait_for("qmm_queued_bytes", 0)
    assert server.metrics()["qmm_queue_depth"] == 0
