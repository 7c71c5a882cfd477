import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnx
import pytest
from hypothesis import settings

import calib

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

MODELS = Path(__file__).parent.parent / "models"


@pytest.fixture(scope="session")
def example_model():
    return MODELS / "fashion.onnx"


@pytest.fixture(scope="session")
def example_data():
    return MODELS / "fashion-samples.npz"


@pytest.fixture(scope="session")
def example_dump(example_model, example_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("example") / "stats.h5"
    calib.record(example_model, example_data, out=path)
    return path


@pytest.fixture
def save(tmp_path):
    """Write a ModelProto, and give its path."""

    def write(model, name="model.onnx", external=False):
        onnx.save(model, tmp_path / name, save_as_external_data=external, location=f"{name}.data", size_threshold=0)
        return tmp_path / name

    return write


@pytest.fixture
def cli(tmp_path):
    """Run the installed command in the test's folder, and check its exit status."""

    def run(*arguments, status=0):
        command = [Path(sys.executable).with_name("calib"), *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run
