"""`from_pretrained` serves a checkpoint's layers without loading them, and only its own."""

import copy
import json
import os
import pickle

import pytest
import torch
from families import small_model
from layers import error
from safetensors.torch import load_file, save_file
from transformers import (
    DistilBertConfig,
    DistilBertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    T5Config,
    T5EncoderModel,
)

import qmm
import qmm.torch
from qmm.torch import RemoteExperts, RemoteLinear, _identity

DOWN = "model.layers.0.mlp.down_proj.weight"
FORMATS = ["fp8_tensor", "fp8_row", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4", "nvfp4_16x16"]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def program(cli, monkeypatch):
    monkeypatch.setenv("PATH", str(cli.program.parent), prepend=os.pathsep)


@pytest.fixture
def folder(llama, tmp_path):
    llama.save_pretrained(tmp_path / "m")
    return tmp_path / "m"


def held(client):
    return {info.name: info.digest for info in client.list_weights()}


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def prune(w):
    w[w.abs() < w.abs().quantile(0.3)] = 0


def gpt2():
    return GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=64, n_layer=1, n_head=2)).eval()


@pytest.mark.parametrize(
    "family", ["llama", "gpt_neox", "gpt2", "granitemoe", "qwen2_moe", "gpt_oss", "mixtral"]
)
def test_it_uploads_what_put_would_and_then_attaches(cli, client, tokens, tmp_path, family):
    model = gpt2() if family == "gpt2" else small_model(family)
    model.save_pretrained(tmp_path / "m", max_shard_size="200KB")
    first = qmm.torch.from_pretrained(tmp_path / "m", client, strict=True)
    uploaded = held(client)
    cli("put", "m", "--format=fp8_row")  # which fails if a name has other content
    assert uploaded.items() <= held(client).items()
    assert not client._catalog.writes

    second = qmm.torch.from_pretrained(tmp_path / "m", client, format=None, strict=True)
    expected = qmm.torch.offload(model, client)
    for served in (first, second):
        assert torch.equal(served(tokens).logits, expected(tokens).logits)
        assert [type(each) for each in served.modules()] == [type(e) for e in expected.modules()]
        assert not any(each.is_meta for each in (*served.parameters(), *served.buffers()))


def test_a_checkpoint_of_the_base_model_alone(client, tokens, tmp_path):
    model = gpt2()
    model.transformer.save_pretrained(tmp_path)
    served = qmm.torch.from_pretrained(tmp_path, client, strict=True)
    assert "h.0.attn.c_proj.weight" in held(client)
    assert torch.equal(served(tokens).logits, qmm.torch.offload(model, client)(tokens).logits)


def test_a_tied_head_with_a_bias_stays(client, tokens, tmp_path):
    config = DistilBertConfig(vocab_size=256, dim=64, hidden_dim=96, n_layers=1, n_heads=2)
    dense = DistilBertForMaskedLM(config).eval()
    dense.vocab_projector.bias.normal_()
    dense.save_pretrained(tmp_path)
    model = qmm.torch.from_pretrained(tmp_path, client, model_class=DistilBertForMaskedLM)
    assert error(model(tokens).logits, dense(tokens).logits) < 0.05


def test_layers_that_transformers_keeps_in_float32_keep_their_range(client, tokens, tmp_path):
    dense = T5EncoderModel(T5Config(vocab_size=256, d_model=64, d_ff=96, num_layers=1))
    dense.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(1e6)
    dense.save_pretrained(tmp_path)
    local = T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16)
    served = qmm.torch.from_pretrained(
        tmp_path, client, model_class=T5EncoderModel, dtype=torch.float16
    )
    x = torch.randn(2, 9, 64).half()
    expected, y = (each.encoder.block[0].layer[1](x) for each in (local, served))
    assert expected.abs().max() > torch.finfo(torch.float16).max
    assert y.dtype == torch.float32 and error(y, expected) < 0.1


class WithTable(LlamaForCausalLM):
    """As DeepSeek-V4 has, to route tokens by their ids."""

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Buffer(torch.arange(8).view(4, 2))


def test_a_table_of_integers_is_not_taken_for_codes(client, llama, tmp_path):
    WithTable(llama.config).save_pretrained(tmp_path)
    model = qmm.torch.from_pretrained(tmp_path, client, model_class=WithTable)
    assert model.table.flatten().tolist() == list(range(8))


def test_the_older_name_of_dtype(client, llama, tmp_path):
    llama.half().save_pretrained(tmp_path)
    assert qmm.torch.from_pretrained(tmp_path, client, torch_dtype="auto").dtype == torch.float16


def test_patterns_and_the_arguments_of_transformers(client, granite, tokens, tmp_path):
    granite.save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="include and exclude take"):
        qmm.torch.from_pretrained(tmp_path, client, exclude=None)
    model = qmm.torch.from_pretrained(
        tmp_path, client, include="experts", prefix="a/", dtype=torch.bfloat16, use_cache=False
    )
    assert (model.dtype, model.config.use_cache) == (torch.bfloat16, False)
    kinds = {type(each) for each in model.modules()}
    assert RemoteExperts in kinds and RemoteLinear not in kinds
    assert len(held(client)) == 8 and all(name.startswith("a/model.") for name in held(client))
    assert error(model(tokens).logits, granite(tokens).logits) < 0.05
    with pytest.raises(RuntimeError, match="qmm server"):
        model.save_pretrained(tmp_path / "out")


@pytest.mark.parametrize("put_first", [False, True])
def test_the_head_keeps_eight_bits(cli, client, folder, put_first):
    if put_first:
        cli("put", "m", "--format=nvfp4")
        assert type(qmm.torch.from_pretrained(folder, client, None).lm_head) is torch.nn.Linear
    for format in ("NVFP4", "NVFP4", None):
        model = qmm.torch.from_pretrained(folder, client, format)
        assert model.lm_head.weights.format == "fp8_row"
        assert model.model.layers[0].mlp.down_proj.weights.format == "nvfp4"
    cli("put", "m", "--format=nvfp4")


def test_another_format_on_the_server_is_used_with_a_warning(cli, client, folder):
    cli(
        "put", "m", "--format=mxfp4", "--mx_scale_rule=even", "--activations=mxfp4", "--include=mlp"
    )
    with pytest.warns(UserWarning, match="3 in mxfp4 with mxfp4 activations"):
        qmm.torch.from_pretrained(folder, client, "mxfp4", include="mlp")
    with pytest.warns(UserWarning, match="3 in mxfp4"):
        layer = qmm.torch.from_pretrained(folder, client).model.layers[0]
    assert (layer.mlp.up_proj.weights.format, layer.self_attn.o_proj.weights.format) == (
        "mxfp4",
        "fp8_row",
    )


def test_attaching_needs_no_right_to_change_weights(start_server, folder, tokens, tmp_path):
    for name in ("reader", "writer"):
        (tmp_path / name).write_text(name)
    server = start_server(
        f"--token_file={tmp_path}/reader", f"--write_token_file={tmp_path}/writer"
    )
    with qmm.Client(server.address, token="writer") as client:
        expected = qmm.torch.from_pretrained(folder, client)(tokens).logits
    with qmm.Client(server.address, token="reader") as client:
        assert torch.equal(qmm.torch.from_pretrained(folder, client)(tokens).logits, expected)
        with pytest.raises(qmm.Error, match=r"may not change.* lacks 'other/.* format=None"):
            qmm.torch.from_pretrained(folder, client, prefix="other/")


def test_a_model_says_why_it_can_no_longer_run(start_server, folder, tokens):
    with qmm.Client(start_server().address) as client:
        model = qmm.torch.from_pretrained(folder, client)
        other = torch.ones(model.model.layers[0].mlp.down_proj.weights.shape)
        client.put_weights(DOWN, other, "fp8_row", replace=True)
        with pytest.raises(qmm.Error, match="load the model again"):
            model(tokens)
    with pytest.raises(ValueError, match="the client is closed"):
        model(tokens)


@pytest.mark.parametrize("format", FORMATS)
def test_a_light_fine_tune_is_not_taken_for_the_model(cli, client, folder, format):
    cli("put", "m", f"--format={format}")
    qmm.torch.from_pretrained(folder, client, None)
    edit(folder, lambda tensors: tensors[DOWN].add_(torch.randn(256, 384), alpha=0.02 * 0.01))
    with pytest.raises(ValueError, match=f"{DOWN}.* is not from this checkpoint"):
        qmm.torch.from_pretrained(folder, client, None)


@pytest.mark.parametrize("format", FORMATS)
def test_a_matrix_of_several_bands_is_checked_to_its_last_row(cli, client, tmp_path, format):
    model, head = small_model("llama"), "lm_head.weight"
    model.resize_token_embeddings(20_003, mean_resizing=False)
    model.lm_head.weight[5].mul_(7)  # the tensor's scale comes from the first band
    model.lm_head.weight[-1].zero_()
    model.save_pretrained(tmp_path / "m")
    cli("put", "m", f"--format={format}", "--include=lm_head")
    (info,) = client.list_weights()
    assert _identity.scheme_of(
        client, info, load_file(tmp_path / "m/model.safetensors")[head].__getitem__
    )
    model.lm_head.weight[-1].add_(0.01)
    assert not _identity.scheme_of(client, info, model.lm_head.weight.detach().__getitem__)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t["gpt_neox.layers.0.attention.dense.weight"].mul_(2),
        lambda t: t["gpt_neox.layers.0.attention.dense.weight"].mul_(1.02),
        lambda t: t["gpt_neox.layers.0.attention.dense.weight"][9].mul_(1.25),
        lambda t: t["gpt_neox.layers.0.attention.dense.weight"][100, 3].add_(0.03),
        lambda t: prune(t["gpt_neox.layers.0.attention.dense.weight"]),
        lambda t: t["gpt_neox.layers.0.attention.dense.weight"][77].neg_(),
        lambda t: t["gpt_neox.layers.0.attention.dense.weight"][:, 32:64].zero_(),
        lambda t: t["gpt_neox.layers.0.attention.dense.bias"][5].add_(1e-3),
    ],
)
def test_other_weights_are_refused_before_any_upload(cli, client, tmp_path, change):
    small_model("gpt_neox").save_pretrained(tmp_path / "m")
    cli("put", "m", "--format=nvfp4", "--include=attention")
    before = held(client)
    edit(tmp_path / "m", change)
    with pytest.raises(ValueError, match=r"attention.dense.weight' is not from this checkpoint"):
        qmm.torch.from_pretrained(tmp_path / "m", client)
    assert held(client) == before
    qmm.torch.from_pretrained(tmp_path / "m", client, prefix="other/")


def test_a_matrix_with_a_nan_is_refused_by_name(cli, client, tmp_path):
    name = "gpt_neox.layers.0.attention.dense.weight"
    small_model("gpt_neox").save_pretrained(tmp_path / "m")
    cli("put", "m", "--format=nvfp4", "--include=attention")
    edit(tmp_path / "m", lambda t: t[name][100, 3].fill_(torch.nan))
    with pytest.raises(ValueError, match=f"{name}' is not from this checkpoint"):
        qmm.torch.from_pretrained(tmp_path / "m", client)
    with pytest.raises(qmm.Error, match=f"(?s)must be finite.*other/{name}"):
        qmm.torch.from_pretrained(tmp_path / "m", client, prefix="other/")


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("llama", "nvfp4"),
        ("granitemoe", "mxfp4"),
        ("qwen3_moe", "nvfp4"),
        ("hunyuan_v1_moe", "fp8_row"),
    ],
)
def test_a_quantized_checkpoint_goes_as_it_is(
    cli, client, program, tokens, tmp_path, family, format
):
    model = small_model(family)
    model.save_pretrained(tmp_path / "m")
    cli("quantize", "m", "out", f"--format={format}")
    served = qmm.torch.from_pretrained(tmp_path / "out", client, None, strict=True)
    assert {info.format for info in client.list_weights()} == {format}
    expected = qmm.torch.offload(model, client, None)
    assert torch.equal(served(tokens).logits, expected(tokens).logits)
    assert qmm.torch.from_pretrained(tmp_path / "out", client).lm_head.weights.format == "fp8_row"


def test_what_is_not_understood_in_a_quantized_checkpoint_is_refused(
    cli, client, folder, tmp_path, monkeypatch
):
    cli("quantize", "m", "out", "--format=fp8_row")
    out = tmp_path / "out"

    def refused(match, **options):
        with pytest.raises((ValueError, FileNotFoundError), match=match):
            qmm.torch.from_pretrained(out, client, **options)

    monkeypatch.setenv("PATH", str(tmp_path))
    refused("needs the `qmm` program")
    monkeypatch.setenv("PATH", str(cli.program.parent))
    refused("q_proj.weight is quantized, so it cannot stay here", exclude="q_proj")
    for extra, match in (
        ("model.layers.0.mlp.down_proj.smoothing", "cannot read .*down_proj.*smoothing"),
        ("model.norm.shift", "model.norm.shift"),
    ):
        edit(out, lambda tensors, extra=extra: tensors.update({extra: torch.ones(256)}))
        refused(match)
        edit(out, lambda tensors, extra=extra: tensors.pop(extra))
    assert not held(client)

    qmm.torch.from_pretrained(out, client)
    edit(out, lambda tensors: tensors[f"{DOWN}_scale"][3].mul_(1.01))
    refused("holds other weights")
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"]["quant_method"] = "unheard_of"
    (out / "config.json").write_text(json.dumps(config))
    refused("unheard_of")


@pytest.mark.parametrize("source", ["m", "out"])
def test_a_restarted_server_is_restored_from_the_files(
    cli, start_server, program, granite, tokens, tmp_path, source
):
    granite.save_pretrained(tmp_path / "m")
    cli("quantize", "m", "out", "--format=nvfp4")
    server = start_server()
    with qmm.Client(server.address) as client:
        qmm.torch.from_pretrained(tmp_path / source, client, "nvfp4")
        model = qmm.torch.from_pretrained(tmp_path / source, client, "nvfp4")  # attached
        expected = model(tokens).logits
        for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            server.close()
            server = start_server(f"--listen={server.address}")
            assert torch.equal(twin(tokens).logits, expected)
        assert not client._catalog.writes


@pytest.mark.parametrize("rule", ["rceil", "even"])
def test_a_restore_keeps_the_scale_rule(cli, client, folder, tokens, rule):
    cli("put", "m", "--format=mxfp4", f"--mx_scale_rule={rule}")
    model = qmm.torch.from_pretrained(folder, client, None)
    expected = model(tokens).logits
    client.delete_weights(DOWN)
    assert torch.equal(model(tokens).logits, expected)


@pytest.mark.parametrize(("source", "tensor"), [("m", DOWN), ("out", f"{DOWN}_scale")])
def test_files_that_changed_do_not_restore(cli, client, program, folder, tokens, source, tensor):
    cli("quantize", "m", "out", "--format=fp8_row")
    model = qmm.torch.from_pretrained(folder.with_name(source), client)
    client.delete_weights(DOWN)
    edit(folder.with_name(source), lambda tensors: tensors[tensor].mul_(2))
    with pytest.raises(ValueError, match="has changed"):
        model(tokens)
    assert DOWN not in held(client)


def test_a_pattern_that_matches_nothing_is_a_warning(client, llama, folder):
    with pytest.warns(UserWarning, match="'lmhead' matches no layer"):
        qmm.torch.from_pretrained(folder, client, exclude="lmhead")
    with pytest.warns(UserWarning, match="'atn' matches no layer"):
        qmm.torch.offload(llama, client, include="mlp,atn")


@pytest.mark.parametrize(("family", "include"), [("llama", "*"), ("mixtral", "experts")])
def test_offload_warns_of_another_models_weights(cli, client, tmp_path, recwarn, family, include):
    model = small_model(family)
    model.save_pretrained(tmp_path / "m")
    cli("put", "m", "--format=mxfp4")
    qmm.torch.offload(copy.deepcopy(model), client, None, include=include)
    assert not [each for each in recwarn if "unrelated" in str(each.message)]
    for parameter in model.parameters():
        parameter.normal_(std=0.02)
    with pytest.warns(UserWarning, match="is unrelated to this model's weights"):
        qmm.torch.offload(model, client, None, include=include)


def test_a_change_to_served_weights_is_a_warning(client, granite, tmp_path):
    granite.save_pretrained(tmp_path)
    model = qmm.torch.from_pretrained(tmp_path, client)
    ones = torch.nn.Parameter(torch.ones(256))
    for name, value in (("weight", ones), ("bias", ones), ("bias", None)):
        with pytest.warns(UserWarning, match=f"lm_head.{name} is on a qmm server"):
            setattr(model.lm_head, name, value)
    experts = {key: value for key, value in granite.state_dict().items() if "experts" in key}
    with pytest.warns(UserWarning, match=r"experts\.\w+ is on a qmm server"):
        model.load_state_dict(experts, strict=False)


def test_nothing_to_serve_is_an_error(client, folder):
    with pytest.raises(ValueError, match="quantized or on the server"):
        qmm.torch.from_pretrained(folder, client, None)
