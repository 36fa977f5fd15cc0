"""Checkpoints from the real compressed-tensors and ModelOpt, and ours in transformers."""

import copy

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from samples import resident_values
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import qmm

INPUT_AMAX = torch.tensor(3.0)


def linear_layers(model):
    return {
        f"{name}.weight": module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    }


def calibrate(layer):
    """Fills in a layer's scales from the extremes of its blocks, as llm-compressor does."""
    scheme, w = layer.quantization_scheme, layer.weight.detach()
    rows, cols = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    blocks = w.reshape(rows, -1, cols, w.shape[1] // cols)
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = global_scale = generate_gparam(w.min(), w.max())
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, _ = calculate_qparams(low, high, scheme.weights, global_scale)
    layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.data = generate_gparam(-INPUT_AMAX, INPUT_AMAX)
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(INPUT_AMAX / 448)


def dequantized_by_transformers(folder, dtype):
    config = CompressedTensorsConfig(dequantize=True)
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=config, output_loading_info=True
    )
    assert not loading["missing_keys"]
    return model


def assert_same_weights(client, expected, rtol):
    assert {info.name for info in client.list_weights()} == expected.keys()
    for name, w in expected.items():
        np.testing.assert_allclose(resident_values(client, name), w.detach().float(), rtol=rtol)


@pytest.mark.parametrize(
    ("preset", "format", "activations"),
    [
        ("FP8", "fp8_tensor", qmm.QuantizeOptions("fp8_tensor", pytest.approx(3 / 448))),
        ("FP8_DYNAMIC", "fp8_row", qmm.QuantizeOptions("fp8_row")),
        ("FP8_BLOCK", "fp8_128x128", qmm.QuantizeOptions("fp8_1x128")),
        ("NVFP4", "nvfp4", qmm.QuantizeOptions("nvfp4", pytest.approx(3 / 2688))),
        ("NVFP4A16", "nvfp4", qmm.QuantizeOptions("bf16")),
        ("MXFP4", "mxfp4", qmm.QuantizeOptions("mxfp4", mx_scale_rule="even")),
        ("MXFP8", "mxfp8", qmm.QuantizeOptions("mxfp8", mx_scale_rule="rceil")),
    ],
)
def test_compressed_tensors(cli, client, llama, tmp_path, preset, format, activations):
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(llama, config)
    layers = linear_layers(llama)
    for layer in layers.values():
        calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(llama)
    compressor.compress_model(llama)
    llama.save_pretrained(tmp_path / "m", max_shard_size="300KB")
    compressor.update_config(tmp_path / "m")

    cli("put", "m")
    for info in client.list_weights():
        assert (info.format, info.activations) == (format, activations)
    compressor.decompress_model(llama)
    # The package decompresses NVFP4 in BF16, which rounds the scale and then the product.
    rtol = 2**-7 if format == "nvfp4" else 2**-22
    assert_same_weights(client, {name: layer.weight for name, layer in layers.items()}, rtol)


@pytest.mark.parametrize(
    ("recipe", "format"), [("FP8_DEFAULT_CFG", "fp8_tensor"), ("NVFP4_DEFAULT_CFG", "nvfp4")]
)
def test_modelopt(cli, client, llama, tokens, tmp_path, recipe, format):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from safetensors.torch import load_file

    names = list(linear_layers(llama))
    mtq.quantize(llama, copy.deepcopy(getattr(mtq, recipe)), lambda model: model(tokens))
    export_hf_checkpoint(llama, export_dir=tmp_path / "m")
    stored = load_file(tmp_path / "m/model.safetensors")

    def dequantized(name):
        codes, scale = stored[name], stored[f"{name}_scale"]
        if format == "fp8_tensor":
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        shape = torch.Size((codes.shape[0], 2 * codes.shape[1]))
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scale, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16}
        )

    cli("put", "m")
    for info in client.list_weights():
        input_scale = stored[info.name.replace("weight", "input_scale")].item()
        assert (info.format, info.activations) == (format, qmm.QuantizeOptions(format, input_scale))
    assert_same_weights(client, {name: dequantized(name) for name in names}, 2**-22)


@pytest.mark.parametrize(
    "format", ["fp8_tensor", "fp8_row", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4"]
)
def test_transformers_loads_what_quantize_wrote(cli, client, llama, tokens, tmp_path, format):
    llama.to(torch.bfloat16).save_pretrained(tmp_path / "in", max_shard_size="500KB")
    cli("quantize", "in", "out", f"--format={format}")
    cli("put", "out")
    layers = linear_layers(dequantized_by_transformers(tmp_path / "out", torch.bfloat16))
    assert_same_weights(client, {name: layer.weight for name, layer in layers.items()}, 2**-7)

    with torch.no_grad():  # and as most users load it
        logits = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits
        dense = llama(tokens).logits
    assert (logits - dense).norm() / dense.norm() < (0.4 if "fp4" in format else 0.15)
