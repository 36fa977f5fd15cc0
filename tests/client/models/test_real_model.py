"""Small real models, from their folders to generated text."""

import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from hub import DISTILGPT2, SMOLLM2, download
from layers import rounded
from safetensors import safe_open
from samples import assert_product, normal
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import qmm.torch

ROOT = Path(__file__).parents[3]
TEXT = ROOT / "docs/examples/gettysburg.txt"
LAYER = "model.layers.7.mlp.down_proj.weight"
LINEAR = (torch.nn.Linear, Conv1D)


def perplexity(model, folder):
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT.read_text(), return_tensors="pt").input_ids
    with torch.no_grad():
        return math.exp(model(tokens, labels=tokens).loss)


class Simulated(torch.nn.Module):
    """A linear layer with the NumPy oracle's quantization, multiplied locally in float32."""

    def __init__(self, layer, format):
        super().__init__()
        self.w = rounded(layer.weight.T if isinstance(layer, Conv1D) else layer.weight, format)
        self.bias = layer.bias

    def forward(self, x):
        return torch.nn.functional.linear(x, self.w, self.bias)


def simulation(folder, kinds, format):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, kinds):
            model.set_submodule(name, Simulated(layer, format))
    return model


@pytest.mark.parametrize(("format", "noise"), [("FP8_ROW", 0.03), ("NVFP4", 0.11)])
def test_put_and_gemm_match_numpy(cli, smollm2, format, noise):
    assert "loaded 211 layers" in cli("put", smollm2, f"--format={format}")
    with safe_open(f"{smollm2}/model.safetensors", "pt") as file:
        w = file.get_tensor(LAYER).float().numpy()
    x = normal(16, w.shape[1])
    y = cli.gemm(LAYER, x)
    assert_product(y, x, oracle.quantize(w, format))
    error = np.linalg.norm(y - x @ w.T) / np.linalg.norm(x @ w.T)
    print(f"{format}: {error:.2%} from the unquantized product")
    assert error < noise


@pytest.mark.parametrize("format", ["FP8_ROW", "MXFP4", "NVFP4"])
@pytest.mark.parametrize("model", [SMOLLM2, DISTILGPT2])
def test_perplexity_is_within_a_percent_of_a_local_simulation(client, model, format):
    """In float32: in BF16, whether gate and up are rounded moves SmolLM2 by a percent."""
    folder = download(model)
    local = simulation(folder, LINEAR, format)
    remote = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    qmm.torch.offload(remote, client, format)
    assert not any(isinstance(module, LINEAR) for module in remote.modules())
    served, simulated = perplexity(remote, folder), perplexity(local, folder)
    print(f"{format}: perplexity {served:.3f} served, {simulated:.3f} simulated")
    assert served == pytest.approx(simulated, rel=0.01)


def test_from_pretrained_takes_what_put_loaded(cli, client):
    folder = download(DISTILGPT2)
    cli("put", DISTILGPT2, "--format=fp8_row")
    loaded = client.list_weights()
    served = qmm.torch.from_pretrained(DISTILGPT2, client, exclude="lm_head")
    assert len(client.list_weights()) == len(loaded)
    local = simulation(folder, Conv1D, "FP8_ROW")
    assert perplexity(served, folder) == pytest.approx(perplexity(local, folder), rel=0.01)
    assert sum(info.calls > 0 for info in client.list_weights()) == 6 * 4


def test_transformers_runs_the_converted_model(cli, client, smollm2, tmp_path):
    cli("quantize", smollm2, "out", "--format=nvfp4")
    cli("put", "out")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ours = qmm.torch.offload(AutoModelForCausalLM.from_pretrained(smollm2), client, format=None)
    assert perplexity(theirs, tmp_path / "out") == pytest.approx(
        perplexity(ours, smollm2), rel=0.02
    )


def test_the_example_generates_text(server, client, smollm2, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "client/python"))
    example = [sys.executable, ROOT / "docs/examples/generate.py", f"--server={server.address}"]
    words = [f"--model={smollm2}", "--tokens=16", "What is the capital of France?"]
    output = subprocess.check_output([*example, *words], text=True)
    assert re.search(r"Paris.*tokens/s", output, re.DOTALL)
    assert len(client.list_weights()) == 211
