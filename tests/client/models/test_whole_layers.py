"""`offload` sends an MLP or a layer of experts as one FeedForward, if that is what it computes."""

import copy
import pickle
import warnings

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from families import small_model
from hub import GRANITE, download
from layers import error, rounded
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM

import qmm.torch

BOUND = 0.01  # of FeedForward with BF16 activations
MIXTURES = ["granitemoe", "qwen3_moe", "qwen2_moe", "gpt_oss", "mixtral"]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def feed_forward_block(model):
    layer = model.base_model.layers[0]
    return getattr(layer, "block_sparse_moe", None) or layer.mlp


def output_of(block, x):
    y = block(x)
    return y[0] if isinstance(y, tuple) else y


def simulated(block, format):
    """A float32 copy with the oracle's quantization in all but its routers."""
    block = copy.deepcopy(block).float()
    for name, module in block.named_modules():
        if type(module) is nn.Linear and not name.endswith("gate"):
            module.weight.copy_(rounded(module.weight, format))
        elif name == "experts":
            for stack in (module.gate_up_proj, module.down_proj):
                for w in stack.mT if module.is_transposed else stack:
                    w.copy_(rounded(w, format))
    return block


def methods(sent):
    return [method for method, _ in sent if method not in ("ListWeights", "GetServerInfo")]


@pytest.mark.parametrize("format", ["FP8_ROW", "NVFP4"])
@pytest.mark.parametrize("family", ["llama", "phi3", "gemma", "gpt_neox", *MIXTURES])
def test_a_block_matches_transformers(client, sent, family, format):
    model = small_model(family)
    expected = simulated(feed_forward_block(model), format)
    qmm.torch.offload(model, client, format, strict=True)
    for size in (1, 50):  # the larger reaches gpt-oss's clamps
        x = torch.randn(2, 9, 128).mul(size).bfloat16().float()
        sent.clear()
        assert error(output_of(feed_forward_block(model), x), output_of(expected, x)) < BOUND
        assert methods(sent) == ["FeedForward"] * (2 if family == "qwen2_moe" else 1)


@pytest.mark.parametrize("family", ["llama", *MIXTURES])
def test_layers_that_put_loaded_are_found(cli, client, tokens, sent, tmp_path, family):
    model = small_model(family)
    model.save_pretrained(tmp_path / "m")
    cli("put", "m", "--format=fp8_row")
    uploaded = qmm.torch.offload(copy.deepcopy(model), client, exclude="lm_head")
    qmm.torch.offload(model, client, format=None, exclude="lm_head", strict=True)
    sent.clear()
    y = model(tokens).logits
    assert "FeedForward" in methods(sent)
    assert torch.equal(y, uploaded(tokens).logits)


@pytest.mark.parametrize("format", ["FP8_ROW", "NVFP4"])
def test_a_real_layer_of_granite_matches_transformers(client, format):
    folder = download(GRANITE)
    model = AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1, dtype=torch.float32)
    block, inputs = feed_forward_block(model), []
    with block.register_forward_pre_hook(lambda _, args: inputs.append(args[0].bfloat16().float())):
        model(torch.arange(1000, 9000, 125)[None])
    (x,) = inputs
    dense, expected = block(x), simulated(block, format)(x)
    y = qmm.torch.offload(block, client, format)(x)
    assert isinstance(block.experts, qmm.torch.RemoteExperts)
    print(f"{format}: {error(y, expected):.3%} from a simulation, {error(y, dense):.2%} from dense")
    assert error(y, expected) < BOUND


class Mlp(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.down, self.up, self.gate = nn.Linear(48, 32), nn.Linear(32, 48), nn.Linear(32, 48)
        self.formula, self.limit = formula, 2.0

    def forward(self, x):
        return self.formula(self, x)


def swiglu(m, x):
    return m.down(functional.silu(m.gate(x)) * m.up(x))


def keeps_state(m, x):
    m.last_input = x
    return swiglu(m, x)


def clamped(m, x):
    gate, up = m.gate(x).clamp(max=m.limit), m.up(x).clamp(-m.limit, m.limit)
    return m.down(functional.silu(gate) * up)


@pytest.mark.parametrize(
    ("formula", "fused"),
    [
        (swiglu, True),
        (clamped, True),
        (lambda m, x: m.down(functional.relu(m.up(x)).square() * m.gate(x)), True),
        (keeps_state, False),
        (lambda m, x: swiglu(m, x) + x, False),
        (lambda m, x: swiglu(m, x) * 1.001, False),
        (lambda m, x: swiglu(m, x).flip(0), False),
        (lambda m, x: swiglu(m, x.clamp(-100, 100)), False),
        (lambda m, x: m.down(functional.mish(m.gate(x)) * m.up(x)), False),
        (lambda m, x: m.down(functional.silu(m.gate(x)).clamp(max=m.limit) * m.up(x)), False),
    ],
)
def test_only_the_servers_formulas_are_fused(client, sent, formula, fused):
    model, x = Mlp(formula), torch.randn(8, 32).mul(4).bfloat16().float()
    expected = simulated(nn.Sequential(model), "FP8_ROW")[0]
    expected.gate.weight.copy_(rounded(model.gate.weight, "FP8_ROW"))
    qmm.torch.offload(model, client)
    sent.clear()
    assert error(model(x), expected(x)) < BOUND
    assert ("FeedForward" in methods(sent)) == fused


@pytest.mark.parametrize("cast", [lambda m, x: x.to(m.down.weight.dtype), lambda _, x: x.float()])
def test_an_mlp_that_ends_in_float32_keeps_its_range(client, cast):
    model = Mlp(lambda m, x: m.down(cast(m, functional.silu(m.gate(x)) * m.up(x)))).half()
    model.down.float().weight.mul_(1e7)
    x = torch.randn(8, 32).half()
    expected = model(x)
    assert expected.abs().max() > torch.finfo(torch.float16).max
    y = qmm.torch.offload(nn.Sequential(model), client)(x)
    assert y.dtype == torch.float32 and error(y, expected) < 0.1


@pytest.mark.parametrize(("approximate", "name"), [("none", "gelu"), ("tanh", "gelu_tanh")])
def test_the_forms_of_gelu_are_told_apart(client, approximate, name):
    model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(approximate), nn.Linear(2048, 512))
    assert qmm.torch.offload(model, client).forward.__self__._layer.activation == name


def test_an_mlp_goes_layer_by_layer_while_one_call_would_differ(client, sent):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 32))
    x, state = torch.randn(4, 32), torch.get_rng_state()
    qmm.torch.offload(model, client)
    assert torch.equal(torch.get_rng_state(), state)

    def calls():
        sent.clear()
        model(x)
        return methods(sent)

    apart = ["ScaledGemm"] * 2
    assert calls() == apart
    model.eval()
    assert calls() == ["FeedForward"]
    for child in model:
        with child.register_forward_hook(lambda *_: None):
            assert calls() == apart
    assert calls() == ["FeedForward"]
    assert torch.equal(model[0](x), client.gemm(x, model[0].weights))
    model[1] = nn.Tanh()
    assert calls() == apart


def patch_forward(module):
    module.forward = lambda x, original=module.forward: -original(x)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: patch_forward(model.down),
        lambda model, _: setattr(model, "limit", 0.1),
        lambda model, _: setattr(model, "limit", torch.tensor(0.1)),
        lambda _, patcher: patcher.setattr(Mlp, "forward", lambda m, x: -clamped(m, x)),
    ],
    ids=["a child's forward", "a setting", "a tensor", "the class's forward"],
)
def test_an_mlp_follows_a_later_change(client, sent, monkeypatch, change, compiled):
    model, x = Mlp(clamped), torch.randn(8, 32)
    local = copy.deepcopy(model)
    served = qmm.torch.offload(nn.Sequential(model), client)
    if compiled:
        torch.compiler.reset()
        served = torch.compile(served, fullgraph=True, backend="eager")
    sent.clear()
    before = served(x)
    assert methods(sent) == ["FeedForward"]
    for each in (model, local):
        change(each, monkeypatch)
    assert error(served(x), local(x)) < 0.1 < 0.5 < error(before, local(x))


def test_a_pickled_mlp_is_fused_unless_its_class_has_changed(client, sent, monkeypatch):
    x, stored = torch.randn(8, 32), pickle.dumps(qmm.torch.offload(Mlp(clamped), client))
    sent.clear()
    before = pickle.loads(stored)(x)
    assert methods(sent) == ["FeedForward"]
    monkeypatch.setattr(Mlp, "forward", lambda m, x: -clamped(m, x))
    assert error(pickle.loads(pickle.dumps(pickle.loads(stored)))(x), -before) < BOUND


def test_a_layer_with_a_forward_of_its_own_stays(client):
    model, x = Mlp(swiglu), torch.randn(8, 32)
    patch_forward(model.down)
    add_hook_to_module(model.up, AlignDevicesHook("cpu"))  # as a device_map does
    expected = model(x)
    with pytest.warns(UserWarning) as warned:
        qmm.torch.offload(model, client)
    assert "forward was replaced stays local; the first of 1 is 'down'" in str(warned[0].message)
    assert (type(model.down), type(model.up)) == (nn.Linear, qmm.torch.RemoteLinear)
    assert error(model(x), expected) < 0.1


def test_an_mlp_that_holds_a_plain_tensor_goes_layer_by_layer(client):
    model, x = Mlp(lambda m, x: swiglu(m, x) + m.steering), torch.randn(8, 32)
    model.steering = torch.zeros(())
    before = qmm.torch.offload(model, client)(x)
    model.steering.fill_(1)
    assert error(model(x), before + 1) < 0.01


def test_an_mlp_that_the_server_refuses_goes_layer_by_layer(client, sent):
    model = Mlp(swiglu)
    for name, activations in (("gate", "fp8_row"), ("up", "bf16"), ("down", "bf16")):
        layer = model.get_submodule(name)
        client.put_weights(
            f"{name}.weight", layer.weight, "fp8_row", bias=layer.bias, activations=activations
        )
    qmm.torch.offload(model, client, format=None)
    sent.clear()
    model(torch.randn(2, 32))
    assert methods(sent) == ["ScaledGemm"] * 3


def add_an_identity_expert(experts):
    class WithIdentity(type(experts)):
        def forward(self, x, ids, weights):
            extra = ids == self.num_experts
            y = super().forward.__wrapped__(self, x, ids, weights)
            return y + x * (weights * extra).sum(-1, keepdim=True)

    experts.__class__ = WithIdentity


def answer_in_float32(experts):
    class InFloat32(type(experts)):
        def forward(self, x, ids, weights):
            return super().forward.__wrapped__(self, x.float(), ids, weights)

    experts.__class__ = InFloat32


@pytest.mark.parametrize(
    "change",
    [
        add_an_identity_expert,
        answer_in_float32,
        lambda experts: experts.add_module("act_fn", nn.Mish()),
        lambda experts: experts.act_fn.register_forward_hook(lambda _, x, y: -y),
        lambda experts: setattr(experts, "forward", lambda x, *_: x),
    ],
)
def test_experts_of_another_formula_stay_and_are_reported(client, granite, change):
    experts = feed_forward_block(granite).experts
    change(experts)
    with pytest.warns(UserWarning, match="gate_up_proj"):
        qmm.torch.offload(granite, client)
    assert feed_forward_block(granite).experts is experts


def test_routers_stay_and_patterns_choose_experts(client):
    model = small_model("qwen2_moe")
    block = feed_forward_block(model)
    with warnings.catch_warnings(action="error", category=UserWarning):
        qmm.torch.offload(model, client, exclude="experts")
    assert type(block.shared_expert_gate) is nn.Linear
    assert not isinstance(block.experts, qmm.torch.RemoteExperts)
    qmm.torch.offload(model, client, include="experts")
    assert isinstance(block.experts, qmm.torch.RemoteExperts)
