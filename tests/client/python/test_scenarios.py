"""One table of what can happen to replicas, and both clients held to it."""

import contextlib
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from conftest import BUILD, server_process
from samples import save

import qmm

# A number of replicas, and steps that are methods of Cluster. Every matrix holds a single value,
# which stands for its version.
SCENARIOS = {
    "a restarted server gets the upload back": (1, "put 1, restart 0, sees 1, hold 1"),
    "and again after the next restart": (1, "put 1, restart 0, sees 1, restart 0, sees 1"),
    "a replacement stays": (1, "put 1, other 0 2, fails FAILED_PRECONDITION, hold 2"),
    "a rollback stays": (1, "other 0 1, put 2, other 0 1, fails FAILED_PRECONDITION, hold 1"),
    "a rollback to the client's earlier upload stays": (
        1,
        "put 1, put 2, other 0 1, fails FAILED_PRECONDITION, hold 1",
    ),
    "a rollback after a restart stays": (
        1,
        "other 0 1, put 2, restart 0, other 0 1, fails FAILED_PRECONDITION, hold 1",
    ),
    "a deletion stays": (1, "put 1, erase 0, fails NOT_FOUND, hold -"),
    "a deletion after a restore stays": (
        1,
        "put 1, restart 0, sees 1, erase 0, fails NOT_FOUND, hold -",
    ),
    "the client's own deletion stays": (1, "put 1, delete, restart 0, fails NOT_FOUND, hold -"),
    "a server that restarts from an old checkpoint gets the replacement": (
        1,
        "restart 0 1, put 2, restart 0 1, sees 2, hold 2",
    ),
    "a server that restarts from another checkpoint keeps it": (
        1,
        "put 1, restart 0 3, fails FAILED_PRECONDITION, hold 3",
    ),
    "a restore outlasts the call that started it": (
        1,
        "put 1 1001, restart_gated 0, times_out, open_gate, await_hold 1",
    ),
    "an operation's weights are restored": (1, "use run_op, put 1, restart 0, sees 1"),
    "an operation never uses other weights": (
        1,
        "use run_op, put 2, other 0 1, fails FAILED_PRECONDITION",
    ),
    "a layer's matrices are restored": (1, "use feed_forward, put 2, restart 0, sees 2"),
    "a layer follows the client's replacement": (
        1,
        "use feed_forward, put 1, sees 1, put 2, sees 2",
    ),
    "a layer never uses other weights": (
        1,
        "use feed_forward, put 2, sees 2, other 0 1, fails FAILED_PRECONDITION, hold 1",
    ),
    "a layer that is partly the client's never uses what its upload replaced": (
        1,
        "use preloaded_layer, restart 0 1, sees 1, put 2, sees 2, restart 0 1, sees 2, hold 2",
    ),
    "even if the restart comes before its first call": (
        1,
        "use preloaded_layer, restart 0 1, put 2, restart 0 1, sees 2",
    ),
    "it never uses someone's replacement of the client's part": (
        1,
        "use preloaded_layer, restart 0 1, put 2, other 0 1, fails FAILED_PRECONDITION",
    ),
    "it follows changes to the other part": (
        1,
        "use preloaded_layer, put 2, fails NOT_FOUND, other 0 1 up, sees 2, other 0 2 up, sees 4",
    ),
    "it is served by replicas that differ in the other part": (
        2,
        "use preloaded_layer, put 2, other 1 2 up, sees 4, hold 2 2",
    ),
    "a layer's digest finds the replica that has it": (
        2,
        "other 0 1 up, other 1 1 up, other 0 1, other 1 2, pin 1, sees 2, pin 0, sees 1,"
        "other 0 3, fails FAILED_PRECONDITION",
    ),
    "a layer's digest does not keep the client's part from being restored": (
        1,
        "use preloaded_layer, restart 0 1, put 2, pin 0, restart 0 1, sees 2",
    ),
    "experts are restored": (1, "use experts, put 2, sees 2, restart 0, sees 2"),
    "and to a replica that was down": (
        2,
        "use experts, put 1, stop 0, put 2, restart 0, sees_until 2 2",
    ),
    "experts never use other weights": (
        2,
        "use experts, put 2, other 0 1, sees 2, other 1 1, fails FAILED_PRECONDITION, hold 1 1",
    ),
    "experts that are partly the client's follow changes to the other part": (
        1,
        "use experts, delete up0, put 2, fails NOT_FOUND, other 0 1 up0, sees 2, other 0 2 up0,"
        "sees 4",
    ),
    "a rollback that the client has seen outlasts a restart": (
        2,
        "restart 0 1, restart 1 1, put 2, other 0 1, other 1 1, fails FAILED_PRECONDITION,"
        "restart 0 1, restart 1 1, fails FAILED_PRECONDITION, hold 1 1",
    ),
    "so does a deletion": (
        1,
        "put 1, erase 0, fails NOT_FOUND, restart 0, fails NOT_FOUND, hold -",
    ),
    "a deletion stays if the first replica remembers it": (
        2,
        "put 1, erase 0, erase 1, restart 1, fails NOT_FOUND, hold - -",
    ),
    "or the last one": (2, "put 1, erase 0, erase 1, restart 0, fails NOT_FOUND, hold - -"),
    "changes reach every replica": (3, "put 1, hold 1 1 1, delete, hold - - -"),
    "a replica that was down catches up": (2, "stop 0, put 1, restart 0, sees_until 1 1"),
    "a frozen replica costs one wait and then catches up": (
        2,
        "put 1, freeze 0, put_layers 20, put 2, thaw 0, sees_until 2 2, reaches_all 3",
    ),
    "calls avoid a replica that someone changed": (2, "put 1, other 0 2, sees 1, hold 2 1"),
    "calls avoid a replica that lacks someone's weights": (2, "other 1 2, sees 2, hold - 2"),
    "calls go elsewhere during a slow restore": (
        2,
        "put 1 1001, restart_gated 0, sees_past_gate 1",
    ),
    "an upload that was replaced does not return": (
        2,
        "put 1, other 1 2, restart 0, fails NOT_FOUND FAILED_PRECONDITION, hold - 2",
    ),
}

X = np.ones((2, 64), np.float32)
EXACT = qmm.QuantizeOptions("fp8_tensor", static_scale=1.0)
LAYER = qmm.FeedForwardLayer(up="up", down="w", activation="relu")
# It has enough matrices for a restore to start with a listing. Tokens choose its first expert.
EXPERTS = qmm.FeedForwardLayer(up="up{}", down="w{}", expert_count=5, activation="relu")
# With shared memory, the scenarios of one replica go through a channel.
FLAGS = (f"--plugins={BUILD}/tests/plugin/plugins/libswiglu.so", "--allow_shared_memory")


@contextlib.contextmanager
def python_client(address, max_attempts=8):
    """Yields a function that runs a command of client_driver.cc, and gives its code and value."""

    def call(command, name, timeout, value=None, rows=None):
        if command == "put":
            weights = np.full((rows, 64), value, np.float32)
            client.put_weights(name, weights, EXACT, replace=True, timeout=timeout)
        elif command == "delete":
            client.delete_weights(name, timeout=timeout)
        elif command == "run_op":
            arguments = dict.fromkeys(("gate", "up", "down"), name)
            return client.run_op("swiglu", [X], arguments, timeout=timeout)[0][0, 0]
        elif command == "experts":
            return client.feed_forward(X, EXPERTS, [[0], [0]], X[:, :1], timeout=timeout)[0, 0]
        elif command.endswith("feed_forward"):
            return client.feed_forward(X, LAYER, weights_digest=value or "", timeout=timeout)[0, 0]
        else:
            return client.gemm(X, name, timeout=timeout)[0, 0]
        return 0

    def run(*command):
        try:
            return "OK", call(*command)
        except qmm.Error as error:
            return error.code.name, 0

    with qmm.Client(address, max_attempts=max_attempts) as client:
        yield run


@contextlib.contextmanager
def cpp_client(address, max_attempts=8):
    def run(*command):
        print(*command, file=process.stdin, flush=True)
        code, value = process.stdout.readline().split()
        return code, float(value)

    driver = [BUILD / "tests/client_driver", address, str(max_attempts)]
    pipe = subprocess.PIPE
    with subprocess.Popen(driver, stdin=pipe, stdout=pipe, text=True) as process:
        yield run
        process.stdin.close()
        assert process.wait(60) == 0  # even while a restore is stuck


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline


class Cluster:
    """Replicas, the client under test, and someone else who changes single replicas."""

    def __init__(self, stack, folder, replicas, connect):
        self._stack, self._folder, self._call, self._pin = stack, folder, "gemm", ()
        self._name = "w"  # of the matrix that changes
        self._servers = [stack.enter_context(server_process(*FLAGS)) for _ in range(replicas)]
        self._client = stack.enter_context(connect(",".join(s.address for s in self._servers)))

    def _succeed(self, command, name, *arguments):
        code, value = self._client(command, name, 60, *arguments)
        assert code == "OK"
        return value

    def _directly(self, replica, *command):
        with python_client(self._servers[replica].address) as other:
            return other(*command)

    def _held(self):
        answers = (self._directly(i, "gemm", self._name, 60) for i in range(len(self._servers)))
        return tuple("-" if code == "NOT_FOUND" else round(y / 64) for code, y in answers)

    def _start(self, replica, *flags):
        self.stop(replica)
        listen = f"--listen={self._servers[replica].address}"
        self._servers[replica] = self._stack.enter_context(server_process(*FLAGS, listen, *flags))

    def use(self, call):
        """A preloaded_layer is a feed_forward whose `up` the client does not upload."""
        self._call = call.replace("preloaded_layer", "feed_forward")
        if call == "feed_forward":
            self._succeed("put", "up", 1, 64)
        elif call == "experts":
            self._name = "w0"
            for name in EXPERTS.names():
                self._succeed("put", name, 1, 64)

    def pin(self, replica):
        """Later calls insist on the layer as this replica has it."""
        with qmm.Client(self._servers[replica].address) as other:
            self._call, self._pin = "pinned_feed_forward", (LAYER.digest(other.list_weights()),)

    def put(self, value, rows=64):
        self._succeed("put", self._name, value, rows)

    def put_layers(self, count):
        start = time.monotonic()
        for layer in range(count):
            self._succeed("put", f"layer{layer}", 1, 64)
        assert time.monotonic() - start < 15, "more than one wait of 5 s"

    def delete(self, name=None):
        self._succeed("delete", name or self._name)

    def sees(self, value, calls=12):
        h = 64 * value
        expected = {"gemm": h, "run_op": h**3}.get(self._call, 64 * h)
        for _ in range(calls):
            assert self._succeed(self._call, self._name, *self._pin) == pytest.approx(
                expected, rel=1e-3
            )

    def sees_until(self, *held):
        eventually(lambda: self.sees(held[0]) or self._held() == held)

    def sees_past_gate(self, value):
        eventually(lambda: self.sees(value, 1) or (self._folder / "gate.held").exists())
        self.sees(value, 4)

    def reaches_all(self, value):
        eventually(lambda: self.put(value) or set(self._held()) == {value})

    def fails(self, *codes):
        for _ in range(4):
            assert self._client(self._call, self._name, 60, *self._pin)[0] in codes

    def times_out(self):
        def reaches_the_gate():
            assert self._client(self._call, self._name, 0.5)[0] in (
                "DEADLINE_EXCEEDED",
                "UNAVAILABLE",
            )
            return (self._folder / "gate.held").exists()

        eventually(reaches_the_gate)
        time.sleep(1)  # past the deadline of every call so far

    def hold(self, *values):
        assert self._held() == values

    def await_hold(self, *values):
        eventually(lambda: self._held() == values)

    def other(self, replica, value, name=None):
        assert self._directly(replica, "put", name or self._name, 60, value, 64)[0] == "OK"

    def erase(self, replica):
        assert self._directly(replica, "delete", self._name, 60)[0] == "OK"

    def stop(self, replica):
        self._servers[replica].process.kill()
        self._servers[replica].process.wait()

    def restart(self, replica, preloaded=None):
        flags = []
        if preloaded:
            weights = {"w": np.full((64, 64), preloaded, np.float32)}
            weights["up"] = np.ones((64, 64), np.float32)
            flags = [f"--weights={save(self._folder / 'm.safetensors', weights)}"]
            flags.append("--weights_format=fp8_row")
        self._start(replica, *flags)

    def restart_gated(self, replica):
        """It packs weights of 1001 rows only once the gate is open."""
        gate = f"--plugin_arg=injected.gate={self._folder}/gate"
        self._start(replica, "--backend=injected", "--streams=3", gate)

    def open_gate(self):
        (self._folder / "gate").touch()

    def freeze(self, replica):
        process = self._servers[replica].process
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)  # until then, some threads may still answer

    def thaw(self, replica):
        self._servers[replica].process.send_signal(signal.SIGCONT)


@pytest.fixture(params=[python_client, cpp_client])
def connect(request):
    return request.param


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario, connect, tmp_path):
    replicas, steps = SCENARIOS[scenario]
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, tmp_path, replicas, connect)
        for step, *words in map(str.split, steps.split(",")):
            getattr(cluster, step)(*(int(word) if word.isdigit() else word for word in words))


@contextlib.contextmanager
def refusing_server(code, message, pushback=None):
    """Yields its address, and a list that grows with each attempt."""
    seen = []

    def refuse(request, context):
        seen.append(request)
        context.set_trailing_metadata([("grpc-retry-pushback-ms", pushback)] if pushback else [])
        context.abort(grpc.StatusCode[code], message)

    handlers = {"ScaledGemm": grpc.unary_unary_rpc_method_handler(refuse)}
    service = grpc.method_handlers_generic_handler("qmm.v1.QuantizedMatmul", handlers)
    mock = grpc.server(ThreadPoolExecutor(1), [service])
    port = mock.add_insecure_port("127.0.0.1:0")
    mock.start()
    try:
        # As if among replicas. The DNS resolver asks nobody about a literal address.
        yield f"dns://127.0.0.1:1/127.0.0.1:{port}", seen
    finally:
        mock.stop(None).wait()


@pytest.mark.parametrize(
    ("code", "message", "pushback", "attempts"),
    [
        ("UNAVAILABLE", "draining", None, 3),
        ("RESOURCE_EXHAUSTED", "shed", "1", 3),
        ("RESOURCE_EXHAUSTED", "past a limit", "-1", 1),
        ("RESOURCE_EXHAUSTED", "Received message larger than max (9 vs. 8)", None, 1),
        ("RESOURCE_EXHAUSTED", "received initial metadata size exceeds limit", None, 1),
        ("INTERNAL", "the call tripped the watchdog", None, 1),
    ],
)
def test_which_failures_are_retried(connect, code, message, pushback, attempts):
    with refusing_server(code, message, pushback) as (address, seen), connect(address, 3) as client:
        assert client("gemm", "w", 60)[0] != "OK"
    assert len(seen) == attempts


@pytest.mark.parametrize(
    "reset",
    [
        ("RESOURCE_EXHAUSTED", "Received RST_STREAM with error code 11"),
        ("UNAVAILABLE", "GOAWAY received; Error code: 11; Debug Text: Buffers full"),
    ],
)
@pytest.mark.parametrize(
    ("max_attempts", "timeout", "attempts"), [(2, 2, range(3, 30)), (1, 60, [1]), (2, 1e9, [2])]
)
def test_resets_are_retried_until_the_deadline(connect, reset, max_attempts, timeout, attempts):
    with refusing_server(*reset) as (address, seen), connect(address, max_attempts) as client:
        assert client("gemm", "w", timeout)[0] in ("UNAVAILABLE", "DEADLINE_EXCEEDED")
    assert len(seen) in attempts
