"""A DNS server on loopback, whose records a test changes as a headless service's would."""

import socket
import socketserver
import struct
import threading


class _Query(socketserver.BaseRequestHandler):
    def handle(self):
        query, sender = self.request
        question = query[12 : query.index(0, 12) + 5]
        hosts = list(self.server.hosts) if question[-4:-2] == b"\0\1" else []  # A records only
        header = query[:2] + struct.pack("!5H", 0x8580, 1, len(hosts), 0, 0)
        record = struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4)  # of the question's name, never cached
        answers = b"".join(record + socket.inet_aton(host) for host in hosts)
        sender.sendto(header + question + answers, self.client_address)


class NameServer(socketserver.UDPServer):
    """Resolves every name to `hosts`, within its `with` block."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Query)
        self.hosts = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def target(self, port):
        return f"dns://127.0.0.1:{self.server_address[1]}/qmm.test:{port}"
