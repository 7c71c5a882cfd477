"""For `calib.quantize`: which models its first argument names, and where each file of the output goes."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnx import ModelProto, helper

from calib.api import opening
from calib.api.opening import ModelSource
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.exec.graph.load import load
from calib.io.model_folder import model_in, models_in, settings_in


@dataclass(frozen=True)
class Destinations:
    """Each mapping goes from a file to its place within the output folder."""

    models: dict[Path, Path]
    is_folder: bool = False
    """Otherwise the output is the one model's file."""
    home: Path | None = None
    """The models' folder, if one was given."""
    copied: dict[Path, Path] = field(default_factory=dict)

    def copy_into(self, folder: Path) -> list[str]:
        """Copy all that is not quantized, and give a note on any models among it."""
        for place in (*self.models.values(), *self.copied.values()):
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
        for file, place in self.copied.items():
            shutil.copyfile(file, folder / place)
        unchanged = [place for place in self.copied.values() if place.suffix == ".onnx"]
        stamp = ModelProto()
        helper.set_model_props(stamp, {"calib.copied": "true"})
        for place in unchanged:
            # Protobuf merges messages that follow each other. The stamp lets a later run replace this folder.
            with (folder / place).open("ab") as stream:
                stream.write(stamp.SerializeToString())
        return [f"Copied without quantizing: {', '.join(map(str, unchanged))}."] if unchanged else []

    def data_for(self, data: Any) -> list[Any]:
        """Each model's own samples, from {name: data} or from a folder with a subfolder named after each model."""
        if len(self.models) == 1 or data is None:
            return [data] * len(self.models)
        names = [place.with_suffix("").as_posix().removeprefix("onnx/") for place in self.models.values()]
        if isinstance(data, str | os.PathLike):
            data = {name: Path(data, name) for name in names if Path(data, name).is_dir()}
        if not isinstance(data, Mapping) or not data or not set(names).issuperset(data):
            raise CalibError(
                "several models each need their own data: give a folder with subfolders, or a dict with keys, "
                f"named {', '.join(names)}"
            )
        return [data.get(name) for name in names]


def find(
    model: ModelSource | Sequence[ModelSource], out: Path, dump: Dump | None, which: int | str | None
) -> Destinations:
    """A file gives a file. A list gives a folder, and so does a folder unless `out` is named like an ONNX file."""
    if not isinstance(model, str | os.PathLike | ModelProto):
        return _of_list([opening.model_path(each) for each in model], dump, which)
    path = opening.model_path(model)
    if not path.is_dir():
        return Destinations({path: Path(out.name)})
    chosen = _chosen(path, dump, which)
    if any(".." in file.parts[len(path.parts) :] or not file.is_relative_to(path) for file in chosen):
        raise CalibError(f"{path} names a model that lies outside it: give that file")
    if out.suffix == ".onnx" and len(chosen) == 1:
        return Destinations({chosen[0]: Path(out.name)}, home=path)
    parts = {
        file: [file, *(file.parent / name for name in load(file).locations)] for file in {*models_in(path), *chosen}
    }
    replaced = {part for file in chosen for part in parts[file]}
    copied = [file for file in settings_in(path) if file not in replaced]
    copied += [part for file in sorted(parts) if file not in chosen for part in parts[file]]
    models, others = ({file: file.relative_to(path) for file in files} for files in (chosen, copied))
    return Destinations(models, True, path, others)


def _chosen(folder: Path, dump: Dump | None, which: int | str | None) -> list[Path]:
    """Of a folder with several models, those that `which` names, or else those that the dump holds."""
    files = models_in(folder)
    if dump and len(files) > 1:
        infos = dump.catalog.models if which is None else [dump.catalog.models[dump.catalog.position(which)]]
        if recorded := [file for file in files if file.name in {info.name for info in infos}]:
            return recorded
    elif which is not None and not dump:
        if named := [file for at, file in enumerate(files) if str(which) in (str(at), file.name, file.stem)]:
            return named
        raise CalibError(f"--model {which} is none of {', '.join(file.name for file in files)}")
    if len(files) > 1 and not (folder / "genai_config.json").is_file():
        names = ", ".join(file.name for file in files)
        raise CalibError(f"{folder} holds {names}: pick one with --model, or give a dump of them from calib.Recorder")
    return [model_in(folder)]


def _of_list(files: list[Path], dump: Dump | None, which: int | str | None) -> Destinations:
    if not files or (len(files) > 1 and (dump is None or which is not None)):
        raise CalibError("a list of models goes with their dump from calib.Recorder, and without `which`")
    places = [Path(file.name) for file in files]
    if len(set(places)) < len(places):  # As in unet/model.onnx and vae/model.onnx.
        places = [Path(file.absolute().parent.name, file.name) for file in files]
    if len(set(places)) < len(places):
        raise CalibError("two of the models would get the same name in the output folder")
    return Destinations(dict(zip(files, places, strict=True)), True)
