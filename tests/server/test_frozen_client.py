"""A client that stops reading its socket while a reply is half written."""

import contextlib
import socket
import threading
import time

import pytest
import wire
from harness import HOLD, TIMEOUT, Client, connect, ones, product, sums, unix_socket, wait_until


class Relay:
    """Passes one connection on to the server, and its replies back until `frozen` is set."""

    def __init__(self, path, upstream, pause=0):
        self.frozen = threading.Event()
        self.sockets = [upstream, socket.create_server(str(path), family=socket.AF_UNIX)]
        self.sockets[1].settimeout(TIMEOUT)
        threading.Thread(target=self.serve, args=(pause,), daemon=True).start()

    def serve(self, pause):
        upstream, listener = self.sockets
        self.sockets.append(downstream := listener.accept()[0])
        threading.Thread(target=self.pump, args=(downstream, upstream), daemon=True).start()
        self.pump(upstream, downstream, pause)

    def pump(self, source, sink, pause=0):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 18)) and not self.frozen.is_set():
                sink.sendall(data)
                time.sleep(pause)

    def close(self):
        for each in self.sockets:
            each.close()


@contextlib.contextmanager
def stuck_reply(start, folder, kind, *flags):
    name = f"@{folder.name}-{id(folder)}" if kind == "abstract" else str(folder / "server")
    address = f"unix-abstract:{name[1:]}" if kind == "abstract" else f"unix:{name}"
    server = start("--listen=127.0.0.1:0", f"--listen={address}", *flags).with_ones()
    window = [("grpc.http2.lookahead_bytes", 64 << 20), ("grpc.http2.bdp_probe", 0)]
    with contextlib.closing(Relay(folder / "relay", unix_socket(name))) as relay:
        client = Client(connect(f"unix:{folder}/relay", options=window))
        call = client.start(product(HOLD, rows=256, b=wire.operand(ones(4096, 16))))
        server.wait_until_held()
        relay.frozen.set()
        server.release()
        wait_until(lambda: server.metrics()['qmm_requests_total{code="OK",rpc="ScaledGemm"}'] == 1)
        yield server
        assert not call.done()
        client.channel.close()


@pytest.mark.parametrize("kind", ["path", "abstract"])
def test_its_reply_is_freed_at_the_stall_timeout(start, tmp_path, kind):
    with stuck_reply(start, tmp_path, kind, "--stall_timeout=500ms") as server:
        server.wait_for("qmm_queued_bytes", 0)
        assert server.client.refusal("ScaledGemm", **product(1)) == "OK"
        wait_until(lambda: "client stopped reading" in server.log())


def test_a_client_that_reads_slowly_keeps_its_connection(start, tmp_path):
    server = start(f"--listen=unix:{tmp_path}/server", "--backend=cpu", "--stall_timeout=2s")
    server.client.put("wide", ones(4096, 16))
    window = [("grpc.http2.lookahead_bytes", 64 << 20), ("grpc.http2.bdp_probe", 0)]
    with contextlib.closing(Relay(tmp_path / "relay", unix_socket(f"{tmp_path}/server"), 0.02)):
        client = Client(connect(f"unix:{tmp_path}/relay", options=window))
        request = product(1, rows=32, weights="wide")  # so that the socket is always full
        calls = [client.start(request) for _ in range(4)]
        for index in range(100):
            assert sums(calls[index].result()) == {16}
            calls.append(client.start(request))
        client.channel.close()
    assert "client stopped reading" not in server.log()


def test_it_does_not_outlast_the_drain(start, tmp_path):
    with stuck_reply(start, tmp_path, "path", "--stall_timeout=1h", "--drain_timeout=1s") as server:
        assert server.metrics()["qmm_queued_bytes"] >= 4 << 20
        assert server.stop() == 0
