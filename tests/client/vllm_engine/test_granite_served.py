"""Granite from one server's NVFP4 weights, through `vllm serve` and through transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from engine import VllmServe
from server_process import ServerProcess
from simulation import distance, log_probabilities, perplexity, round_in_place
from transformers import AutoModelForCausalLM, AutoTokenizer

import qmm

BUILD = Path(os.environ.get("QMM_BUILD_DIR", Path(__file__).parents[3] / "build"))
SERVER = BUILD / "bin/qmm-server"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# A process of its own, to measure its memory.
TRANSFORMERS = """
import json, re, sys, torch, transformers.models.granitemoe.modeling_granitemoe
from qmm import Client
from qmm.torch import from_pretrained
from simulation import log_probabilities

def memory(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

folder, address, tokens, prompt = json.load(sys.stdin)
imports = memory("VmRSS")
model = from_pretrained(folder, Client(address), None, dtype=torch.float32)
print(json.dumps({
    "peak": memory("VmHWM") - imports,
    "unserved": sum(each.nbytes for each in model.parameters()),
    "scores": log_probabilities(model, tokens).tolist(),
    "reply": model.generate(torch.tensor([prompt]), max_new_tokens=10)[0, len(prompt):].tolist(),
}))
""".lstrip()


@pytest.fixture(scope="module")
def loaded(granite):
    flags = ["--allow_shared_memory", f"--weights={granite}", "--weights_format=nvfp4"]
    with ServerProcess(SERVER, "--backend=cpu", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def vllm(granite, loaded):
    program, flags = Path(sys.executable).with_name("vllm"), ["--quantization", "qmm"]
    env = {"QMM_SERVER": loaded.address}
    with VllmServe(program, granite, *flags, "--dtype=float32", env=env) as engine:
        yield engine


@pytest.fixture(scope="module")
def tokenizer(granite):
    return AutoTokenizer.from_pretrained(granite)


@pytest.fixture(scope="module")
def tokens(tokenizer):
    """Of Python's language reference, which the model does not know by heart."""
    return tokenizer(" ".join(topics["execmodel"].split())).input_ids[:384]


@pytest.fixture(scope="module")
def references(granite, loaded, tokens):
    """The log-probabilities of the dense model, and of the simulation."""
    model = AutoModelForCausalLM.from_pretrained(granite, dtype=torch.float32)
    dense = log_probabilities(model, tokens)
    with qmm.Client(loaded.address) as client:
        return dense, log_probabilities(round_in_place(model, client, "nvfp4"), tokens)


def assert_as_simulated(scores, references):
    """The server rounds activations to BF16, and that changes a few tokens' choice of experts."""
    dense, simulated = references
    print(
        f"perplexity {perplexity(scores):.3f}, simulated {perplexity(simulated):.3f}, dense"
        f" {perplexity(dense):.3f}; log-probabilities {distance(scores, simulated):.4f} from the"
        f" simulation's, {distance(scores, dense):.4f} from the dense model's"
    )
    assert perplexity(scores) == pytest.approx(perplexity(simulated), rel=0.01)
    assert distance(scores, simulated) < 0.1 * distance(dense, simulated)


def test_vllm_serve(vllm, references, tokens):
    vllm.wait_until_ready()
    assert f"qmm serves {24 * (4 + 2 * 32)} matrices" in vllm.log()
    # Once, since the engine's process inherits it.
    assert vllm.log().count("qmm sets OMP_WAIT_POLICY=passive") == 1
    with vllm.post("completions", prompt=tokens, max_tokens=1, prompt_logprobs=0) as reply:
        entries = json.load(reply)["choices"][0]["prompt_logprobs"]
    scores = [
        entry[str(token)]["logprob"] for entry, token in zip(entries[1:], tokens[1:], strict=True)
    ]
    assert_as_simulated(torch.tensor(scores), references)
    with vllm.post("chat/completions", messages=QUESTION, max_tokens=10, temperature=0) as reply:
        assert "Paris" in json.load(reply)["choices"][0]["message"]["content"]


def test_from_pretrained(granite, loaded, references, tokenizer, tokens):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    given = json.dumps([granite, loaded.address, tokens, prompt])
    output = subprocess.check_output(
        [sys.executable, "-c", TRANSFORMERS], input=given, text=True, cwd=Path(__file__).parent
    )
    result = json.loads(output)
    assert_as_simulated(torch.tensor(result["scores"]), references)
    assert "Paris" in tokenizer.decode(result["reply"])
    print(f"peak {result['peak'] / 1e6:.0f} MB, unserved {result['unserved'] / 1e6:.0f} MB")
    assert result["unserved"] < 210e6  # the embedding, the routers and the norms
    assert result["peak"] < result["unserved"] + 300e6
