import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from command_line import RELU

ROOT = Path(__file__).resolve().parents[2]


def pytest_configure(config):
    """Keeps the tests' state out of the user's, and lets child processes import the package under test."""
    home = tempfile.TemporaryDirectory(prefix="kernelwright-tests-")
    config.add_cleanup(home.cleanup)
    os.environ["KERNELWRIGHT_HOME"] = home.name
    os.environ["KERNELWRIGHT_BUILDS"] = ""
    os.environ["PYTHONPATH"] = str(ROOT / "python")


def pytest_runtest_setup(item):
    if item.get_closest_marker("download") and not os.environ.get("KERNELWRIGHT_DOWNLOAD"):
        pytest.skip("set KERNELWRIGHT_DOWNLOAD=1 to download a model")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def scratch_directory(tmp_path_factory):
    """A worker's code writes to the working directory, which for a test must not be the checkout."""
    with contextlib.chdir(tmp_path_factory.mktemp("working")):
        yield


@pytest.fixture(scope="session")
def examples():
    return ROOT / "examples"


@pytest.fixture
def task(tmp_path):
    (tmp_path / "relu.py").write_text(RELU)
    return tmp_path / "relu.py"
