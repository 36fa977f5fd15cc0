"""Times generation on SmolLM2-135M's architecture with random weights, so it downloads nothing.

Usage: PYTHONPATH=client/python:docs/examples:tests/server python THIS_FILE SERVER_PROGRAM cpu|cuda
"""

import copy
import sys

import torch
from generate import generate
from server_process import ServerProcess
from transformers import LlamaConfig, LlamaForCausalLM

import qmm
import qmm.torch

SMOLLM2 = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
    eos_token_id=None,
)


def check_device_memory(shared, inline):
    """The same calls must give the same bits through the server's GPU memory and in messages."""
    shared.put_weights("check", torch.randn(384, 512, device="cuda"), "fp8_row")
    for rows in (1, 3000, 7):
        x = torch.randn(rows, 512, device="cuda", dtype=torch.bfloat16)
        first = shared.gemm(x, "check")
        with torch.cuda.stream(torch.cuda.Stream()):  # the region passes from stream to stream
            shared.gemm(torch.zeros_like(x), "check")
        assert torch.equal(first.cpu(), inline.gemm(x.cpu(), "check"))
        for call in (
            lambda client, x: client.gemm(x, "check"),
            lambda client, x: client.multi_gemm(x, ["check"] * 2, activations="fp8_row")[1],
            lambda client, x: client.dequantize(client.quantize(x, "nvfp4")),
        ):
            y = call(shared, x)
            assert y.is_cuda
            assert torch.equal(y.cpu(), call(inline, x.cpu()))
    assert shared._regions.take_idle(x.device, 1), "the calls used no device region"
    print("device memory gives the same bits as messages")


def report(label, model, device):
    prompt = torch.arange(16, device=device)[None]
    generate(model, prompt, 2)
    print(f"{label}: {generate(model, prompt, 10)[1]:.1f} tokens/s", flush=True)


def main(program, device):
    torch.set_num_threads(1)
    with torch.device(device):
        model = LlamaForCausalLM(SMOLLM2).to(torch.bfloat16).eval()
    with (
        ServerProcess(program, f"--backend={device}", "--allow_shared_memory") as server,
        qmm.Client(server.address) as shared,
        qmm.Client(server.address, shared_memory=False) as inline,
    ):
        print(shared.server_info().device)
        if device == "cuda":
            check_device_memory(shared, inline)
        report("local bf16", model, device)
        for format in ("fp8_row", "mxfp4", "nvfp4"):
            report(format, qmm.torch.offload(copy.deepcopy(model), shared, format), device)
        report("fp8_row, in messages", qmm.torch.offload(model, inline), device)


if __name__ == "__main__":
    main(*sys.argv[1:])
