"""--max_transport_bytes, which bounds the requests that are still arriving."""

import contextlib
import math
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import SERVING, TIMEOUT, connect, health, product, wait_until

QUANTIZE = "/qmm.v1.QuantizedMatmul/Quantize"
STREAM_CALLS = "/qmm.v1.QuantizedMatmul/StreamCalls"
PUT_WEIGHTS = "/qmm.v1.QuantizedMatmul/PutWeights"
LARGE_REQUEST = bytes(15 << 20)


@pytest.fixture
def tight(start):
    return start("--max_transport_bytes=32MiB", "--max_request_bytes=16MiB").with_ones()


def wait_until_it_serves(server):
    def serves():
        assert server.process.poll() is None, "the server died"
        return server.client.refusal("ScaledGemm", **product(1)) == "OK"

    wait_until(serves)


@contextlib.contextmanager
def stalling_route(address, limit):
    """An address that leads to `address`, but carries only `limit` bytes of each client's."""
    host, port = address.split(":")
    listener, ends = socket.create_server(("127.0.0.1", 0)), []

    def carry(source, sink, left):
        with contextlib.suppress(OSError):
            while left > 0 and (data := source.recv(1 << 16)):
                sink.sendall(data)
                left -= len(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection((host, port))
                ends.extend((near, far))
                pool.submit(carry, near, far, limit)
                pool.submit(carry, far, near, math.inf)

    with ThreadPoolExecutor(64) as pool:
        accepting = pool.submit(accept)
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            accepting.result()
            for end in (listener, *ends):
                with end, contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)


def open_call(channel, requests):
    """A call that the server has before its request is sent."""
    assert health(channel) == SERVING
    call = channel.stream_unary(QUANTIZE).future(iter(requests.get, None))
    assert health(channel) == SERVING  # follows the call's headers on the connection
    return call


def test_requests_that_never_finish_arriving_are_reset_until_the_rest_fit(tight):
    with stalling_route(tight.address, 8 << 20) as address:
        # All are open first: near the limit, newer gRPC would refuse the later ones' connections.
        senders = [(connect(address), queue.SimpleQueue()) for _ in range(16)]
        calls = [open_call(channel, requests) for channel, requests in senders]
        for _, requests in senders:
            requests.put(LARGE_REQUEST)
            requests.put(None)
        wait_until(lambda: sum(not call.done() for call in calls) * 8 <= 32)
        assert {call.code().name for call in calls if call.done()} == {"RESOURCE_EXHAUSTED"}
    wait_until_it_serves(tight)


def test_bursts_far_past_the_limit_end_every_call_and_leave_the_server_serving(tight):
    refusals = set()
    for path in [QUANTIZE, STREAM_CALLS, PUT_WEIGHTS] * 10:
        with contextlib.ExitStack() as stack:
            channels = [stack.enter_context(connect(tight.address)) for _ in range(4)]
            calls = [c.unary_unary(path).future(LARGE_REQUEST, TIMEOUT) for c in channels * 8]
            refusals.update(call.code().name for call in calls)
    at_the_limit = refusals - {"INVALID_ARGUMENT"}  # which a request that arrives whole gets
    assert at_the_limit and at_the_limit <= {"RESOURCE_EXHAUSTED", "UNAVAILABLE", "CANCELLED"}
    wait_until_it_serves(tight)
