"""Checkpoints, and `--resume`."""

import json
import resource
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from cases import build, chain
from runs import CARRY, assert_same_dump, attention, left_in, recurrent, samples, sequences, wait_until

import calib
from calib.exec.stats import workers
from calib.exec.stats.tally import Tally
from calib.io import dumpfile
from calib.io.checkpoint import Checkpoint, Progress
from calib.runs import journal


class Ran:
    """A hook that lists the samples that run."""

    def __init__(self):
        self.indices = []

    def begin_sample(self, index):
        self.indices.append(index)

    def tensor(self, key, name, array):
        pass

    def end_sample(self, index):
        pass


@pytest.fixture
def model(save):
    return save(attention())


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "stats.h5"


@pytest.fixture
def small_blocks(monkeypatch):
    """Rows go to disk a few at a time, as those of a long run do."""
    monkeypatch.setattr("calib.core.samples.BLOCK_BYTES", 2000)


def fail_at(position, model, data, out, **options):
    spoilt = [*data[:position], {"x": np.zeros((1, 5), np.float32)}, *data[position + 1 :]]
    with pytest.raises(calib.CalibError) as caught:
        calib.record(model, spoilt, out=out, **options)
    return caught.value


def saved(out):
    return Checkpoint(out).adopt().samples if Checkpoint(out).exists() else 0


@contextmanager
def disk_of(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_mended_samples_resume_without_running_the_others_again(model, out, small_blocks):
    data, hook = samples(30), Ran()
    assert "11 samples are saved" in fail_at(11, model, data, out).__notes__[0]
    fail_at(23, model, data, out, resume=True, workers=3)
    stats = calib.record(model, data, out=out, resume=True, hooks=[hook])
    assert hook.indices == list(range(23, 30))
    assert_same_dump(stats, calib.record(model, data))
    assert_same_dump(calib.load(out), stats)
    assert left_in(out.parent) == ["stats.h5"]


@pytest.mark.parametrize("shard", [None, "0/2"])
def test_carried_state_resumes_in_the_middle_of_a_sequence(save, out, shard):
    model, data, options = save(recurrent()), sequences([4, 3, 8, 2]), {"carry": CARRY, "shard": shard}
    fail_at(10, model, data, out, **options)
    assert saved(out) == (7 if shard else 10)
    assert_same_dump(calib.record(model, data, out=out, resume=True, **options), calib.record(model, data, **options))


def test_every_kind_of_carried_value_is_saved(model, out):
    carried = {
        "half": np.array([[1.5, -2]], ml_dtypes.bfloat16),
        "scalar": np.array(3),
        "no past": np.empty((1, 0, 4), np.float32),
        "text": np.array(["é", ""], object),
        "sequence": [np.ones(2, bool), np.zeros(3, bool)],
        "optional": None,
    }
    dump, checkpoint = calib.record(model, samples(1)).dump, Checkpoint(out)
    checkpoint.append(dump.samples)
    checkpoint.save(Progress({}, 1, dump.totals, carried, checkpoint.rows_bytes))
    assert repr(Checkpoint(out).adopt().carried) == repr(carried)


def test_with_no_checkpoint_resume_starts_from_the_beginning(model, out):
    assert_same_dump(calib.record(model, samples(5), out=out, resume=True), calib.record(model, samples(5)))
    with pytest.raises(calib.CalibError, match="needs out="):
        calib.record(model, samples(5), resume=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": samples(9, seed=1)}, "sample 0 .* has changed"),
        ({"data": [*samples(4), *samples(5, seed=1)]}, "sample 4 .* has changed"),
        ({"data": samples(4)}, "more samples"),
        ({"minmax_only": True}, "minmax_only was false"),
        ({"shard": "0/2"}, "shards was not given"),
        ({"limit": 7}, "limit was not given"),
        ({"model": build("g (float[1,8] x) => (float[1,8] y) { y = Neg(x) }")}, "another model"),
    ],
)
def test_another_job_is_refused_and_the_checkpoint_is_kept(model, save, out, change, message):
    fail_at(5, model, samples(9), out)
    change = {"model": save(change["model"], "other.onnx")} if "model" in change else change
    with pytest.raises(calib.CalibError, match=message):
        calib.record(**{"model": model, "data": samples(9)} | change, out=out, resume=True)
    assert saved(out) == 5
    assert_same_dump(calib.record(model, samples(9), out=out, resume=True), calib.record(model, samples(9)))


def test_a_bad_file_may_be_removed_from_a_folder(cli, model, out, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for number, feed in enumerate(samples(9)):
        np.save(folder / str(number), feed["x"][:, : 5 if number == 6 else 8])
    assert "6 samples are saved" in cli("record", model, folder, "-o", out, status=1).stderr
    (folder / "6.npy").unlink()
    with pytest.raises(calib.CalibError, match="other data: data, not moved"):
        calib.record(model, folder.rename(tmp_path / "moved"), out=out, resume=True)
    (tmp_path / "moved").rename(folder)
    assert_same_dump(calib.record(model, folder, out=out, resume=True), calib.record(model, folder))


@pytest.mark.parametrize("file", ["state", "rows-*"])
@pytest.mark.parametrize("damage", [lambda old: old[: len(old) // 2], lambda old: old[:200] + bytes(99) + old[299:]])
def test_a_damaged_checkpoint_is_refused_and_can_be_replaced(model, out, file, damage):
    fail_at(5, model, samples(9), out)
    [path] = Checkpoint(out).folder.glob(file)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(calib.CalibError, match="damaged"):
        calib.record(model, samples(9), out=out, resume=True)
    assert calib.record(model, samples(9), out=out).samples == 9
    assert left_in(out.parent) == ["stats.h5"]


def test_the_first_releases_checkpoint_is_not_called_damaged_and_is_kept(model, out):
    fail_at(5, model, samples(9), out)
    state = Checkpoint(out).folder / "state"
    arrays = {name: array for name, array in np.load(state).items() if name not in ("moments", "shapes")}
    header = json.loads(arrays["header"].item())
    header["job"]["layout"][0] = 1
    with state.open("wb") as file:
        np.savez(file, **arrays | {"header": json.dumps(header)})
    with pytest.raises(calib.CalibError, match="Finish the run with that version"):
        calib.record(model, samples(9), out=out, resume=True)
    with pytest.raises(calib.CalibError, match="unfinished run on real data"):
        calib.record(model, random=2, out=out)


def test_rows_written_after_the_last_checkpoint_do_not_count(model, out):
    fail_at(5, model, samples(9), out)
    [path] = Checkpoint(out).folder.glob("rows-*")
    path.write_bytes(path.read_bytes() * 3)
    fail_at(7, model, samples(9), out, resume=True)
    assert_same_dump(calib.record(model, samples(9), out=out, resume=True), calib.record(model, samples(9)))


def test_a_forgotten_resume_loses_nothing(model, out, small_blocks, monkeypatch):
    monkeypatch.setattr(journal, "CHECKPOINT_SECONDS", 0.001)
    fail_at(20, model, samples(30), out)
    slowly = {"hooks": [Ran()], "progress": lambda done, total: time.sleep(0.005)}
    assert "as it was" in fail_at(10, model, samples(30), out, **slowly).__notes__[0]
    assert (saved(out), len(left_in(Checkpoint(out).folder))) == (20, 2)
    fail_at(25, model, samples(30), out)
    assert saved(out) == 25
    assert_same_dump(calib.record(model, samples(30), out=out, resume=True), calib.record(model, samples(30)))


def test_a_new_start_on_changed_data_takes_over_the_checkpoint(model, out):
    data = [*samples(5), *samples(25, seed=1)]
    fail_at(20, model, samples(30), out)
    fail_at(10, model, data, out)
    assert saved(out) == 10
    assert_same_dump(calib.record(model, data, out=out, resume=True), calib.record(model, data))


def test_a_failed_run_leaves_an_earlier_dump_alone(model, out):
    calib.record(model, samples(3), out=out)
    before = out.read_bytes()
    fail_at(0, model, samples(9), out)
    assert left_in(out.parent) == ["stats.h5"]
    fail_at(5, model, samples(9), out)
    assert out.read_bytes() == before


@pytest.mark.parametrize("room", [0.001, 0.05, 0.9])
def test_a_full_disk_is_one_error_and_the_run_resumes(model, out, small_blocks, room):
    data = samples(30)
    whole = calib.record(model, data, out=out)
    before = out.read_bytes()
    fail_at(10, model, data, out)
    with disk_of(int(room * len(before))), pytest.raises(calib.CalibError, match="cannot write"):
        calib.record(model, data, out=out, resume=True)
    assert saved(out) == (30 if room == 0.9 else 10)
    assert out.read_bytes() == before
    assert_same_dump(calib.record(model, data, out=out, resume=True), whole)
    assert left_in(out.parent) == ["stats.h5"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, MemoryError])
def test_a_stop_in_the_middle_of_adding_a_batch_counts_nothing_twice(model, out, monkeypatch, stop):
    data, absorb, calls = samples(40), Tally.absorb, []

    def stopping(self, other):
        absorb(self, other)
        calls.append(other)
        if len(calls) == 3:
            if stop is MemoryError:
                raise MemoryError
            signal.raise_signal(stop)

    expected = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit}.get(stop, stop)
    # A job that a shell starts in the background ignores SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(expected):
        patch.setattr(Tally, "absorb", stopping)
        calib.record(model, data, out=out)
    assert signal.signal(signal.SIGINT, inherited) == signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert (saved(out) >= 3) == (stop is not MemoryError)
    assert_same_dump(calib.record(model, data, out=out, resume=True), calib.record(model, data))


def test_two_runs_cannot_share_an_output(model, out, monkeypatch):
    monkeypatch.setattr(journal, "CHECKPOINT_SECONDS", 0.01)
    go = threading.Event()

    def stalling():
        yield from samples(20)
        go.wait(120)

    first = threading.Thread(target=calib.record, args=(model, stalling()), kwargs={"out": out, "hooks": [Ran()]})
    first.start()
    try:
        wait_until(lambda: saved(out))
        (link := out.parent.parent / "link.h5").symlink_to(out)
        with pytest.raises(calib.CalibError, match="another run"):
            calib.record(model, samples(2), out=link, resume=True)
        with pytest.raises(calib.CalibError, match="another run"):
            calib.merge([calib.record(model, samples(2))], out)
    finally:
        go.set()
        first.join()
    assert calib.load(out).samples == 20


def test_the_saved_state_does_not_grow_with_the_samples(model, out):
    sizes = []
    for count in (100, 900):
        fail_at(count, model, samples(10) * 100, out)
        sizes.append((Checkpoint(out).folder / "state").stat().st_size)
    assert sizes[1] - sizes[0] < 100


def test_rows_stream_to_the_file_and_load_lazily(save, out, small_blocks, monkeypatch):
    monkeypatch.setattr(dumpfile, "EAGER_BYTES", 0)
    model, data = save(chain(5)), [{"t0": feed["x"]} for feed in samples(50)]
    stats = calib.record(model, data, out=out)
    assert not isinstance(stats.dump.samples.extremes, np.ndarray)
    calib.record(model, data[:2], out=out)
    assert_same_dump(stats, calib.record(model, data))


def test_memory_does_not_grow_with_the_rows(save, out, monkeypatch):
    monkeypatch.setattr("calib.core.samples.BLOCK_BYTES", 100_000)
    monkeypatch.setattr(dumpfile, "EAGER_BYTES", 0)
    monkeypatch.setattr(workers, "MAX_BATCH", 8)
    model, peaks = save(chain(100)), []
    for count in (1, 100, 1100):
        data = ({"t0": np.full((1, 8), number, np.float32)} for number in range(count))
        tracemalloc.start()
        calib.record(model, data, out=out, minmax_only=True, workers=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    extra_rows = 1000 * 101 * 16
    assert peaks[2] - peaks[1] < extra_rows / 4


LOADER = """
import os, time
import numpy as np

def samples():
    rng = np.random.default_rng(0)
    for number in range(3000):
        if number == 2000 and os.path.exists("stall"):
            open("stalled", "w").close()
            time.sleep(300)
        yield {"x": rng.normal(size=(1, 8)).astype(np.float32)}
"""


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_real_process_is_killed_and_resumed(cli, save, out, tmp_path, monkeypatch, stop):
    monkeypatch.chdir(tmp_path)
    model = save(recurrent())
    Path("loader.py").write_text(LOADER)
    Path("stall").touch()
    arguments = ["record", model, "loader.py:samples", "--carry", "next=state", "-o", out]
    with subprocess.Popen(
        [Path(sys.executable).with_name("calib"), *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: Path("stalled").exists() or process.poll() is not None)
            if stop == signal.SIGKILL:
                wait_until(lambda: saved(out) or process.poll() is not None)
            process.send_signal(stop)
            said = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    Path("stall").unlink()
    assert 0 < saved(out) <= 2000, said
    if stop == signal.SIGKILL:
        cli(*arguments, "--resume")
    else:
        assert (process.returncode, "--resume" in said, "Traceback" in said) == (128 + stop, True, False)
        calib.record(model, "loader.py:samples", carry=CARRY, out=out, resume=True)
    assert_same_dump(calib.load(out), calib.record(model, "loader.py:samples", carry=CARRY))
    assert left_in(out.parent) == ["stats.h5"]
