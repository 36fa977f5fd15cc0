"""Calls that a GPU's stream makes, eagerly and in graphs: on a real GPU, or else on stand-ins."""

import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from gpus import RealGpu, StandInGpu

import qmm
import qmm.torch

REAL = torch.cuda.is_available()
LAYER = qmm.FeedForwardLayer(up="up{}", down="down{}", expert_count=2)


@pytest.fixture(params=["real"] if REAL else ["cuda", "hip"])
def gpu(request, monkeypatch):
    gpu = RealGpu() if REAL else StandInGpu(request.param, monkeypatch)
    yield gpu
    gc.collect()
    torch.cuda.synchronize()
    qmm._watchdog.tidy()
    if not REAL:
        gpu.close()


@pytest.fixture(params=["cpu", qmm._gpu.runtime()] if REAL else ["cpu"])
def server(request, start_server):
    return start_server("--allow_shared_memory", f"--backend={request.param}")


@pytest.fixture
def client(gpu, server):
    with qmm.Client(server.address) as client:
        for name in LAYER.names():
            client.put_weights(name, torch.randn(64, 64) / 8, "fp8_row")
        yield client


def random_inputs(rows=3, dtype=torch.bfloat16):
    return torch.randn(rows, 64, dtype=dtype), torch.randint(3, (rows, 2)), torch.rand(rows, 2)


def every_call(client, x, ids, weights):
    y = client.gemm(x, "up0", bias=x[0])
    return [
        y,
        *client.multi_gemm(y, ["up1", "down0"], output_dtype="f32"),
        client.feed_forward(y, LAYER, ids, weights),
        client.fake_quantize(x[:, ::2], "nvfp4"),
    ]


def assert_same(results, expected):
    torch.testing.assert_close([y.cpu() for y in results], expected, rtol=0, atol=0)


def assert_failed(client, y, cause, text):
    with pytest.raises(qmm.Error, match=text) as caught:
        client.synchronize()
    assert (caught.value.code, caught.value.__cause__.code) == (grpc.StatusCode.ABORTED, cause)
    assert y.cpu().isnan().all()
    client.synchronize()  # which has nothing more to report


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_graph_gives_the_bits_of_host_calls_at_every_replay(gpu, client, dtype):
    inputs = [gpu.put(each) for each in random_inputs(dtype=dtype)]
    graph, results = gpu.capture(lambda: every_call(client, *inputs))
    for _ in range(300 if REAL else 3):
        fresh = random_inputs(dtype=dtype)
        for place, values in zip(inputs, fresh, strict=True):
            place.copy_(values)
        graph.replay()
        assert_same(results, every_call(client, *fresh))
    client.synchronize()


def test_blocking_calls_give_the_bits_of_host_calls(gpu, client):
    for mode in (torch.inference_mode, torch.enable_grad, torch.no_grad):
        inputs = random_inputs()
        with mode():
            assert_same(every_call(client, *map(gpu.put, inputs)), every_call(client, *inputs))


def test_submitted_calls_overlap_and_never_wait_on_the_host(gpu, server, client):
    def work(x, ids, weights):
        first, second = client.submit_gemm(x, "up0"), client.submit_multi_gemm(x, ["up1"])
        doubled, (other,) = x * 2, second.wait()
        third = client.submit_feed_forward(first.wait(), LAYER, ids, weights)
        return [third.wait(), other, client.submit_fake_quantize(doubled, "mxfp4").wait()]

    with torch.inference_mode():
        work(*map(gpu.put, random_inputs()))
    x, ids, weights = inputs = random_inputs()
    on_gpu = [gpu.put(each) for each in inputs]
    torch.cuda.synchronize()
    server.process.send_signal(signal.SIGSTOP)
    results = work(*on_gpu)
    server.process.send_signal(signal.SIGCONT)
    y = client.feed_forward(client.gemm(x, "up0"), LAYER, ids, weights)
    assert_same(results, [y, client.gemm(x, "up1"), client.fake_quantize(x * 2, "mxfp4")])


@pytest.mark.skipif(not REAL, reason="needs a GPU")
def test_tensors_stay_on_a_gpu_that_the_server_shares(gpu, server, client):
    x = torch.randn(3, 64)
    on_gpu = gpu.put(x)
    graph, y = gpu.capture(lambda: client.gemm(on_gpu, "up0"))
    graph.replay()
    assert_same([y], [client.gemm(x, "up0")])
    [[slot]] = client._gpu_calls._slots.values()
    assert (slot._tensors.gpu is not None) == (client.server_info().backend == "cuda")


@pytest.fixture
def shared_gpu(gpu, monkeypatch):
    """A stand-in that the server seems to share: its device regions are host ones in disguise."""
    if REAL:
        pytest.skip("needs a stand-in")
    regions = []

    def region(connection, address, device, *arguments):
        opened = qmm._regions.Region(connection, address, None, *arguments)
        if device is not None:
            regions.append(opened.memory)
            handle = opened.memory.ctypes.data.to_bytes(64, "little")
            opened.memory = qmm._gpu.map_exported(handle, opened.size, device)
        return opened

    monkeypatch.setattr(qmm._channel, "Region", region)
    monkeypatch.setattr(qmm._gpu, "may_be_shared", lambda *_: True)
    monkeypatch.setattr(qmm._gpu, "warn_unless_mps", lambda *_: None)
    return gpu


def test_device_memory_is_mapped_in_a_capture_but_never_unmapped_in_one(shared_gpu, server, client):
    gpu, x = shared_gpu, torch.randn(3, 64)
    on_gpu, expected = gpu.put(x), client.gemm(x, "up0")
    with qmm.Client(server.address) as earlier:
        held = [earlier.submit_gemm(on_gpu, "up0")]
        assert_same([held[0].wait()], [expected])
    [stale] = gpu.mapped

    def work():
        held.clear()
        gc.collect()
        return client.gemm(on_gpu, "up0")

    graph, y = gpu.capture(work)
    graph.replay()
    assert_same([y], [expected])
    assert len(gpu.mapped - {stale}) == 1
    del graph
    gc.collect()
    client.close()
    assert not gpu.mapped


def test_tensors_take_the_channel_when_device_memory_has_no_room(shared_gpu, start_server, caplog):
    caplog.set_level("INFO", "qmm")
    server = start_server("--allow_shared_memory", f"--max_region_bytes={6 << 20}")
    with qmm.Client(server.address) as client:
        client.put_weights("w", torch.randn(64, 64), "fp8_row")
        x = torch.randn(3, 64)
        y = client.submit_gemm(shared_gpu.put(x), "w").wait()
        assert_same([y], [client.gemm(x, "w")])
    assert "through host memory" in caplog.text


@pytest.mark.parametrize("rows", [0, 1, 20000])
def test_calls_of_any_size_survive_closing(gpu, client, rows):
    x = torch.randn(rows, 64)
    expected = client.gemm(x, "up0")
    y = client.submit_gemm(gpu.put(x), "up0").wait()
    client.close()
    assert_same([y], [expected])
    assert REAL or not gpu.pinned


def test_calls_in_quick_succession_each_see_their_own_input(gpu, server, client):
    x = torch.randn(1, 64)
    expected, on_gpu = client.gemm(x, "up0"), gpu.put(x)
    count = 1000 if REAL else 20
    results = [
        client.submit_gemm(on_gpu.neg_(), "up0", timeout=60 + i).wait() for i in range(count)
    ]
    assert_same(results, [-expected, expected] * (count // 2))
    assert server.metrics()["qmm_channels"] == 2


def test_a_dropped_client_gives_its_channels_back(gpu, server, client):
    x = torch.randn(1, 64)
    y = qmm.Client(server.address).submit_gemm(gpu.put(x), "up0").wait()
    gc.collect()
    client.synchronize()
    assert_same([y], [client.gemm(x, "up0")])
    wait_until(lambda: server.metrics()["qmm_channels"] == 1)


def test_every_thread_hears_of_a_failure_which_keeps_no_graph_alive(gpu, client):
    x = gpu.put(torch.randn(3, 64))

    def fail():
        graph, y = gpu.capture(lambda: client.gemm(x, "up0"))
        client.delete_weights("up0")
        graph.replay()
        torch.cuda.synchronize()
        with ThreadPoolExecutor() as pool:
            assert pool.submit(client.synchronize).exception().code == grpc.StatusCode.ABORTED
        assert_failed(client, y, grpc.StatusCode.NOT_FOUND, "up0")
        return weakref.ref(graph)

    graph = fail()
    wait_until(lambda: gc.collect() is not None and graph() is None)


def test_a_thread_that_logs_a_result_does_not_hold_up_its_failure(gpu, server, client, caplog):
    x = gpu.put(torch.randn(3, 64))
    graph, y = gpu.capture(lambda: client.gemm(x, "up0"))
    server.process.kill()
    server.process.wait()

    def log_result():
        with caplog.handler.lock:
            graph.replay()
            y.cpu()

    thread = threading.Thread(target=log_result, daemon=True)
    thread.start()
    wait_until(lambda: not thread.is_alive())
    assert_failed(client, y, grpc.StatusCode.UNAVAILABLE, "gave NaN")
    wait_until(lambda: "gave NaN" in caplog.text)


def test_more_kinds_of_call_than_a_slot_has_room_for(gpu, server, client, monkeypatch):
    monkeypatch.setattr(qmm._gpu_slot, "_TENSORS", 26 << 10)
    inputs = [torch.randn(rows, 64) for rows in range(1, 20)] * 2
    results = [client.submit_gemm(gpu.put(x), "up0").wait() for x in inputs]
    assert_same(results, [client.gemm(x, "up0") for x in inputs])
    assert server.metrics()["qmm_channels"] == 2


def test_graphs_replay_side_by_side_and_leave_their_channels_to_later_ones(gpu, server, client):
    def chain(x):
        client.submit_gemm(x, "down0")  # never waited for
        for _ in range(8):
            x = client.gemm(x, "up0")
        client.submit_gemm(x, "down1")
        return x

    for _ in range(3):
        inputs = [torch.randn(2, 64) for _ in range(2)]
        on_gpu = [gpu.put(x) for x in inputs]
        captured = [gpu.capture(lambda x=x: chain(x)) for x in on_gpu]
        for index in range(2):
            with gpu.another_stream():
                for _ in range(5):
                    captured[index][0].replay()
        torch.cuda.synchronize()
        for _ in range(8):
            inputs = [client.gemm(x, "up0") for x in inputs]
        assert_same([y for _, y in captured], inputs)
        del captured
        slots = [slot for owned in client._gpu_calls._slots.values() for slot in owned]
        wait_until(lambda slots=slots: all(slot.is_orphan for slot in slots))
    assert server.metrics()["qmm_channels"] == 3


def test_a_killed_server_gives_nan_and_an_error_and_a_new_one_serves(
    gpu, server, client, start_server, caplog
):
    x = torch.randn(3, 64)
    expected, on_gpu = client.gemm(x, "up0"), gpu.put(x)
    graph, y = gpu.capture(lambda: client.gemm(on_gpu, "up0"))
    graph.replay()
    eager = client.submit_gemm(on_gpu, "up0").wait()
    assert_same([y, eager], [expected] * 2)

    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    graph.replay()
    eager = client.submit_gemm(on_gpu, "up0").wait()
    server.process.kill()
    assert_failed(client, y, grpc.StatusCode.UNAVAILABLE, "channel has closed")
    assert eager.cpu().isnan().all()
    wait_until(lambda: caplog.text.count("gave NaN") == 2)

    server.process.wait()
    start_server(*server.process.args[-3:-1], f"--listen={server.address}")
    assert_same([client.submit_gemm(on_gpu, "up0").wait()], [expected])
    graph.replay()
    assert_failed(client, y, grpc.StatusCode.UNAVAILABLE, "capture its graph again")
    graph, y = gpu.capture(lambda: client.gemm(on_gpu, "up0"))
    graph.replay()
    assert_same([y], [expected])


def test_a_frozen_server_ends_the_wait_at_the_deadline_and_cannot_undo_that(gpu, server, client):
    x = gpu.put(torch.randn(3, 64))
    graph, y = gpu.capture(lambda: client.gemm(x, "up0", timeout=2))
    graph.replay()
    client.synchronize()
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    graph.replay()
    assert_failed(client, y, grpc.StatusCode.DEADLINE_EXCEEDED, "gave NaN")
    server.process.send_signal(signal.SIGCONT)
    graph.replay()
    assert y.cpu().isnan().all()


def test_many_short_calls_are_not_taken_for_one_long_one(gpu, client):
    x = gpu.put(torch.randn(3, 64))
    graph, _ = gpu.capture(lambda: [client.gemm(x, "up0", timeout=2) for _ in range(50)])
    end = time.monotonic() + 3
    while time.monotonic() < end:
        graph.replay()
        client.synchronize()


def test_weights_that_change_under_a_graph_fail_it(gpu, server, client):
    x = gpu.put(torch.randn(3, 64))
    with qmm.Client(server.address) as other:
        other.put_weights("foreign", torch.randn(64, 64), "fp8_row")
        narrowed, y = gpu.capture(lambda: client.gemm(x, "foreign"))
        deleted, z = gpu.capture(lambda: client.gemm(x, "up0"))
        other.put_weights("foreign", torch.randn(32, 64), "fp8_row", replace=True)
        narrowed.replay()
        assert_failed(client, y, grpc.StatusCode.INVALID_ARGUMENT, "expected exactly")
        assert client.submit_gemm(x, "foreign").wait().shape == (3, 32)
        other.delete_weights("up0")
    deleted.replay()
    assert z.cpu().isnan().all()
    with pytest.raises(qmm.Error, match=r"up0.*capture its graph again"):
        client.gemm(x, "up1")


def test_a_call_that_was_shed_is_posted_again(gpu, start_server):
    server = start_server("--allow_shared_memory", "--max_queued_calls=1")
    x, shed = (
        torch.randn(200, 1024),
        'qmm_requests_total{code="RESOURCE_EXHAUSTED",rpc="ScaledGemm"}',
    )
    with qmm.Client(server.address, max_attempts=100) as client:
        client.put_weights("w", torch.randn(1024, 1024), "fp8_row")
        expected, on_gpu = client.gemm(x, "w"), gpu.put(x)

        def burst():
            calls = [client.submit_gemm(on_gpu, "w") for _ in range(6)]
            assert_same([call.wait() for call in calls], [expected] * 6)
            return server.metrics().get(shed, 0) > 0

        wait_until(burst)
        client.synchronize()


def test_mistakes_are_raised_at_once(gpu, server, client):
    x = gpu.put(torch.randn(3, 64))
    with pytest.raises(qmm.Error, match="no weights"):
        client.submit_gemm(x, "missing")
    with pytest.raises(qmm.Error, match="64"):
        client.submit_gemm(x[:, :32], "up0")
    with pytest.raises(TypeError, match="all its tensors on that GPU"):
        client.submit_gemm(x, "up0", bias=torch.randn(64))
    with pytest.raises(TypeError, match=r"does not convert torch\.float64"):
        client.submit_gemm(x.double(), "up0")
    with pytest.raises(TypeError, match="resident weights"):
        client.submit_gemm(x, client.quantize(torch.randn(8, 64), "fp8_row"))
    with pytest.raises(TypeError, match="cannot capture quantize"):
        gpu.capture(lambda: client.quantize(x + 1, "nvfp4"))
    with (
        pytest.raises(qmm.Error, match='transport="unary"'),
        qmm.Client(server.address, transport="unary") as unary,
    ):
        unary.submit_gemm(x, "up0")
    call = client.submit_gemm(x, "up0")
    with gpu.another_stream(), pytest.raises(ValueError, match="that submitted it"):
        call.wait()
    call.wait()
    with pytest.raises(ValueError, match="already"):
        call.wait()


@pytest.mark.skipif(REAL, reason="needs a stand-in for an old runtime")
def test_a_runtime_that_cannot_capture_a_wait_is_refused(gpu, client):
    x, gpu.captures_waits = gpu.put(torch.randn(3, 64)), False
    with pytest.raises(RuntimeError, match="cannot capture a wait"):
        gpu.capture(lambda: client.gemm(x, "up0"))


class Block(torch.nn.Module):
    def __init__(self, rewrites_input):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (torch.nn.Linear(64, 64) for _ in range(3))
        self.mlp = torch.nn.Sequential(
            torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 64)
        )
        self.rewrites_input = rewrites_input

    def forward(self, x):
        x = x + 1
        q, k = self.q_proj(x), self.k_proj(x)
        if self.rewrites_input:
            x.mul_(2)
        v = self.v_proj(x)
        return self.mlp(q * k + v)


@pytest.mark.parametrize(("rewrites_input", "calls"), [(False, 2), (True, 3)])
@torch.no_grad()
def test_a_served_model_in_a_graph(gpu, server, client, rewrites_input, calls):
    model = gpu.put_model(qmm.torch.offload(Block(rewrites_input), client))
    x = gpu.put(torch.zeros(2, 64))
    graph, y = gpu.capture(lambda: model(x))
    fresh = torch.randn(2, 64)
    x.copy_(fresh)
    before = server.metrics()["qmm_channel_calls_total"]
    graph.replay()
    client.synchronize()
    assert server.metrics()["qmm_channel_calls_total"] - before == calls
    assert_same([y], [model(gpu.put(fresh)).cpu()])
