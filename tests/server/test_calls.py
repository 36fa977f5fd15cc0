"""What the calls compute and refuse, beyond the contract's checks."""

import numpy as np
import oracle
import pytest
import wire
from harness import F32, HOLD, PLUGINS, TIMEOUT, Client, connect, fails, ones, product, sums

rng = np.random.default_rng(1)
X = rng.standard_normal((130, 80)).astype(F32)


def swizzle(scales):
    padded = np.pad(scales, [(0, -scales.shape[0] % 128), (0, -scales.shape[1] % 4)])
    return padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).tobytes()


def nvfp4_ones(rows, cols, global_scale=1):
    codes, scales = np.full((rows, cols), 2, np.uint8), np.full((rows, cols // 16), 0x38, np.uint8)
    return oracle.Quantized("NVFP4", codes, scales, F32(global_scale))


def changed(tensor, **fields):
    return wire.quantized(tensor) | fields


@pytest.mark.parametrize("fmt", ["MXFP8", "MXFP4", "NVFP4"])
def test_swizzled_scales_go_in_and_out(client, fmt):
    q = oracle.quantize(X, fmt)
    got = client.call("Quantize", input=wire.tensor(X), options=wire.options(fmt), scale_layout=2)
    assert got.quantized.scales.data == swizzle(q.scales) and got.quantized.scale_layout == 2
    back = client.call("Dequantize", input=got.quantized, output_dtype=1).output
    assert np.array_equal(wire.array(back), oracle.dequantize(q))
    swizzled = client.call("PutWeights", {"name": fmt, "weights": {"quantized": got.quantized}})
    assert swizzled.weights.digest == client.put(fmt, q).weights.digest


@pytest.mark.parametrize("fmt", oracle.BLOCKS)
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 0)])
def test_an_empty_tensor_has_only_its_smallest_scale(client, fmt, shape):
    got = client.quantize(np.zeros(shape, F32), fmt)
    scale = (F32(1) / F32(448 * 512)).tobytes() if fmt == "FP8_TENSOR" else b""
    assert (got.amax, got.quantized.codes.data, got.quantized.scales.data) == (0, b"", scale)
    assert got.quantized.global_scale == (F32(1e-30) if "NV" in fmt else 0)
    assert tuple(client.call("Dequantize", input=got.quantized).output.shape) == shape


def test_dirty_and_stale_buffers_do_not_show(client):
    assert set(client.gemm(nvfp4_ones(1, 64), nvfp4_ones(3, 64)).flat) == {64}
    for value, rows in enumerate((10, 2, 10), 1):
        assert sums(client.call("ScaledGemm", **product(value, rows))) == {16 * value}


def test_fused_shards_keep_their_own_global_scales(client):
    shards = [nvfp4_ones(2, 16, global_scale) for global_scale in (1, 2)]
    products = [{"b": wire.operand(shard), "output_dtype": 1} for shard in shards]
    got = client.call("MultiGemm", shared_a=wire.operand(np.ones((1, 16), F32)), products=products)
    assert [set(wire.array(output).flat) for output in got.outputs] == [{16}, {32}]


def test_a_shared_input_gives_the_bits_of_separate_calls(client):
    x, other = X[:3], X[3:5]
    for name, activations in (("fp8", wire.options("FP8_ROW")), ("bf16", None)):
        weights = wire.operand(X, "FP8_ROW")
        client.call("PutWeights", {"name": name, "weights": weights, "activations": activations})
    own = [{"a": wire.operand(a)} for a in (other, X[:0])]
    cases = [("fp8", {}), ("fp8", {}), ("bf16", {}), ("fp8", own[0]), ("fp8", own[1]), ("fp8", {})]
    got = client.call(
        "MultiGemm",
        shared_a=wire.operand(x) | {"quantize_as_stored": True},
        products=[{"b": {"weights": name}, "output_dtype": 1} | a for name, a in cases],
    )
    quantized = client.gemm(x, "fp8", "FP8_ROW")
    rest = [client.gemm(a, "bf16") for a in (x, other, X[:0])]
    for output, want in zip(got.outputs, [quantized, quantized, *rest, quantized], strict=True):
        assert np.array_equal(wire.array(output), want)


def test_an_upload_may_come_in_any_pieces(client):
    values, bias = X.tobytes(), np.arange(130, dtype=F32)
    first = {
        "name": "pieces",
        "weights": {
            "dense": wire.tensor(X) | {"values": {"data": values[:7]}},
            "quantize": wire.options("MXFP4"),
        },
        "bias": wire.tensor(bias) | {"values": {}},
    }
    rest = {"weights": {"dense": {"values": {"data": values[7:]}}}}
    last = {"bias": {"values": {"data": bias.tobytes()}}}
    for pieces, field in [((rest,), "bias"), ((rest, rest), "values"), ((first,), "first message")]:
        fails("INVALID_ARGUMENT", field, client.call, "PutWeights", first, *pieces)
    assert client.call("PutWeights", first, {}, last, rest).weights.has_bias
    assert np.array_equal(client.gemm(X[:2], "pieces"), client.gemm(X[:2], X, None, "MXFP4", bias))
    fails("INVALID_ARGUMENT", "bias of its own", client.gemm, X, "pieces", bias=bias)


FP8, NVFP4 = ones(4, 16), ones(4, 16, "NVFP4")
MXFP4 = oracle.quantize(np.ones((4, 16), F32), "MXFP4")


def scales(*values, dtype=F32):
    return {"data": np.array(values, dtype).tobytes()}


@pytest.mark.parametrize(
    ("field", "b"),
    [
        ("codes", {"quantized": changed(FP8, codes={"data": bytes(63) + b"\xff"})}),
        ("codes", {"quantized": changed(FP8, codes={"data": bytes(63)})}),
        ("scales", {"quantized": changed(FP8, scales=scales(np.nan))}),
        ("scales", {"quantized": changed(FP8, scales=scales(-1))}),
        ("scales", {"quantized": changed(NVFP4, scales=scales(1, 1, 1, 0x7F, dtype=np.uint8))}),
        ("scales", {"quantized": changed(MXFP4, scales=scales(1, 1, 1, 0xFF, dtype=np.uint8))}),
        ("global_scale", {"quantized": changed(NVFP4, global_scale=np.nan)}),
        ("global_scale", {"quantized": changed(NVFP4, global_scale=None)}),
        ("global_scale", {"quantized": changed(FP8, global_scale=1)}),
        ("scale_layout", {"quantized": changed(FP8, scale_layout=2)}),
        ("shape", {"quantized": changed(FP8, shape=[2, 2, 16])}),
        ("shape", {"quantized": changed(FP8, shape=[2**32, 2**32])}),
        ("shape", wire.operand(np.ones((0, 16), F32), "FP8_ROW")),
        ("values", wire.operand(np.full((4, 16), np.inf, F32), "FP8_ROW")),
        ("quantize", wire.operand(np.ones((4, 16), F32))),
        ("quantize", wire.operand(FP8) | {"quantize": wire.options("FP8_ROW")}),
    ],
)
def test_bad_weights_are_refused_inline_and_resident(client, field, b):
    fails("INVALID_ARGUMENT", f".{field}: ", client.call, "ScaledGemm", **product(1, b=b))
    upload = {"name": "ones", "weights": b, "replace": True}
    fails("INVALID_ARGUMENT", f".{field}: ", client.call, "PutWeights", upload)
    assert sums(client.call("ScaledGemm", **product(1))) == {16}


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("a: ", {"a": {"weights": "ones"}}),
        ("a.quantized.scales: ", {"a": {"quantized": changed(FP8, scales=scales(np.inf))}}),
        ("a.quantize_as_stored: ", {"a": wire.operand(FP8) | {"quantize_as_stored": True}}),
        ("b: ", {"b": {}}),
        ("bias.shape: ", {"bias": wire.tensor(np.ones(5, F32))}),
        ("output_dtype: ", {"output_dtype": 9}),
        ("priority: ", {"priority": 9}),
    ],
)
def test_errors_name_the_field(client, field, fields):
    request = product(1, **fields)
    assert (
        fails("INVALID_ARGUMENT", "", client.call, "ScaledGemm", **request)
        .details()
        .startswith(field)
    )
    fails(
        "INVALID_ARGUMENT",
        "products[1]." + field,
        client.call,
        "MultiGemm",
        products=[product(1), request],
    )


def test_a_name_narrows_the_list_of_weights(start):
    client = start().with_ones().client
    client.put("other", ones(4, 16))
    for name, found in [("", ["ones", "other"]), ("other", ["other"]), ("o", [])]:
        assert [info.name for info in client.call("ListWeights", name=name).weights] == found


def test_a_resident_bias_may_not_be_nan(client):
    upload = {
        "name": "w",
        "weights": wire.operand(FP8),
        "bias": wire.tensor(np.full(4, np.nan, F32)),
    }
    fails("INVALID_ARGUMENT", "bias.values", client.call, "PutWeights", upload)


def test_bytes_that_are_no_request_are_refused(client):
    raw = client.channel.unary_unary("/qmm.v1.QuantizedMatmul/ScaledGemm")
    fails("INVALID_ARGUMENT", "not a valid", raw, b"\x0a\xff\xff\xff\xff\x0f")
    stream = client.channel.stream_stream("/qmm.v1.QuantizedMatmul/StreamCalls")
    fails("INVALID_ARGUMENT", "not a valid", list, stream(iter([b"\x0a\x00", b"\xff"])))
    fails("INVALID_ARGUMENT", "name", client.put, "x" * 257, FP8)


@pytest.mark.parametrize("count", [0, 65])
def test_a_stream_refuses_a_message_with_no_call_or_too_many(client, count):
    responses = client.stub("StreamCalls")(iter([{"calls": [{}] * count}]), timeout=TIMEOUT)
    fails("INVALID_ARGUMENT", f"calls: expected 1 to 64, got {count}", list, responses)


def test_calls_that_share_a_message_are_answered_each_on_its_own(client):
    stream = client.stream()
    calls = [{"tag": tag, "scaled_gemm": product(tag)} for tag in range(64)]
    calls[7]["scaled_gemm"] = product(7, weights="missing")
    stream.requests.put({"calls": calls})
    answers = stream.finish()
    assert answers.pop(7).error.code == 5
    assert {tag: sums(answer.scaled_gemm) for tag, answer in answers.items()} == {
        tag: {16 * tag} for tag in range(64) if tag != 7
    }


def test_answers_share_a_message_only_while_it_is_small(start):
    server = start().with_ones()
    server.client.put("tall", ones(4096, 16))
    # With a small window, and unread, so that answers wait behind a write.
    stream = Client(connect(server.address, options=[("grpc.http2.bdp_probe", 0)])).stream()
    calls = [{"tag": tag, "scaled_gemm": product(tag, weights="tall")} for tag in range(64)]
    for _ in range(3):
        stream.requests.put({"calls": calls})
    stream.requests.put(None)
    server.wait_for('qmm_requests_total{code="OK",rpc="ScaledGemm"}', 192)
    responses = list(stream.responses)
    assert sum(len(response.answers) for response in responses) == 192
    assert len(responses) < 192
    assert max(response.ByteSize() for response in responses) <= 256 << 10


def test_a_stream_answers_each_call_with_its_own_status(client):
    stream = client.stream()
    for tag in range(100):
        stream.send(tag, scaled_gemm=product(tag, weights="missing" if tag == 7 else "ones"))
    stream.send(100)
    stream.send(101, quantize={"input": wire.tensor(X), "options": wire.options("MXFP4")})
    answers = stream.finish()
    assert (answers.pop(7).error.code, answers.pop(100).error.code) == (5, 3)
    assert answers.pop(101).quantize.quantized == client.quantize(X, "MXFP4").quantized
    assert {tag: sums(answer.scaled_gemm) for tag, answer in answers.items()} == {
        tag: {16 * tag} for tag in range(100) if tag != 7
    }


def test_a_stream_answers_out_of_order_and_times_calls_out(start):
    server = start().with_ones()
    stream = server.client.stream()
    stream.send(1, scaled_gemm=product(HOLD, rows=128))
    server.wait_until_held()
    stream.send(2, scaled_gemm=product(2, rows=128), timeout_micros=1000)
    stream.send(3, scaled_gemm=product(3), timeout_micros=2**64 - 1)
    early = {answer.tag: answer.error.code for answer in (stream.receive(), stream.receive())}
    assert early == {2: 4, 3: 0}
    server.release()
    assert list(stream.finish()) == [1]


@pytest.mark.parametrize(("flag", "batched"), [("--batching", 3), ("--nobatching", 1)])
def test_waiting_calls_share_a_launch_but_not_a_scale(start, flag, batched):
    server = start(flag).with_ones()
    held = server.hold()
    inputs = [
        np.array([[1, 2**-10]], F32),
        np.array([[57344, 1]], F32),
        np.full((1, 2), np.nan, F32),
    ]
    quantize = server.client.stub("Quantize").future
    calls = [
        quantize({"input": wire.tensor(x), "options": wire.options("FP8_TENSOR")}) for x in inputs
    ]
    multi = [
        server.client.stub("MultiGemm").future(
            {"shared_a": product(value)["a"], "products": [product(0, a=None)] * 2}
        )
        for value in range(3)
    ]
    server.wait_for("qmm_queue_depth", 6)
    server.release()
    assert {call.result().stats.batch_requests for call in calls + multi} == {batched}
    assert calls[0].result().quantized.codes.data == b"\x7e\x2e"
    for value, call in enumerate(multi):
        assert [set(wire.array(y).flat) for y in call.result().outputs] == [{16 * value}] * 2
    assert held.result().stats.batch_requests == 1


def test_plugins_are_reported_and_what_they_lack_is_unimplemented(start):
    server = start(
        f"--plugins={PLUGINS}/libexample.so",
        "--backend=example",
        env={"QMM_PLUGIN_PATHS": f"{PLUGINS}/libswiglu.so"},
    )
    client = server.client
    info = client.call("GetServerInfo")
    assert (info.backend, info.operations, info.formats) == ("example", ["swiglu"], [2])
    assert [plugin.name for plugin in info.plugins][:2] == ["swiglu", "example"]
    assert len(info.format_pairs) == 2 and info.limits.max_reply_bytes == 256 << 20
    fails("UNIMPLEMENTED", "fp8_row", client.quantize, X, "NVFP4")
    fails("UNIMPLEMENTED", "fp8_row", client.put, "w", NVFP4)
    fails("NOT_FOUND", "swiglu", client.call, "RunOp", name="other")

    w = oracle.quantize(X[:80] / 8, "FP8_ROW")
    client.put("w", w)
    arguments = dict.fromkeys(("gate", "up", "down"), "w")
    got = client.call("RunOp", name="swiglu", inputs=[wire.tensor(X[:2])], arguments=arguments)
    hidden = oracle.gemm(X[:2], w)[0]
    want = oracle.gemm(hidden**2 / (1 + np.exp(-hidden)), w)[0]
    assert np.linalg.norm(wire.array(got.outputs[0]) - want) < 0.01 * np.linalg.norm(want)
    assert server.metrics()['qmm_requests_total{code="OK",rpc="RunOp"}'] == 1
