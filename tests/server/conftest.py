import pytest
from harness import Server


def stop_cleanly(server):
    """A sanitizer's finding, or a call that never ends, shows here."""
    with server:
        server.release()
        if server.process.returncode is None:
            assert server.stop() == 0 and "--drain_timeout" not in server.log(), server.log()
        server.client.channel.close()


@pytest.fixture
def start(tmp_path):
    """Starts servers for one test."""
    servers = []

    def start_server(*flags, **options):
        servers.append(Server(tmp_path, *flags, **options))
        return servers[-1]

    yield start_server
    for server in servers:
        stop_cleanly(server)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One server for the tests of a file that leave it as they found it."""
    shared = Server(tmp_path_factory.mktemp("server"), "--allow_shared_memory").with_ones()
    yield shared
    stop_cleanly(shared)


@pytest.fixture
def client(server):
    return server.client
