"""Read what a MODEL argument names: an ONNX file, a folder that holds one, or a ONE package."""

import json
from pathlib import Path

from calib.core.errors import CalibError
from calib.core.wiring import Port, Wiring
from calib.io.model_folder import model_in, models_in


def read(path: Path) -> Wiring:
    """The models at `path`, and how they connect."""
    if not path.is_dir():
        return Wiring([path])
    manifest = path / "metadata" / "MANIFEST"
    if not manifest.is_file():
        if models_in(path):
            return Wiring([model_in(path)])
        raise CalibError(
            f"{path} is a folder with no ONNX file and no metadata/MANIFEST: give a model, or a ONE package"
        )
    try:
        content = json.loads(manifest.read_bytes())
        if not isinstance(content["models"], list) or not content["models"]:
            raise ValueError("'models' must list at least one path")
        models = [path / name for name in content["models"]]
        edges = [(_port(edge["from"]), _port(to)) for edge in content.get("model-connect", []) for to in edge["to"]]
        inputs = [_port(port) for port in content.get("pkg-inputs", [])]
    except KeyError as error:
        raise CalibError(f"{manifest} lacks the key {error}") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise CalibError(f"{manifest} is not a valid manifest: {error}") from error
    for source, target in edges:
        if source[0] >= target[0]:
            raise CalibError(
                f"{manifest} connects model {source[0]} to {target[0]}, but edges must run to later models"
            )
    return Wiring(models, tuple(edges), tuple(inputs), (manifest,))


def _port(text: str) -> Port:
    parts = text.split(":")
    if len(parts) != 3 or not all(part.strip().isdecimal() for part in parts) or int(parts[1]):
        raise ValueError(f"{text!r} is not of the form model:0:io")
    return int(parts[0]), int(parts[2])
