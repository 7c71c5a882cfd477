"""Write a file whole or not at all, and never over an input."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from calib.core.errors import CalibError


def check_output(out: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that cannot be written or is one of `inputs`, under any name. Call it before the work starts."""
    if not out.parent.is_dir():
        raise CalibError(f"cannot write {out}: there is no folder {out.parent}")
    if not os.path.lexists(os.path.realpath(out)):
        return
    if not out.is_file():
        raise CalibError(f"cannot write {out}: it is {'a folder' if out.is_dir() else 'not a regular file'}")
    for path in inputs:
        if path.exists() and out.samefile(path):
            raise CalibError(f"cannot write {out}: that would overwrite the input {path}")


@contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """Give a temporary path to write. It becomes `out` if the block ends well, and is removed otherwise."""
    check_output(out)
    target = out.resolve()
    temporary = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    except OSError as error:
        raise CalibError(f"cannot write {out}: {os.strerror(error.errno) if error.errno else error}") from error
    finally:
        temporary.unlink(missing_ok=True)
