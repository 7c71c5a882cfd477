"""Recording on a real Dask cluster, of two processes on loopback."""

import logging
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from distributed import Client, LocalCluster
from runs import CARRY, assert_same_dump, attention, left_in, recurrent, samples, sequences, wait_until

import calib
from calib.runs import cluster, tasks


def loopback(workers, folder):
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=folder,
        silence_logs=logging.CRITICAL,
    )


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with loopback(2, tmp_path_factory.mktemp("dask")) as local, Client(local, set_as_default=False) as connected:
        yield connected


@pytest.fixture
def model(save):
    return save(attention())


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.concatenate([feed["x"] for feed in samples(600)]))
    return tmp_path / "data.npz"


def test_the_command_line_takes_an_address_and_relative_paths(cli, client, model, data, tmp_path):
    cli("record", model.name, data.name, "--scheduler", client.scheduler.address)
    assert_same_dump(calib.load(tmp_path / "stats.h5"), calib.record(model, data), shards=True)
    assert left_in(tmp_path) == ["data.npz", "model.onnx", "stats.h5"]


def test_a_shard_and_data_options_reach_the_workers(client, model, data):
    options = {"shard": "1/3", "limit": 100, "shuffle": True, "minmax_only": True}
    assert_same_dump(
        calib.record(model, data, client=client, **options), calib.record(model, data, **options), shards=True
    )


def test_a_generator_is_drawn_here(client, model):
    remote = calib.record(model, (feed for feed in samples(90)), client=client)
    assert_same_dump(remote, calib.record(model, (feed for feed in samples(90))), shards=True)


def test_state_is_carried_from_task_to_task(client, save, monkeypatch):
    monkeypatch.setattr(cluster, "TASK_BYTES", 200)
    model, data, options = save(recurrent()), sequences([20, 2, 1, 15]), {"carry": CARRY, "set": {"state": 1}}
    assert_same_dump(
        calib.record(model, data, client=client, **options), calib.record(model, data, **options), shards=True
    )


def test_a_bad_sample_on_a_worker_is_named_and_the_run_resumes(client, model, tmp_path):
    folder, out = tmp_path / "data", tmp_path / "stats.h5"
    folder.mkdir()
    for number, feed in enumerate(samples(40)):
        np.save(folder / str(number), feed["x"][:, : 5 if number == 27 else 8])
    with pytest.raises(calib.CalibError, match=r"(?s)27\.npy.*27 samples are saved"):
        calib.record(model, folder, out=out, client=client)
    (folder / "27.npy").unlink()
    assert_same_dump(
        calib.record(model, folder, out=out, client=client, resume=True), calib.record(model, folder), shards=True
    )


def test_a_stale_copy_of_the_data_is_refused(client, model, data, tmp_path, monkeypatch):
    (tmp_path / "stale").mkdir()
    stale, rows, prepare = tmp_path / "stale" / data.name, np.load(data)["x"], tasks.prepare
    rows[300:] *= 2
    np.savez(stale, x=rows)

    def elsewhere(*arguments):
        work = prepare(*arguments)
        return replace(work, source=work.source._replace(path=stale))

    monkeypatch.setattr(tasks, "prepare", elsewhere)
    with pytest.raises(calib.CalibError, match=r"holds other data: .* differs"):
        calib.record(model, data, client=client)


def test_a_worker_that_lacks_the_model_says_so(client, model):
    def vanishing():
        model.unlink()
        yield from samples(3)

    with pytest.raises(calib.CalibError, match="on a Dask worker"):
        calib.record(model, vanishing(), client=client)


def test_a_worker_that_lacks_calib_says_so(model, data, tmp_path):
    with loopback(1, tmp_path) as local, Client(local, set_as_default=False) as client:
        client.run(lambda: sys.modules.update(calib=None))
        with pytest.raises(calib.CalibError, match="needs this version of calib"):
            calib.record(model, data, client=client)


def test_a_lost_scheduler_is_one_error(cli, model, data, tmp_path):
    with loopback(0, tmp_path) as local, ThreadPoolExecutor() as pool:
        run = pool.submit(cli, "record", model, data, "--scheduler", local.scheduler_address, status=1)
        wait_until(lambda: local.scheduler.tasks or run.done())
        local.close()
        assert "cluster was lost" in run.result().stderr


def test_a_worker_is_killed(client, model, data):
    before, killed = set(client.run(os.getpid).values()), []

    def kill(done, total):
        if not killed:
            killed.append((done, min(before)))
            os.kill(min(before), signal.SIGKILL)

    assert_same_dump(calib.record(model, data, client=client, progress=kill), calib.record(model, data), shards=True)
    assert killed[0][0] < 100
    client.wait_for_workers(2)
    assert killed[0][1] not in client.run(os.getpid).values()


def test_a_scheduler_that_does_not_answer_is_one_error(model, data, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(calib.CalibError, match="cannot reach"):
            calib.record(model, data, scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")


def test_an_address_without_a_port_is_one_error(cli, model, data):
    assert "missing port" in cli("record", model, data, "--scheduler", "127.0.0.1", status=1).stderr


def test_hooks_are_refused(client, model, data):
    with pytest.raises(calib.CalibError, match="cluster"):
        calib.record(model, data, client=client, hooks=[object()])


def test_without_dask_the_extra_is_named(model, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(calib.CalibError, match=r"onnx-calib\[dask\]"):
        calib.record(model, data, client=object())
