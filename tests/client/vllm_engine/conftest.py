"""These tests need vLLM with the package installed beside it, as `.ci/run vllm` sets up."""

import os

import pytest
import torch
from engine import ENVIRONMENT
from hub import GRANITE, SMOLLM2, download

os.environ.update(ENVIRONMENT)
torch.set_num_threads(1)


def pytest_runtest_setup():
    """An engine that ran in this process leaves these set."""
    for name in ("OMP_WAIT_POLICY", "KMP_BLOCKTIME"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def smollm2():
    return download(SMOLLM2)


@pytest.fixture(scope="session")
def granite():
    return download(GRANITE)
