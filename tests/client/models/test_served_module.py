"""A served model is an ordinary module."""

import copy
import gc
import io
import multiprocessing
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import dispatch_model
from layers import error
from torch import nn
from torch.nn.utils import prune
from transformers import (
    BertConfig,
    BertForMaskedLM,
    MambaConfig,
    MambaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

import qmm
import qmm.torch


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["llama", "granite"])
def served(request, client):
    return qmm.torch.offload(request.getfixturevalue(request.param), client)


def test_it_compiles_to_one_graph(served, tokens):
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(served, fullgraph=True, backend=backend)
    assert torch.equal(compiled(tokens).logits, served(tokens).logits)
    calls = [each.split(".")[1] for each in targets if each.startswith("qmm.")]
    assert calls == ["linear"] * 4 + ["feed_forward", "linear"]


class Reuse(nn.Module):
    """Inductor writes the second layer's input over the first's."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        return self.mlp(self.second(self.first(x * 2).relu() * 4))


def test_inductor_with_any_number_of_rows(client):
    model = qmm.torch.offload(Reuse(), client)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows in (5, 5, 700):
        x = torch.randn(rows, 32)
        assert torch.equal(compiled(x), model(x))


def test_blocks_share_compiled_code(client):
    blocks = qmm.torch.offload(nn.ModuleList(Reuse() for _ in range(3)), client)
    x = torch.randn(2, 32)
    with torch._dynamo.config.patch(recompile_limit=1):
        torch.compiler.reset()
        for block in blocks:
            assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))


def test_only_a_backward_pass_that_runs_fails(client):
    model = qmm.torch.offload(nn.Sequential(nn.LayerNorm(32), Reuse()), client)
    with torch.enable_grad():
        y = torch.compile(model, fullgraph=True, backend="aot_eager")(torch.randn(2, 32))
        with pytest.raises(RuntimeError, match="no gradient"):
            y.sum().backward()


def test_hooks_move_with_a_layer_and_can_still_be_removed(client):
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(4, 64)
    plain = model(x)
    handles = [
        model[0].register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1)),
        model[0].register_forward_hook(lambda _, args, kwargs, y: -y, with_kwargs=True),
    ]
    hooked = model(x)
    qmm.torch.offload(model, client)
    assert error(model(x), hooked) < 0.05
    for handle in handles:
        handle.remove()
    assert error(model(x), plain) < 0.05


def test_a_pruned_layer_is_served_as_pruned(client):
    model, x = nn.Sequential(prune.l1_unstructured(nn.Linear(64, 64), "weight", 0.8)), torch.eye(64)
    expected = model(x)
    assert error(qmm.torch.offload(model, client)(x), expected) < 0.05


def test_transformers_records_hidden_states(served, tokens):
    assert len(served(tokens, output_hidden_states=True).hidden_states) == 2


@pytest.mark.parametrize("part", ["first", "mlp"])
def test_autocast(client, part):
    model, x = Reuse(), torch.randn(4, 32)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model.get_submodule(part)(x)
        y = qmm.torch.offload(model, client).get_submodule(part)(x)
    assert y.dtype == expected.dtype == torch.bfloat16
    assert error(y, expected) < 0.06
    assert "forward" in vars(model.mlp)


def test_a_copy_outlives_its_original(client, granite, llama, tokens):
    for model in (granite, llama):
        original = qmm.torch.offload(copy.deepcopy(model), client)
        expected, twin = original(tokens).logits, copy.deepcopy(original)
        del original
        gc.collect()
        assert torch.equal(twin(tokens).logits, expected)


def test_a_pickle_runs_in_another_process(client, granite, llama, tokens, monkeypatch):
    models = [qmm.torch.offload(model, client) for model in (granite, llama)]
    file = io.BytesIO()
    torch.save(([(model, model(tokens).logits) for model in models], tokens), file)
    monkeypatch.setenv("PYTHONPATH", str(Path(qmm.__file__).parents[1]))
    script = """
import io, sys, torch
torch.set_num_threads(1)
cases, tokens = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)
with torch.no_grad():
    assert all(torch.equal(model(tokens).logits, expected) for model, expected in cases)
"""
    subprocess.run([sys.executable, "-c", script], input=file.getvalue(), check=True, timeout=300)


def test_a_pickle_holds_no_token(server, client):
    with qmm.Client(server.address, token="do-not-store") as secret:
        assert b"do-not-store" not in pickle.dumps(qmm.torch.offload(Reuse(), secret))


def test_forked_workers(served, tokens):
    long = tokens.repeat(1, 8)  # enough for shared memory
    expected = served(long).logits

    def work():
        assert torch.equal(served(long).logits, expected)

    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    work()
    for worker in workers:
        worker.join(120)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_saving_is_never_incomplete_in_silence(served, tmp_path):
    for model in (served, served.model, copy.deepcopy(served)):
        with pytest.raises(RuntimeError, match="before offload"):
            model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.warns(UserWarning, match="lacks the weights"):
        served.load_state_dict(served.state_dict())


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w @ torch.ones(32, 2),
        lambda w: nn.functional.linear(torch.ones(2, 32), weight=w),
        lambda w: torch.cat([w, torch.ones(1)]),
        lambda w: w.t(),
        lambda w: w[0],
        lambda w: w.sum(),
        lambda w: w.to(torch.float16) + 1,
        lambda w: w.data.zero_(),
        lambda w: setattr(w, "data", torch.zeros(32)),
        lambda w: w.__setitem__(..., 0),
    ],
)
def test_computing_with_a_weight_says_what_to_do(client, use):
    layer = qmm.torch.offload(Reuse(), client).first
    for absent in (layer.weight, layer.bias):
        with pytest.raises(RuntimeError, match="exclude='first'"):
            use(absent)


def test_a_weight_tells_its_type(client):
    weight = qmm.torch.offload(Reuse(), client).half().first.weight
    assert (weight.dtype, weight.device.type, weight.numel()) == (torch.float16, "cpu", 0)
    assert torch.ones(1).to(weight).dtype == weight.new_zeros(1).dtype == torch.float16
    assert "[]" in repr(weight)


def test_accelerate_places_a_served_model(client, llama, tokens):
    model = qmm.torch.offload(llama, client)
    expected = model(tokens).logits
    dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert error(model(tokens).logits, expected) < 0.01
    with pytest.raises(RuntimeError, match="exclude='lm_head'"):
        model.lm_head.weight.sum()


def test_transformers_hands_on_the_bias_of_a_head(client, tokens):
    config = BertConfig(vocab_size=256, hidden_size=48, intermediate_size=64, num_hidden_layers=1)
    model = qmm.torch.offload(BertForMaskedLM(config).eval(), client)
    expected = model(tokens).logits
    model.set_output_embeddings(model.get_output_embeddings())
    assert torch.equal(model(tokens).logits, expected)


def test_a_tangent_is_not_dropped_in_silence(client):
    x = torch.randn(2, 32)
    with pytest.raises(RuntimeError, match="no gradient"):
        torch.func.jvp(qmm.torch.offload(Reuse(), client), (x,), (x,))


def test_mamba_works_once_the_advice_is_taken(client, tokens):
    dense = MambaForCausalLM(
        MambaConfig(vocab_size=256, hidden_size=64, num_hidden_layers=1)
    ).eval()
    with pytest.raises(RuntimeError, match=r"exclude='.*dt_proj'"):
        qmm.torch.offload(copy.deepcopy(dense), client)(tokens)
    model = qmm.torch.offload(copy.deepcopy(dense), client, exclude="dt_proj")
    assert error(model(tokens).logits, dense(tokens).logits) < 0.06


def test_t5_asks_for_its_weights_type(client, tokens):
    config = T5Config(vocab_size=256, d_model=64, d_ff=128, num_layers=1, num_heads=2, d_kv=32)
    dense = T5ForConditionalGeneration(config).eval()
    model = qmm.torch.offload(copy.deepcopy(dense), client)
    y, expected = (each(tokens, decoder_input_ids=tokens).logits for each in (model, dense))
    assert error(y, expected) < 0.1


def test_a_restarted_server_is_restored_from_the_models_own_tensors(start_server, granite, tokens):
    first = start_server()
    with qmm.Client(first.address) as client:
        stack = granite.model.layers[0].block_sparse_moe.experts.down_proj.detach()
        expected = qmm.torch.offload(granite, client)(tokens).logits
        kept = [write.content._buffers[0].ctypes.data for write in client._catalog.writes.values()]
        assert stack[1].data_ptr() in kept
        assert granite.model.embed_tokens.weight.data_ptr() not in kept  # the tied head's copy
        first.close()
        start_server(f"--listen={first.address}")
        assert torch.equal(granite(tokens).logits, expected)


@pytest.mark.parametrize(
    ("variable", "include", "threads"),
    [(None, "*", 1), (None, "first", 2), ("OMP_WAIT_POLICY", "*", 2), ("OMP_NUM_THREADS", "*", 2)],
)
def test_pytorch_leaves_the_cores_to_a_local_server(
    client, monkeypatch, variable, include, threads
):
    for name in ("OMP_WAIT_POLICY", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "passive" if "POLICY" in variable else "2")
    torch.set_num_threads(2)
    try:
        qmm.torch.offload(Reuse(), client, include=include)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(1)
