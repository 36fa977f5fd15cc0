"""The process holds no more memory than it has a use for."""

import os
from pathlib import Path

import pytest
from channel_client import SIZE, Channel
from harness import ones, wait_until

RESIDENT = "process_resident_memory_bytes"


def test_freed_heap_memory_goes_back_to_the_system(start):
    server = start("--backend=cpu")
    if "libasan" in Path(f"/proc/{server.process.pid}/maps").read_text():
        pytest.skip("AddressSanitizer has an allocator of its own")
    # Matrices this small live on the heap. Those that stay keep free() from shrinking it.
    matrix, count = ones(192, 1024), 400
    for index in range(count):
        server.client.put(f"w{index}", matrix)
    before = server.metrics()
    for index in range(0, count, 2):
        server.client.call("DeleteWeights", name=f"w{index}")
    freed = before["qmm_resident_bytes"] / 2
    wait_until(lambda: server.metrics()[RESIDENT] < before[RESIDENT] - 0.75 * freed)


def test_a_channel_takes_pages_only_as_they_are_used(start):
    channel = Channel(start("--backend=cpu", "--allow_shared_memory").client)
    assert os.fstat(channel.fd).st_blocks * 512 < SIZE / 2
    channel.close()
