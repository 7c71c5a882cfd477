"""The last lines of `calib record`."""

import numpy as np
from runs import attention

import calib


def test_skipped_tensors_untaken_branches_and_findings_are_told(cli, save, tmp_path):
    np.save(tmp_path / "positive.npy", np.random.default_rng(0).uniform(1, 2, (5, 8)).astype(np.float32))
    lines = cli("record", save(attention()), "positive.npy").stdout.splitlines()
    stats = calib.load(tmp_path / "stats.h5")
    assert lines[:4] == [
        f"Recorded {len(stats)} tensors over 5 samples in stats.h5",
        "Skipped 2 tensors: `calib show --skipped` gives the reasons.",
        "Never taken: the else_branch of ops[0, 0, 7].",
        "",
    ]
    assert lines[4:] == [line for finding in stats.findings() for line in finding.lines()] != []


def test_an_empty_shard_is_told_as_such(cli, save, tmp_path):
    np.save(tmp_path / "two.npy", np.ones((2, 8), np.float32))
    said = cli("record", save(attention()), "two.npy", "--shard", "2/3").stdout
    assert "over 0 samples (shard 2/3)" in said
    assert "Never taken" not in said
