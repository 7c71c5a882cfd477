"""Find the models in an onnxruntime-genai or Optimum folder, and the files that go with them."""

import json
from pathlib import Path

from calib.core.errors import CalibError

_NOT_SETTINGS = {".onnx", ".data", ".onnx_data", ".ort", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".msgpack"}
_NOT_SETTINGS |= {".gguf", ".tflite", ".ot", ".h5", ".hdf5", ".npz", ".npy"}
"""The suffixes of models, of other frameworks' weights, and of dumps and samples."""


def models_in(folder: Path) -> list[Path]:
    """Every ONNX file of a model's folder."""
    return sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))


def model_in(path: Path) -> Path:
    """The ONNX file that a folder stands for. A file stands for itself."""
    if not path.is_dir():
        return path
    if (config := path / "genai_config.json").is_file():
        try:
            return path / json.loads(config.read_bytes())["model"]["decoder"]["filename"]  # type: ignore[no-any-return]
        except (ValueError, KeyError, TypeError) as error:
            raise CalibError(f"{config} does not name its model under model.decoder.filename") from error
    found = models_in(path)
    if len(found) == 1:
        return found[0]
    if not found:
        raise CalibError(f"{path} is a folder with no ONNX file in it")
    raise CalibError(f"{path} holds several models; give one of them: {', '.join(file.name for file in found)}")


def settings_in(folder: Path) -> list[Path]:
    """The files that a runtime may need beside the models, such as the tokenizer and the configuration."""
    files = (file for home in (folder, folder / "onnx") if home.is_dir() for file in sorted(home.iterdir()))
    return [file for file in files if file.is_file() and file.suffix not in _NOT_SETTINGS and file.name[0] != "."]
