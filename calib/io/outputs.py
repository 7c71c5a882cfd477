"""The one rule of what an output may replace: an empty file, or an earlier output of its own kind.

`force` lifts the rule, but never for a file that the command itself reads.
"""

import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from calib.core.catalog import ModelInfo
from calib.core.errors import CalibError
from calib.io import atomic, dumpfile, interrupts, kinds
from calib.io.kinds import OutputKind

STANDARD_OUTPUT = Path("-")
_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")


def check(out: Path, kind: OutputKind, inputs: Collection[Path] = (), *, force: bool = False) -> None:
    """Refuse an output that cannot be written or that breaks the rule. Call it before the work starts."""
    if "\0" in str(out):
        raise CalibError(f"cannot write {str(out)!r}: a path cannot hold a null character")
    with atomic.writing(out):
        _check(out, kind, inputs, force)


def _check(out: Path, kind: OutputKind, inputs: Collection[Path], force: bool) -> None:
    if is_stream(out):
        if not kind.text:
            raise CalibError(f"cannot write {out}: it is not a regular file, and only text can go to a pipe or device")
        return
    for folder in (out.parent, Path(os.path.realpath(out)).parent):
        if not folder.is_dir():
            raise CalibError(f"cannot write {out}: there is no folder {folder}")
    _check_place(out, inputs, kind.folder)
    if force or is_vacant(out):
        return
    try:
        recognized = kind.recognizes(out)
    except (OSError, ValueError, RuntimeError):
        recognized = False
    if not recognized:
        raise refusal(out, f"it exists, and is not {kind.name}")


def check_dump(
    out: Path, inputs: Collection[Path] = (), *, force: bool, random: bool, models: Sequence[ModelInfo] | None = None
) -> None:
    """`check` for a dump. One of `random` data replaces none of real data, and one of `models` none of other models."""
    check(out, kinds.DUMP, inputs, force=force)
    if force or is_vacant(out) or not (random or models):
        return
    try:
        old = dumpfile.read(out)
    except CalibError as error:
        raise refusal(out, "it is a dump that cannot be read") from error
    if random and not old.random:
        raise refusal(out, "it holds statistics of real data, and these are of random data")
    if models and [model.digest for model in models] != [model.digest for model in old.catalog.models]:
        names = ", ".join(f"{model.name} ({model.digest[:8]})" for model in old.catalog.models)
        raise refusal(out, f"it is the dump of another model, {names}")


def refusal(out: Path, reason: str) -> CalibError:
    """The error for an output that only `force` allows."""
    return CalibError(f"will not overwrite {out}: {reason}. Give another output, or --force to replace it")


def is_vacant(path: Path) -> bool:
    """Whether nothing is there but at most an empty file, or a folder of hidden files such as .DS_Store."""
    if path.is_dir():
        return all(entry.name.startswith(".") for entry in path.iterdir())
    return not path.exists() or not path.stat().st_size


def is_stream(out: Path) -> bool:
    """Whether `out` is written into and never replaced: "-", /dev/stdout even if redirected, a pipe or a terminal."""
    return out == STANDARD_OUTPUT or bool(_DESCRIPTOR.fullmatch(str(out))) or out.is_fifo() or out.is_char_device()


def write_text(out: Path, text: str) -> None:
    """Write UTF-8 to a stream, or to a file whole or not at all. `check` the output first."""
    content = text.encode(errors="backslashreplace")
    if not is_stream(out):
        with atomic.replacing(out) as temporary:
            temporary.write_bytes(content)
        return
    with atomic.writing(out):
        sys.stdout.flush()
        # /dev/stdout is not opened again: that fails for a socket, and would not move the shell's place in a file.
        standard = out in (STANDARD_OUTPUT, Path("/dev/stdout"))
        with open(1, "wb", closefd=False) if standard else out.open("ab") as stream:
            stream.write(content)


@contextmanager
def staging(out: Path, kind: OutputKind, inputs: Collection[Path] = (), *, force: bool = False) -> Iterator[Path]:
    """Give a path with the name of `out`, in a temporary folder, at which to write an output and try it.

    Write a model there, and its weights, if they are apart, beside it with ".data" added to the name. For a kind that
    is a folder, the path is an empty folder to fill. If the block ends well, all the files take their places together,
    and a replaced model's ".data" goes with it. Files of other names in an existing folder stay, and its other
    files are replaced only together with a model, which shows that an earlier run wrote them.
    """
    with interrupts.unwinding():
        check(out, kind, inputs, force=force)
    with atomic.scratch(out) as folder:
        folder.mkdir()
        staged = folder / Path(os.path.abspath(out)).name
        if kind.folder:
            staged.mkdir()
        yield staged
        source, home = (staged, out) if kind.folder else (folder, out.parent)
        # Sorting puts each model before its weights.
        files = {home / file.relative_to(source): file for file in sorted(source.rglob("*")) if file.is_file()}
        # The work may have taken long, and a folder may since have gained other outputs of the same command.
        replaces_model = kind.folder and any(path.suffix == ".onnx" and path.is_file() for path in files)
        if replaces_model or not kind.folder:
            check(out, kind, inputs, force=force)
        old_weights = [_weights(path) for path in files if _has_weights(path)]
        for path in files:
            _check_place(path, inputs, is_folder=False)
            if not (force or replaces_model or path == out or path in old_weights or is_vacant(path)):
                role = "belong to a model that calib wrote" if kind.folder else f"hold the weights of {out}"
                raise refusal(path, f"it exists, and does not {role}")
        atomic.move_in(files, [path for path in old_weights if path not in files and not _input_at(path, inputs)])


def _weights(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def _has_weights(model: Path) -> bool:
    return _weights(model).is_file() and kinds.uses_weights(model, _weights(model).name)


def _check_place(out: Path, inputs: Collection[Path], is_folder: bool) -> None:
    """The refusals that `force` does not lift."""
    if not os.path.lexists(os.path.realpath(out)):
        return
    if is_folder and not out.is_dir():
        raise CalibError(f"cannot write the folder {out}: there is a file of that name")
    if not is_folder and not out.is_file():
        raise CalibError(f"cannot write {out}: it is {'a folder' if out.is_dir() else 'not a regular file'}")
    if path := _input_at(out, inputs):
        raise CalibError(f"cannot write {out}: that would overwrite the input {path}")


def _input_at(out: Path, inputs: Collection[Path]) -> Path | None:
    return next((path for path in inputs if path.exists() and out.samefile(path)), None)
