"""A client that stops reading its socket while a reply is half written."""

import contextlib
import socket
import threading

import pytest
import wire
from harness import HOLD, TIMEOUT, Client, connect, ones, product, unix_socket, wait_until


class Relay:
    """Passes one connection on to the server, and its replies back until `frozen` is set."""

    def __init__(self, path, upstream):
        self.frozen = threading.Event()
        self.sockets = [upstream, socket.create_server(str(path), family=socket.AF_UNIX)]
        self.sockets[1].settimeout(TIMEOUT)
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        upstream, listener = self.sockets
        self.sockets.append(downstream := listener.accept()[0])
        threading.Thread(target=self.pump, args=(downstream, upstream), daemon=True).start()
        self.pump(upstream, downstream)

    def pump(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.frozen.is_set():
                sink.sendall(data)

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


def test_it_does_not_outlast_the_drain(start, tmp_path):
    with stuck_reply(start, tmp_path, "path", "--stall_timeout=1h", "--drain_timeout=1s") as server:
        assert server.metrics()["qmm_queued_bytes"] >= 4 << 20
        assert server.stop() == 0
