"""Find the model in an onnxruntime-genai or Optimum folder."""

import json
from pathlib import Path

from calib.core.errors import CalibError


def model_in(path: Path) -> Path:
    """The ONNX file that a folder stands for. A file stands for itself."""
    if not path.is_dir():
        return path
    if (config := path / "genai_config.json").is_file():
        try:
            return path / json.loads(config.read_bytes())["model"]["decoder"]["filename"]  # type: ignore[no-any-return]
        except (ValueError, KeyError, TypeError) as error:
            raise CalibError(f"{config} does not name its model under model.decoder.filename") from error
    found = sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))
    if len(found) == 1:
        return found[0]
    if not found:
        raise CalibError(f"{path} is a folder with no ONNX file in it")
    raise CalibError(f"{path} holds several models; give one of them: {', '.join(file.name for file in found)}")
