"""Times decoding in real engines, served by qmm and local in BF16, in turns.

Usage: PYTHONPATH=client/python:tests/server:tests/client/vllm_engine python THIS_FILE QMM_SERVER

The rows are smollm2 (FP8) and granite (NVFP4) in transformers, workers (four processes with Granite
each), and vllm (Granite through `vllm serve`, for which .cache/vllm/bin/python must run this). A
turn decodes from a prompt of one token, and is timed by the caller. Settings are the defaults,
except that local workers divide the cores among themselves, which is faster.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from engine import VllmServe
from huggingface_hub import snapshot_download
from server_process import ServerProcess

SMOLLM2 = ("HuggingFaceTB/SmolLM2-135M-Instruct", "fp8_row")
GRANITE = ("ibm-granite/granite-3.1-1b-a400m-instruct", "nvfp4")
ROWS = {"smollm2": SMOLLM2, "granite": GRANITE, "workers": GRANITE, "vllm": GRANITE}
WORKERS = 4
FIRST_TOKEN = 1000  # each worker starts from another, so that they choose different experts
PAUSE_SECONDS = 0.25  # longer than OpenMP's threads spin after the turn before


def work(pipe, folder, format, address, device, threads):
    """Decodes as many tokens as it is told, with the model local if there is no address."""
    import torch
    from transformers import AutoModelForCausalLM, logging

    import qmm.torch

    logging.disable_progress_bar()
    if address:
        model = qmm.torch.from_pretrained(folder, qmm.Client(address), format, strict=True)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        torch.set_num_threads(threads or torch.get_num_threads())
    model.to(device).generation_config.eos_token_id = None  # so that every turn is as long
    while True:
        first, count = pipe.recv()
        prompt = torch.tensor([[first]], device=device)
        mask = torch.ones_like(prompt)
        output = model.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False)
        pipe.send(len(output[0].tolist()) - 1)


class Transformers:
    def __init__(self, count, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipes, self._workers = [], []
        for _ in range(count):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._workers.append(context.Process(target=work, args=(theirs, *arguments)))
            self._workers[-1].start()
            theirs.close()  # so that a worker's failure ends the wait for it
        self.pids = [worker.pid for worker in self._workers]

    def close(self):
        for worker in self._workers:
            worker.kill()
            worker.join()

    def decode(self, count):
        for index, pipe in enumerate(self._pipes):
            pipe.send((FIRST_TOKEN + 100 * index, count))
        return sum(pipe.recv() for pipe in self._pipes)


class Vllm(VllmServe):
    def __init__(self, folder, address):
        flags = ["--quantization", "qmm"] if address else []
        program = Path(sys.executable).with_name("vllm")
        super().__init__(program, folder, *flags, env={"QMM_SERVER": address or ""})
        self.pids = [self.process.pid]

    def decode(self, count):
        self.wait_until_ready()
        request = {"prompt": [FIRST_TOKEN], "temperature": 0, "ignore_eos": True}
        with self.post("completions", max_tokens=count, **request) as reply:
            return json.load(reply)["usage"]["completion_tokens"]


def memory(pids):
    """Of the processes and their children. Proportional size counts a shared page once."""
    parents = [psutil.Process(pid) for pid in pids]
    sizes = [p.memory_full_info() for each in parents for p in (each, *each.children(True))]
    resident, proportional = (sum(getattr(s, key) for s in sizes) / 1e9 for key in ("rss", "pss"))
    return f"{resident:.2f} GB resident, {proportional:.2f} GB proportional"


def llama_cpp(args):
    """Tokens a second in one turn of its own benchmark, which has no Python around it."""
    flags = ["-m", args.gguf, "-p", 0, "-n", args.tokens, "-r", 1, "-o", "json"]
    flags += ["-t", len(os.sched_getaffinity(0))]
    (result,) = json.loads(subprocess.check_output([args.llama_bench, *map(str, flags)]))
    return result["avg_ts"]


def compare(sides, server, args, with_llama_cpp):
    rates = collections.defaultdict(list)
    for side in sides.values():
        side.decode(args.tokens)  # waits for it to load, and warms it up
    for _ in range(args.turns):
        for name, side in sides.items():
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            rates[name].append(side.decode(args.tokens) / (time.perf_counter() - start))
        if with_llama_cpp:
            time.sleep(PAUSE_SECONDS)
            rates["llama.cpp"].append(llama_cpp(args))
    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, each in rates.items():
        spread = f"{medians[name]:.1f} tokens/s ({min(each):.1f} to {max(each):.1f})"
        print(f"  {name}: {spread}" + (f"; {memory(sides[name].pids)}" if name in sides else ""))
    print(f"  the server: {memory([server.process.pid])}")
    print(f"  served over local: {medians['served'] / medians['local']:.2f}x", flush=True)


def start(row, folder, address, args):
    if row == "vllm":
        return Vllm(folder, address)
    count = WORKERS if row == "workers" else 1
    threads = max(len(os.sched_getaffinity(0)) // count, 1) if count > 1 else None
    return Transformers(count, folder, ROWS[row][1], address, args.device, threads)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", help="the path of qmm-server")
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="of both sides")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=24, help="in a turn")
    parser.add_argument("--gguf", help="Granite for llama.cpp, which is then timed beside it")
    parser.add_argument("--llama_bench", default="llama-bench", help="the path of that program")
    args = parser.parse_args()
    for model, format in dict.fromkeys(ROWS[row] for row in args.rows):
        folder = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        flags = [f"--backend={args.device}", f"--weights={folder}", f"--weights_format={format}"]
        with ServerProcess(args.program, "--allow_shared_memory", *flags) as server:
            for row in (row for row in args.rows if ROWS[row] == (model, format)):
                print(f"{row}: {model} in {format}", flush=True)
                with contextlib.ExitStack() as stack:
                    sides = {
                        name: stack.enter_context(
                            contextlib.closing(start(row, folder, address, args))
                        )
                        for name, address in (("served", server.address), ("local", None))
                    }
                    compare(sides, server, args, with_llama_cpp=row == "granite" and args.gguf)


if __name__ == "__main__":
    main()
