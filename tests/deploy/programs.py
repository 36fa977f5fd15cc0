"""Needs a finished build, and the programs of tools.yml on PATH: `.ci/run deploy` sees to both."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
BUILD = Path(os.environ.get("QMM_BUILD", ROOT / "build"))


def run(*command, check=True, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=300, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(complaint, seconds=180):
    """Waits until `complaint()` returns nothing."""
    deadline = time.monotonic() + seconds
    while problem := complaint():
        assert time.monotonic() < deadline, problem
        time.sleep(0.5)


@contextlib.contextmanager
def running(log, *command):
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.read_text()[-2000:])
