"""Times decoding in CUDA graphs, on some of a large model's layers with random weights.

Usage: PYTHONPATH=client/python:tests/server python THIS_FILE QMM_SERVER

`llama` serves every linear layer of Llama-3-8B from the same GPU, beside the same layers local in
BF16; start MPS's daemon first. `qwen` keeps Qwen3-30B's attention on the GPU and serves its experts
from the CPU in MXFP4, beside the time that reading them takes. The layers are transformers' own.
"""

import argparse
import copy
import statistics
import time

import torch
from server_process import ServerProcess
from transformers import LlamaConfig, Qwen3MoeConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeDecoderLayer

import qmm.torch

HEADS = {"num_attention_heads": 32, "head_dim": 128, "attn_implementation": "sdpa"}
LLAMA = LlamaConfig(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, **HEADS)
QWEN = Qwen3MoeConfig(
    hidden_size=2048,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
    num_key_value_heads=4,
    **HEADS,
)
CONTEXT = PREFILL = 512  # tokens
STEPS, TURNS = 20, 7


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Cache:
    """Full, so that each step writes over the last position."""

    def __init__(self, config, batch):
        self._both = random(2, batch, config.num_key_value_heads, CONTEXT, config.head_dim)

    def update(self, keys, values, *_, **__):
        self._both[0, :, :, -1:], self._both[1, :, :, -1:] = keys, values
        return self._both[0], self._both[1]


def make_layers(kind, config, count):
    with torch.device("cuda"):
        layers = torch.nn.ModuleList(kind(config, 0).bfloat16() for _ in range(count))
    for parameter in layers.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=0.02)
    return layers.eval()


def forward(layers, config, batch, tokens):
    """A function that runs new random inputs, and so new experts, through the layers."""
    x, angles = random(batch, tokens, config.hidden_size), random(batch, tokens, config.head_dim)
    rotation = angles.cos(), angles.sin()
    caches = [Cache(config, batch) if tokens == 1 else None for _ in layers]

    def run():
        y = x.normal_()
        for layer, cache in zip(layers, caches, strict=True):
            y = layer(y, None, None, cache, position_embeddings=rotation)
        return y

    return run


def decode_step(layers, config, batch):
    run, graph = forward(layers, config, batch, 1), torch.cuda.CUDAGraph()
    run()
    with torch.cuda.graph(graph):
        y = run()
    graph.replay()
    assert y.isfinite().all()
    return lambda keep=run: graph.replay()  # a graph does not keep its inputs alive


def micros(*steps, repeats=STEPS):
    """Each step's median, from turns."""

    def turn(step):
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats * 1e6

    turns = [[turn(step) for step in steps] for _ in range(TURNS)]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def llama(client, count):
    local = make_layers(LlamaDecoderLayer, LLAMA, count)
    for format in ("fp8_row", "nvfp4"):
        served = qmm.torch.offload(copy.deepcopy(local), client, format, strict=True)
        for batch in (1, 32):
            ours, theirs = micros(*(decode_step(side, LLAMA, batch) for side in (served, local)))
            client.synchronize()
            times = f"{ours / count:.0f} us a layer served, {theirs / count:.0f} local"
            print(f"llama, {format}, batch {batch}: {times}: {theirs / ours:.2f}x", flush=True)


def qwen(client, count):
    layers = make_layers(Qwen3MoeDecoderLayer, QWEN, count)
    qmm.torch.offload(layers, client, "mxfp4", include="experts", strict=True)
    (decode,) = micros(decode_step(layers, QWEN, 1))
    (prefill,) = micros(forward(layers, QWEN, 1, PREFILL), repeats=1)
    client.synchronize()

    torch.set_num_threads(CORES)
    memory = torch.ones(1 << 28)
    bytes_per_micro = memory.nbytes / micros(memory.sum, repeats=1)[0]
    experts = QWEN.num_experts_per_tok * 3 * QWEN.hidden_size * QWEN.moe_intermediate_size * 17 / 32
    reading, decode, prefill = experts / bytes_per_micro, decode / count, prefill / count
    bound = f"reading its experts at {bytes_per_micro / 1000:.0f} GB/s takes {reading:.0f}"
    print(f"qwen, batch 1: {decode:.0f} us a layer, where {bound}: {reading / decode:.2f}x")
    print(f"qwen, prefill of {PREFILL} tokens, eager: {prefill:.0f} us a layer", flush=True)


CORES = torch.get_num_threads()  # before offload leaves them to the server
ROWS = {"llama": (llama, "cuda"), "qwen": (qwen, "cpu")}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", help="the path of qmm-server")
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--layers", type=int, default=4, help="two already overflow the caches")
    args = parser.parse_args()
    for measure, backend in map(ROWS.get, args.rows):
        with (
            ServerProcess(args.program, f"--backend={backend}", "--allow_shared_memory") as server,
            qmm.Client(server.address, restore_weights=False) as client,
        ):
            measure(client, args.layers)


if __name__ == "__main__":
    main()
