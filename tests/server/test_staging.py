"""StageWeights: an upload that changes nothing until its commit."""

import queue

import numpy as np
import pytest
import wire
from harness import F32, TIMEOUT, fails, ones, product, sums

STAGE, COMMIT = {"stage": {}}, {"commit": {}}


def part(name="ones", value=2, rows=4, replace=True):
    weights = wire.operand(np.full((rows, 16), value, F32), "FP8_TENSOR")
    return {"part": {"name": name, "weights": weights, "replace": replace}}


class Staged:
    def __init__(self, client, first, timeout=TIMEOUT):
        self.requests = queue.SimpleQueue()
        self.call = client.stub("StageWeights")(iter(self.requests.get, None), timeout=timeout)
        self.requests.put(first)
        self.requests.put(STAGE)
        self.weights = next(self.call).weights

    def end(self, *steps):
        for step in (*steps, None):
            self.requests.put(step)
        assert list(self.call) == []


def value_of(client):
    (total,) = sums(client.call("ScaledGemm", **product(1)))
    return round(total / 16)


def test_calls_see_the_old_weights_until_the_commit(start):
    server = start().with_ones()
    before = server.client.call("ListWeights")
    staged = Staged(server.client, part())
    assert value_of(server.client) == 1 and server.client.call("ListWeights") == before
    staged.end(COMMIT)
    assert value_of(server.client) == 2
    assert list(server.client.call("ListWeights").weights) == [staged.weights]
    assert server.metrics()["qmm_resident_bytes"] == staged.weights.device_bytes
    server.wait_for("qmm_upload_bytes", 0)


@pytest.mark.parametrize("ending", ["close", "cancel", "deadline", "stall", "part", "stage"])
def test_any_other_ending_discards_them(start, ending):
    server = start(f"--stall_timeout={'3s' if ending == 'stall' else '1h'}").with_ones()
    staged = Staged(server.client, part(), {"deadline": 3, "stall": None}.get(ending, TIMEOUT))
    if ending == "close":
        fails("CANCELLED", "without a commit", staged.end)
    elif ending == "cancel":
        staged.call.cancel()
    elif ending in ("part", "stage"):
        fails("INVALID_ARGUMENT", "expected commit", staged.end, {ending: {}}, COMMIT)
    server.wait_for("qmm_upload_bytes", 0)
    assert value_of(server.client) == 1
    staged.requests.put(None)


def test_a_deadline_lets_them_wait_past_the_stall_timeout(start):
    server = start("--stall_timeout=3s").with_ones()
    patient, stalled = Staged(server.client, part()), Staged(server.client, part(value=3), None)
    fails("CANCELLED", "", list, stalled.call)
    stalled.requests.put(None)
    patient.end(COMMIT)
    assert value_of(server.client) == 2


@pytest.mark.parametrize(
    ("steps", "code", "text"),
    [
        ([COMMIT], "INVALID_ARGUMENT", "expected part or stage"),
        ([part(), COMMIT], "INVALID_ARGUMENT", "expected part or stage"),
        ([{}], "INVALID_ARGUMENT", "expected part or stage"),
        ([STAGE], "INVALID_ARGUMENT", "without a message"),
        ([part()], "CANCELLED", "without a commit"),
        ([part(value=np.nan), STAGE, COMMIT], "INVALID_ARGUMENT", "NaN"),
        ([part(replace=False), STAGE, COMMIT], "ALREADY_EXISTS", "holds other weights"),
    ],
)
def test_a_bad_upload_is_refused_before_it_is_staged(client, steps, code, text):
    fails(code, text, next, client.stub("StageWeights")(iter(steps), timeout=TIMEOUT))
    assert value_of(client) == 1


def test_their_room_is_reserved_once_for_each_name(start):
    server = start("--max_resident_bytes=3KiB")
    client, other = server.client, ones(128, 16)  # of 2 KiB
    first, second = (Staged(client, part("w", value, rows=128)) for value in (2, 3))
    fails("RESOURCE_EXHAUSTED", "--max_resident_bytes", client.put, "other", other)
    first.end(COMMIT)
    client.call("DeleteWeights", name="w")
    fails("RESOURCE_EXHAUSTED", "--max_resident_bytes", client.put, "other", other)
    fails("CANCELLED", "", second.end)
    server.wait_for("qmm_upload_bytes", 0)
    client.put("other", other)


def test_a_commit_without_replace_loses_to_an_upload_that_came_between(start):
    client = start().client
    staged = Staged(client, part(replace=False))
    client.put("ones", ones(4, 16))
    fails("ALREADY_EXISTS", "holds other weights", staged.end, COMMIT)
    assert value_of(client) == 1


def test_a_drain_does_not_wait_for_a_commit(start):
    server = start()
    staged = Staged(server.client, part())
    assert server.stop() == 0 and "--drain_timeout" not in server.log()
    fails("UNAVAILABLE", "shutting down", staged.end)
