"""FeedForward from Python and from the command line, against the same layer made of products."""

import asyncio
import dataclasses

import numpy as np
import pytest
from samples import BF16, normal

import qmm

HIDDEN, INNER, OUT = 64, 32, 48
LAYER = qmm.FeedForwardLayer(
    gate="e{}.gate", up="e{}.up", down="e{}.down", first_expert=2, expert_count=3
)
FLAGS = ["--gate=e{}.gate", "--up=e{}.up", "--down=e{}.down", "--first_expert=2"]


@pytest.fixture
def experts(client):
    for seed, name in enumerate(LAYER.names()):
        shape = (OUT, INNER) if name.endswith("down") else (INNER, HIDDEN)
        client.put_weights(name, normal(*shape, seed=seed) / 8, "fp8_row")


def inputs(tokens):
    ids = np.random.default_rng(tokens).integers(1, 6, (tokens, 2))  # 1 and 5 are out of range
    return normal(tokens, HIDDEN), ids, np.abs(normal(tokens, 2))


def by_products(client, x, ids, weights):
    y = np.zeros((len(x), OUT), np.float32)
    for expert in (2, 3, 4):
        gate, up = client.multi_gemm(x, [f"e{expert}.gate", f"e{expert}.up"])
        hidden = (gate / (1 + np.exp(-gate)) * up).astype(BF16)
        share = (weights * (ids == expert)).sum(axis=1, keepdims=True)
        y += share * client.gemm(hidden, f"e{expert}.down", output_dtype="f32")
    return y


def assert_close(y, expected):
    assert y.shape == expected.shape
    assert np.linalg.norm(y - expected) <= 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("tokens", [5, 800], ids=["in a slot", "in a region"])
def test_a_routed_layer(server, client, experts, sent, tokens):
    x, ids, weights = inputs(tokens)
    y = client.feed_forward(x, LAYER, ids, weights)
    assert sent == [("FeedForward", sent[0][1])] and sent[0][1] < 1000
    assert_close(y, by_products(client, x, ids, weights))
    for same in (ids.astype(np.int32), ids.astype(">u2"), np.asfortranarray(ids), ids.tolist()):
        np.testing.assert_array_equal(client.feed_forward(x, LAYER, same, weights), y)

    async def from_another_client():
        async with qmm.AsyncClient(server.address) as twin:
            return await twin.feed_forward(x, LAYER, ids, weights)

    np.testing.assert_array_equal(asyncio.run(from_another_client()), y)


def test_a_dense_layer_with_every_option(client, cli, tmp_path):
    x = normal(2, 3, HIDDEN)
    client.put_weights("up", normal(2 * INNER, HIDDEN) / 4, "fp8_row", bias=normal(2 * INNER))
    client.put_weights("down", normal(OUT, INNER), "fp8_row")
    options = {"gate_packing": "Interleaved", "alpha": 1.702, "limit": 2, "up_offset": 1}
    y = client.feed_forward(x, qmm.FeedForwardLayer(up="up", down="down", **options))
    both = client.gemm(x, "up")
    gate, up = np.minimum(both[..., ::2], 2), np.clip(both[..., 1::2], -2, 2)
    assert_close(y, client.gemm(gate / (1 + np.exp(-1.702 * gate)) * (up + 1), "down"))

    np.save(tmp_path / "x.npy", x)
    flags = (f"--{flag}={value}" for flag, value in options.items())
    cli("feed_forward", "--up=up", "--down=down", *flags, "x.npy", "y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), y, strict=True)


def test_the_command_line_routes(client, cli, experts, tmp_path):
    x, ids, weights = inputs(7)
    ids[0, 0] = 2**40 + 2
    for name, array in {"x": x, "ids": ids, "weights": weights}.items():
        np.save(tmp_path / name, array)
    call = ["feed_forward", *FLAGS, "--expert_count=3", "--routing_weights=weights.npy"]
    cli(*call, "--expert_ids=ids.npy", "x.npy", "y.npy")
    expected = client.feed_forward(x, LAYER, ids, weights)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected, strict=True)
    for other in (weights, ids.astype(float), ids > 2):
        np.save(tmp_path / "ids", other)
        assert "expected integers" in cli.fails(*call, "--expert_ids=ids.npy", "x.npy", "y.npy")


def test_a_digest_insists_on_someone_elses_layer(server, client, experts):
    x, ids, weights = inputs(3)
    with qmm.Client(server.address) as reader:
        digest = LAYER.digest(reader.list_weights())
        reader.feed_forward(x, LAYER, ids, weights, weights_digest=digest)
        client.put_weights("e4.up", normal(INNER, HIDDEN), "fp8_row", replace=True)
        with pytest.raises(qmm.Error, match="FAILED_PRECONDITION"):
            reader.feed_forward(x, LAYER, ids, weights, weights_digest=digest)
        reader.feed_forward(x, LAYER, ids, weights)


def test_a_changed_expert_is_named_after_a_few_questions(server, client, experts, sent):
    with qmm.Client(server.address) as other:
        other.put_weights("e4.down", normal(OUT, INNER), "fp8_row", replace=True)
    x, ids, weights = inputs(3)
    sent.clear()
    with pytest.raises(qmm.Error, match=r"'e4\.down' is missing or .*FAILED_PRECONDITION"):
        client.feed_forward(x, LAYER, ids, weights)
    assert [method for method, _ in sent].count("ListWeights") == 3  # of the layer's 9 matrices


def test_after_a_restart_the_matrix_that_cannot_be_restored_is_named(start_server):
    first = start_server()
    with qmm.Client(first.address) as client, qmm.Client(first.address) as other:
        for name in LAYER.names():
            (other if name == "e4.down" else client).put_weights(name, normal(64, 64), "fp8_row")
        client.feed_forward(normal(1, 64), LAYER, [[2]], [[1.0]])
        first.close()
        start_server(f"--listen={first.address}")
        with pytest.raises(qmm.Error, match=r"e4\.down.*NOT_FOUND"):
            client.feed_forward(normal(1, 64), LAYER, [[2]], [[1.0]])


def test_a_steady_call_walks_no_names(client, experts, monkeypatch):
    x, ids, weights = inputs(3)
    first = client.feed_forward(x, LAYER, ids, weights)
    monkeypatch.delattr(qmm.FeedForwardLayer, "names")
    np.testing.assert_array_equal(client.feed_forward(x, LAYER, ids, weights), first)


def test_bad_input_names_its_cause(client, experts):
    x, ids, weights = inputs(3)
    with pytest.raises(TypeError, match="expert_ids must be integers"):
        client.feed_forward(x, LAYER, weights, weights)
    with pytest.raises(ValueError, match="unknown activation 'swish'"):
        client.feed_forward(x, dataclasses.replace(LAYER, activation="swish"), ids, weights)
    for field in ("expert_count", "first_expert", "down"):
        with pytest.raises(TypeError, match=f"the layer's {field}"):
            client.feed_forward(x, dataclasses.replace(LAYER, **{field: None}), ids, weights)
    longer = dataclasses.replace(LAYER, expert_count=4)
    with pytest.raises(qmm.Error, match=r"e5\.gate.*NOT_FOUND"):
        client.feed_forward(x, longer, ids, weights)
    with pytest.raises(ValueError, match=r"e5\.gate"):
        longer.digest(client.list_weights())
    with pytest.raises(qmm.Error, match="INVALID_ARGUMENT"):
        client.feed_forward(x, dataclasses.replace(LAYER, expert_count=2**31), ids, weights)
