"""Keep two runs from sharing an output."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from calib.core.errors import CalibError
from calib.io import atomic, interrupts


@contextmanager
def claiming(out: Path) -> Iterator[None]:
    """Hold `out` for the block. The system lets go of it if the process is killed."""
    target = out.resolve()
    path = target.with_name(f".{target.name}.lock")
    lock = FileLock(path, timeout=0)

    def release() -> None:
        with interrupts.deferred():
            if lock.is_locked:
                # Once released, the file may be the next run's. Windows refuses this, and removes it on release.
                with suppress(OSError):
                    path.unlink()
                lock.release()

    with interrupts.unwinding():
        try:
            with interrupts.deferred(), atomic.writing(out):
                try:
                    lock.acquire()
                except Timeout as error:
                    advice = "wait for it to end, or give another output"
                    raise CalibError(f"another run is writing {out}: {advice}") from error
            yield
            # Not left to the `finally` clause alone, which a signal could end before `deferred` has begun.
            release()
        finally:
            release()
