"""Keep two runs from sharing an output."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from calib.core.errors import CalibError
from calib.io import atomic


@contextmanager
def claiming(out: Path, inputs: Iterable[Path]) -> Iterator[None]:
    """Check `out`, and hold it for the block. The system lets go of it if the process is killed."""
    atomic.check_output(out, inputs)
    target = out.resolve()
    path = target.with_name(f".{target.name}.lock")
    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise CalibError(f"another run is writing {out}: wait for it to end, or give another output") from error
    except OSError as error:
        raise CalibError(f"cannot write {out}: {error.strerror}") from error
    try:
        yield
    finally:
        # Once released, the file may be the next run's. Windows refuses this, and removes it on release.
        with suppress(OSError):
            path.unlink()
        lock.release()
