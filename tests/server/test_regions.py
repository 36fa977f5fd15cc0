"""Host and device regions, and clients that misuse them."""

import os

import numpy as np
import oracle
import pytest
import wire
from harness import F32, HOLD, Region, fails, fetch_descriptors, product, unix_socket, wait_until

X = np.random.default_rng(2).standard_normal((20, 48)).astype(F32)


@pytest.fixture(params=["HOST", "DEVICE"])
def region(request, client):
    opened = Region(client, request.param)
    yield opened
    opened.call.cancel()
    os.close(opened.fd)


def test_a_region_starts_as_zeros(region):
    assert not any(region.memory[:]) and len(region.info.region) == 32


@pytest.mark.parametrize("layout", [1, 2])
def test_slices_give_the_bits_of_inline_tensors(client, region, layout):
    request = {"options": wire.options("NVFP4"), "scale_layout": layout}
    want = client.call("Quantize", input=wire.tensor(X), **request).quantized
    got = client.call(
        "Quantize",
        input=region.tensor(1, X),
        output=region.slice(4096, 1000),
        scales_output=region.slice(8192, 1000),
        **request,
    ).quantized
    assert (region.get(got.codes), region.get(got.scales)) == (want.codes.data, want.scales.data)

    bias = X[:, 0]
    inline = {"a": {"quantized": want}, "b": {"quantized": want}, "bias": wire.tensor(bias)}
    product_bits = client.call("ScaledGemm", **inline).output.values.data
    client.call("PutWeights", {"name": "sliced", "weights": {"quantized": got}, "replace": True})
    for b in ({"quantized": got}, {"weights": "sliced"}):
        sliced = {"a": {"quantized": got}, "b": b, "bias": region.tensor(12000, bias)}
        output = client.call("ScaledGemm", **sliced, output=region.slice(16384, 800)).output
        assert region.get(output.values) == product_bits


def test_an_empty_tensors_scale_reaches_its_slice(client, region):
    request = {"input": wire.tensor(X[:0]), "options": wire.options("FP8_TENSOR", static_scale=3)}
    got = client.call("Quantize", **request, scales_output=region.slice(8, 4))
    assert region.get(got.quantized.scales) == F32(3).tobytes()


def test_slices_are_checked_against_their_region(client, region):
    def quantize(piece, **fields):
        x = {"dtype": 1, "shape": [4], "values": {"slice": piece}}
        return client.call("Quantize", input=x, options=wire.options("FP8_ROW"), **fields)

    for offset in (2**64 - 8, 65536 - 15, 65537):
        fails("INVALID_ARGUMENT", "outside", quantize, region.slice(offset, 16))
    fails("NOT_FOUND", ".region: ", quantize, region.slice(0, 16) | {"region": "0" * 32})
    region.memory[:] = b"\xff" * 65536
    piece = region.put(4096, X[0, :4].tobytes())["slice"]
    assert (
        quantize(piece).quantized.codes.data
        == oracle.quantize(X[:1, :4], "FP8_ROW").codes.tobytes()
    )
    fails("INVALID_ARGUMENT", "overlaps", quantize, piece, output=region.slice(4111, 4))
    fails("INVALID_ARGUMENT", "at least 4", quantize, piece, output=region.slice(0, 3))
    quantize(piece, output=region.slice(4112, 100))
    assert region.memory[4116:] == b"\xff" * (65536 - 4116)


def test_a_client_cannot_resize_its_region(client):
    region = Region(client, "HOST")
    for size in (0, 1 << 30):
        with pytest.raises(PermissionError):
            os.ftruncate(region.fd, size)


def test_the_handoff_serves_only_a_known_handle_and_waits_for_nobody(client):
    region = Region(client, "HOST")
    with unix_socket(region.info.handoff_socket) as silent:
        silent.sendall(b"half")
        assert fetch_descriptors(region.info.handoff_socket, "0" * 32) == []
        assert len(fetch_descriptors(region.info.handoff_socket, region.info.region)) == 1


@pytest.mark.parametrize("kind", ["HOST", "DEVICE"])
def test_a_region_released_during_a_call_outlasts_it(start, kind):
    server = start("--allow_shared_memory", "--max_region_bytes=2MiB").with_ones()
    region = Region(server.client, kind)
    fails("RESOURCE_EXHAUSTED", "--max_region_bytes", Region, server.client, kind)
    request = product(HOLD, output=region.slice(0, 16))
    held = server.hold(request)
    region.call.cancel()
    probe = product(1, bias=region.tensor(64, np.ones(5, F32)))  # refused at once, either way
    wait_until(lambda: server.client.refusal("ScaledGemm", **probe) == "NOT_FOUND")
    assert server.metrics()["qmm_region_bytes"] == 2 << 20
    server.release()
    assert region.get(held.result().output.values) == np.full(4, 16000, F32).tobytes()
    server.wait_for("qmm_region_bytes", 0)


def test_a_unix_socket_has_its_handoff_beside_it(start, tmp_path):
    path = tmp_path / "qmm.sock"
    server = start("--allow_shared_memory", f"--listen=unix:{path}", "--backend=reference")
    assert server.client.call("GetServerInfo").region_kinds == [1]
    fails("UNIMPLEMENTED", "device", Region, server.client, "DEVICE")
    region = Region(server.client, "HOST", handoff=f"{path}.regions")
    server.wait_for("qmm_region_bytes", 2 << 20)
    server.client.channel.close()  # as when the client dies
    server.wait_for("qmm_region_bytes", 0)
    wait_until(region.call.done)


def test_regions_are_off_by_default(start):
    client = start().client
    assert not client.call("GetServerInfo").region_kinds
    fails("FAILED_PRECONDITION", "--allow_shared_memory", Region, client, "HOST")
