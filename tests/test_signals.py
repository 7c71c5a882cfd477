"""A real signal at each moment of writing leaves the old file or the whole new one, and nothing else."""

import shutil
import signal
import subprocess
import sys
import threading
from itertools import chain, count

import onnx
import pytest
from cases import W, build
from runs import assert_same_dump, left_in, samples
from stored import contents, fill, model_files

import calib

STOPS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
WRITES = {"write", "truncate", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir", "chmod"}


@pytest.fixture(autouse=True)
def usual_handlers():
    """A job in the background or under nohup inherits ignored signals."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL, signal.SIGHUP: signal.SIG_DFL}
    inherited = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    assert {number: signal.signal(number, handler) for number, handler in inherited.items()} == usual


@pytest.fixture
def model(save):
    return save(build("g (float[1,8] x) => (float[1,8] y) { y = Neg(x) }"))


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "result"


def is_write(frame, event, function):
    return event == "c_call" and function.__name__ in WRITES and not isinstance(function.__self__, str | bytes)


def is_rename(frame, event, function):
    return is_write(frame, event, function) and function.__name__ in ("fsync", "replace")


def stopped_at(moment, stop, action, is_moment=is_write):
    """Run `action`, and send a signal at the moment of that number. False if there were not so many."""
    moments, sent = count(), []

    def watch(*event):
        if is_moment(*event) and next(moments) == moment:
            sent.append(signal.getsignal(stop))
            if sent != [signal.SIG_DFL]:
                signal.raise_signal(stop)

    ending = None
    sys.setprofile(watch)
    try:
        action()
    except (KeyboardInterrupt, SystemExit) as error:
        ending = error
    finally:
        sys.setprofile(None)
    assert sent != [signal.SIG_DFL], "the signal would have killed the process"
    expected = KeyboardInterrupt() if stop == signal.SIGINT else SystemExit(128 + stop)
    assert repr(ending) == repr(expected if sent else None)
    return bool(sent)


@pytest.mark.parametrize("verb", ["record", "merge", "one", "csv", "report"])
def test_a_signal_at_every_write(model, out, tmp_path, verb):
    shards = [calib.record(model, samples(4), shard=(number, 2)) for number in range(2)]
    earlier, stats = calib.record(model, samples(1, seed=1)), calib.merge(shards)
    write = {
        "record": lambda new: calib.record(model, samples(4 if new else 1), out=out, workers=1),
        "merge": lambda new: calib.merge(shards if new else [earlier], out),
        "report": lambda new: calib.report(stats if new else earlier, out),
    }.get(verb, lambda new: calib.export(stats if new else earlier, verb, out))
    write(new=False)
    old = out.read_bytes()
    write(new=True)
    whole, outcomes = shutil.copy(out, tmp_path / out.name), set()

    for moment in count():
        out.write_bytes(old)
        if not stopped_at(moment, STOPS[moment % 3], lambda: write(new=True)):
            break
        replaced = out.read_bytes() != old
        outcomes.add(replaced)
        if replaced and verb in ("csv", "report"):
            assert out.read_bytes() == whole.read_bytes()
        elif replaced:
            assert_same_dump(calib.load(out), calib.load(whole))
        checkpoint = out.with_name("result.checkpoint")
        if checkpoint.exists():
            assert not replaced
            assert [name.partition("-")[0] for name in left_in(checkpoint)] == ["rows", "state"]
            if moment % 8 == 0:  # Resuming at every moment would take too long.
                assert_same_dump(calib.record(model, samples(4), out=out, resume=True), stats)
            else:
                shutil.rmtree(checkpoint)
        assert left_in(out.parent) == ["result"]
    assert outcomes == {False, True}


@pytest.mark.parametrize("verb", ["quantize", "compare"])
def test_a_signal_at_every_rename_of_several_outputs(save, out, verb):
    model = save(build("g (float[1,8] x) => (float[1,8] y) { y = MatMul(x, w) }", w=W))
    page, dump = out.with_name("page"), out.with_name("dump")
    write = {
        "quantize": lambda: calib.quantize(model, samples(8), out, save_stats=dump, report=page, workers=1),
        "compare": lambda: calib.compare(model, model, samples(2), report=page),
    }[verb]
    write()
    names, stages = left_in(out.parent), set()
    for moment in count():
        fill(out.parent, dict.fromkeys(names, b""))
        if not stopped_at(moment, STOPS[moment % 3], write, is_rename):
            break
        assert left_in(out.parent) == names
        stages.add(len(written := [name for name, content in contents(out.parent).items() if content]))
        assert "page" not in written or page.read_text().rstrip().endswith("</html>")
        assert "dump" not in written or calib.load(dump).samples
        assert "result" not in written or onnx.load(out).graph.node
    assert stages == set(range(len(names) + 1))


@pytest.mark.parametrize("was_apart", [False, True])
@pytest.mark.parametrize("apart", [False, True])
def test_a_model_and_its_weights_change_together(out, was_apart, apart):
    from calib.io import kinds, outputs

    old, new = model_files(out.name, 1, was_apart), model_files(out.name, 2, apart)

    def write():
        with outputs.staging(out, kinds.QUANTIZED_MODEL) as staged:
            fill(staged.parent, new)

    outcomes = []
    for moment in count():
        shutil.rmtree(out.parent)
        fill(out.parent, old)
        if not stopped_at(moment, STOPS[moment % 3], write):
            break
        outcomes.append(contents(out.parent))
    assert outcomes == [old] * outcomes.count(old) + [new] * outcomes.count(new)
    assert old in outcomes and new in outcomes


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("reaction", ["dropped", "replaced"])
def test_a_signal_whose_exception_is_lost_still_stops_the_run(model, out, stop, reaction):
    def data():
        yield from samples(3)
        try:
            signal.raise_signal(stop)
        except BaseException as error:
            if reaction == "replaced":
                raise ImportError("initialization failed") from error
        yield from samples(3)

    with pytest.raises(KeyboardInterrupt if stop == signal.SIGINT else SystemExit):
        calib.record(model, data(), out=out)
    assert not out.exists()


@pytest.mark.parametrize("stop", STOPS)
def test_a_signal_in_a_finalizer_prints_no_traceback(model, out, stop, monkeypatch):
    class Finalized:
        def __init__(self, action):
            self.action = action

        def __del__(self):
            self.action()

    def data():
        Finalized(lambda: 1 / 0)
        Finalized(lambda: signal.raise_signal(stop))
        yield from samples(3)

    reported = []
    monkeypatch.setattr(sys, "unraisablehook", hook := lambda unraisable: reported.append(unraisable.exc_type))
    with pytest.raises(KeyboardInterrupt if stop == signal.SIGINT else SystemExit):
        calib.record(model, chain(samples(3), data()), out=out)
    assert (reported, sys.unraisablehook, out.exists()) == ([ZeroDivisionError], hook, False)


def test_a_signal_between_any_two_calls_leaves_nothing_behind(out):
    """The handler is called as Python would call it, with the frame that was running, which may be a finalizer."""
    from calib.io import kinds, outputs

    old, new = model_files(out.name, 1, apart=True), model_files(out.name, 2, apart=True)
    for moment in count():
        fill(out.parent, old)
        moments = count()

        def watch(frame, event, _, moments=moments, moment=moment):
            ours = frame.f_globals["__name__"].startswith(("calib", "contextlib"))
            if ours and event in ("call", "c_return") and next(moments) == moment:
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

        sys.setprofile(watch)
        try:
            with outputs.staging(out, kinds.QUANTIZED_MODEL) as staged:
                fill(staged.parent, new)
            break
        except KeyboardInterrupt:
            # A notebook keeps the exception, so no clean-up may wait for its frames to be collected.
            assert contents(out.parent) in (old, new)
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        finally:
            sys.setprofile(None)
    assert next(moments) == moment > 100


def test_the_callers_own_handlers_are_kept(model, out):
    received = []

    def data():
        yield from samples(2)
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGHUP)

    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert calib.record(model, data(), out=out).samples == 2
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert (received, signal.signal(signal.SIGHUP, signal.SIG_DFL)) == ([signal.SIGTERM], signal.SIG_IGN)


def test_another_thread_can_write(model, out):
    thread = threading.Thread(target=calib.record(model, samples(2)).save, args=[out])
    thread.start()
    thread.join()
    assert calib.load(out).samples == 2


COMMAND = """
import signal, sys
from calib_cli.main import main
stop = int(sys.argv.pop(1))
sys.addaudithook(lambda event, _: event == "os.chmod" and signal.raise_signal(stop))
main()
"""


@pytest.mark.parametrize("stop", STOPS)
def test_the_command_ends_with_the_signals_status(model, out, tmp_path, stop):
    calib.record(model, samples(2), out=tmp_path / "stats.h5")
    out.touch()
    arguments = [str(int(stop)), "export", tmp_path / "stats.h5", "--to", "ort", "-o", out]
    result = subprocess.run([sys.executable, "-c", COMMAND, *arguments], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (128 + stop, "", "")
    assert (left_in(out.parent), out.read_bytes()) == (["result"], b"")


@pytest.mark.parametrize(
    "arrange",
    [
        "sys.addaudithook(lambda event, of: event == 'import' and of[0] == 'typer' and interrupt())",
        "atexit.register(interrupt)",
    ],
    ids=["starting", "ending"],
)
def test_ctrl_c_outside_the_work_gives_no_traceback(arrange):
    script = f"""
import atexit, signal, sys
interrupt = lambda: signal.raise_signal(signal.SIGINT)
{arrange}
from calib_cli.main import main
main()
"""
    result = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (-signal.SIGINT, "")


STARTING_ONNX = """
import signal, sys
from calib_cli.main import main

def interrupt(frame, event, _):
    if event == "call" and frame.f_globals["__name__"] == "enum":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(lambda event, of: event == "import" and of[0].endswith("cpp2py_export") and sys.setprofile(interrupt))
main()
"""


@pytest.mark.parametrize("verb", ["plan", "export"])
def test_ctrl_c_while_onnx_sets_up_its_types_is_no_crash(example_model, example_dump, verb):
    arguments = {"plan": [], "export": [example_dump, "--to", "csv", "-o", "-", "--for"]}[verb]
    command = [sys.executable, "-c", STARTING_ONNX, verb, *arguments, example_model]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "")
