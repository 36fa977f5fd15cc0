"""How FeedForward finds and checks its layer. The contract's checks cover its arithmetic."""

import hashlib
import time

import numpy as np
import pytest
import wire
from harness import F32, HOLD, Region, fails, ones, sums

EXPERTS = 3
LAYER = {"up": "{}.up", "down": "{}.down", "activation": "ACTIVATION_RELU", "expert_count": EXPERTS}
X, IDS = np.ones((2, 16), F32), np.array([[0, 2], [1, 7]], np.int32)
ROUTING = np.array([[0.5, 0.5], [1, 9]], F32)


def request(**fields):
    routing = {"expert_ids": wire.tensor(IDS), "routing_weights": wire.tensor(ROUTING)}
    return {"input": wire.tensor(X), "layer": LAYER, "output_dtype": 1} | routing | fields


@pytest.fixture
def served(start):
    """Every token that it routes gives 16 * 8."""
    server = start("--allow_shared_memory")
    for expert in range(EXPERTS):
        server.client.put(f"{expert}.up", ones(8, 16))
        server.client.put(f"{expert}.down", ones(4, 8))
    return server


def layer_digest(client):
    digests = {info.name: info.digest for info in client.call("ListWeights").weights}
    names = [f"{expert}.{part}" for expert in range(EXPERTS) for part in ("up", "down")]
    return hashlib.sha256("".join(digests[name] + "\n" for name in names).encode()).hexdigest()


def test_scratch_memory_is_counted_and_does_not_grow_with_the_calls(start):
    server = start("--backend=cpu")
    for expert in range(EXPERTS):
        server.client.put(f"{expert}.up", ones(8, 16))
        server.client.put(f"{expert}.down", ones(4, 8))
    assert server.metrics()["qmm_scratch_bytes"] == 0
    server.client.call("FeedForward", **request())
    first = server.metrics()["qmm_scratch_bytes"]
    for _ in range(8):
        server.client.call("FeedForward", **request())
    assert 0 < first <= server.metrics()["qmm_scratch_bytes"] <= 2 * first  # there are two streams


def test_a_digest_pins_every_matrix_and_a_call_counts_for_each(served):
    client = served.client
    pinned = request(weights_digest=layer_digest(client))
    assert sums(client.call("FeedForward", **pinned)) == {128}
    assert {info.calls for info in client.call("ListWeights").weights} == {1}
    client.put("1.down", np.full((4, 8), 2, F32), "FP8_TENSOR")
    fails("FAILED_PRECONDITION", "weights_digest", client.call, "FeedForward", **pinned)
    renewed = request(weights_digest=layer_digest(client))
    assert sums(client.call("FeedForward", **renewed)) == {128, 256}
    assert served.metrics()['qmm_requests_total{code="OK",rpc="FeedForward"}'] == 2


def test_a_long_call_goes_in_pieces_and_stops_when_it_is_abandoned(served):
    tokens = 3 * 4096 + 5
    x = np.repeat(np.arange(tokens, dtype=F32)[:, None] % 7, 16, axis=1)
    ids, routing = np.arange(tokens)[:, None] % 5, (np.arange(tokens, dtype=F32) % 3)[:, None]
    long = request(
        input=wire.tensor(x), expert_ids=wire.tensor(ids), routing_weights=wire.tensor(routing)
    )
    got = wire.array(served.client.call("FeedForward", **long).output)
    assert np.array_equal(got[:, :1], 128 * x[:, :1] * routing * (ids < EXPERTS))

    stream = served.client.stream()
    held = long | {"input": wire.tensor(np.full_like(x, HOLD))}
    stream.send(1, feed_forward=held, timeout_micros=2_000_000)
    served.wait_until_held()
    time.sleep(2)
    served.release()
    assert stream.finish()[1].error.code == 4


@pytest.mark.parametrize("kind", ["HOST", "DEVICE"])
def test_every_tensor_may_be_in_a_region_and_the_call_on_a_stream(served, kind):
    region, stream = Region(served.client, kind), served.client.stream()
    sliced = request(
        input=region.tensor(0, X),
        expert_ids=region.tensor(1025, IDS.astype(np.int64)),
        routing_weights=region.tensor(2048, ROUTING),
        output=region.slice(4096, 32),
    )
    stream.send(1, feed_forward=sliced)
    output = stream.finish()[1].feed_forward.output
    assert region.get(output.values) == np.full(8, 128, F32).tobytes()


@pytest.mark.parametrize(
    ("name", "weights", "activations", "text"),
    [
        ("2.up", ones(8, 32), None, r'"2.up" is [8, 32], but "0.up" is [8, 16]'),
        ("1.down", ones(4, 8, "FP8_ROW"), None, '"1.down" is for bf16 x fp8_row'),
        ("1.up", ones(8, 16), {"format": 2}, '"1.up" is for fp8_row x fp8_tensor'),
        ("0.down", ones(4, 9), None, '"0.down" has 9 columns'),
        ("0.up", ones(8, 16), {"format": 2, "stochastic_seed": 1}, "stochastically"),
    ],
)
def test_a_matrix_that_does_not_fit_is_named(served, name, weights, activations, text):
    upload = {"name": name, "weights": wire.operand(weights), "activations": activations}
    served.client.call("PutWeights", upload | {"replace": True})
    fails("INVALID_ARGUMENT", text, served.client.call, "FeedForward", **request())


def test_what_does_not_apply_or_is_past_a_limit_is_refused(served):
    many = np.zeros((2, 65), np.int32)
    for field, fields in [
        ("layer.limit", {"layer": LAYER | {"limit": 1}}),
        ("layer.up_offset", {"layer": LAYER | {"up_offset": 1}}),
        ("layer.up", {"layer": LAYER | {"up": "{}.{}"}}),
        ("layer.expert_count", {"layer": LAYER | {"expert_count": 4097}}),
        ("layer.activation", {"layer": LAYER | {"activation": 9}}),
        ("expert_ids", {"layer": {"up": "0.up", "down": "0.down"}}),
        ("expert_ids.shape", {"expert_ids": wire.tensor(many)}),
        ("routing_weights.dtype", {"routing_weights": wire.tensor(IDS)}),
        ("output_dtype", {"output_dtype": 4}),
    ]:
        fails(
            "INVALID_ARGUMENT", field + ":", served.client.call, "FeedForward", **request(**fields)
        )
    missing = request(layer=LAYER | {"expert_count": 4})
    fails("NOT_FOUND", '"3.up"', served.client.call, "FeedForward", **missing)
