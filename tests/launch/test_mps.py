"""Sharing a GPU, against a stand-in for the MPS control program."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from distgemm.launch import LaunchError, mps, start
from distgemm.launch.gpus import visible_gpus
from tests.ranks import PROGRAMS, ROOT, run_python

GPUS = ["GPU-11111111-2222-3333-4444-555555555555"]


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    control = tmp_path / "nvidia-cuda-mps-control"
    fake = shlex.join([sys.executable, str(PROGRAMS / "fake_mps_control.py")])
    control.write_text(f'#!/bin/sh\nexec {fake} "$@"\n')
    control.chmod(0o755)
    return {
        **os.environ,
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "3",
        "FAKE_MPS_JOURNAL": str(tmp_path / "journal"),
    }


def journal(environment):
    path = Path(environment["FAKE_MPS_JOURNAL"])
    return path.read_text().splitlines() if path.exists() else []


def daemon_is_gone(environment):
    return not Path("/proc", journal(environment)[0].split()[1]).exists()


def run_on_one_gpu(count, environment, folder, monkeypatch):
    monkeypatch.setattr(start, "visible_gpus", lambda _: GPUS)
    arguments = [str(PROGRAMS / "launch_report.py"), str(folder)]
    status = start.start_ranks(count, arguments, environment=environment)
    return status, [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]


def test_more_ranks_than_gpus_run_under_a_private_daemon(environment, tmp_path, monkeypatch):
    status, reports = run_on_one_gpu(2, environment, tmp_path, monkeypatch)
    assert (status, len(reports)) == (0, 2)
    for report in reports:
        assert report["daemon_listening"]
        assert report["environment"]["CUDA_VISIBLE_DEVICES"] == GPUS[0]
        assert not Path(report["environment"]["CUDA_MPS_PIPE_DIRECTORY"]).parent.exists()
    started, ended = journal(environment)
    assert (started.split()[2], ended) == (GPUS[0], "drained")
    assert daemon_is_gone(environment)


def test_a_gpu_for_each_rank_needs_no_daemon(environment, tmp_path, monkeypatch):
    status, _ = run_on_one_gpu(1, environment | {"REPORT_STATUS": "3"}, tmp_path, monkeypatch)
    assert (status, journal(environment)) == (3, [])


def test_the_daemon_drains_after_an_interrupt(environment):
    with pytest.raises(KeyboardInterrupt), mps.private_mps(environment, GPUS):
        raise KeyboardInterrupt
    assert journal(environment)[-1] == "drained"


def test_socket_paths_stay_short(environment, tmp_path, monkeypatch):
    deep = tmp_path / ("x" * 120)
    deep.mkdir()
    monkeypatch.setattr(mps.tempfile, "tempdir", str(deep))
    with mps.private_mps(environment, GPUS) as clients:
        assert len(clients["CUDA_MPS_PIPE_DIRECTORY"]) < 70


def test_the_users_own_daemon_is_left_alone(environment, tmp_path):
    environment["CUDA_MPS_PIPE_DIRECTORY"] = str(tmp_path)
    with mps.private_mps(environment, GPUS) as clients:
        assert clients == environment
    assert journal(environment) == []


def test_a_missing_control_program_is_a_warning(environment, tmp_path):
    environment["PATH"] = str(tmp_path / "empty")
    with (
        pytest.warns(RuntimeWarning, match="nvidia-cuda-mps-control is not on PATH"),
        mps.private_mps(environment, GPUS) as clients,
    ):
        assert clients == environment


def test_a_daemon_that_cannot_start_is_quoted(environment):
    environment["FAKE_MPS_BEHAVIOUR"] = "crash"
    with pytest.raises(LaunchError, match="status 1: no device supports MPS"):
        mps.private_mps(environment, GPUS).__enter__()


def test_a_daemon_that_never_drains_is_ended(environment, monkeypatch):
    monkeypatch.setattr(mps, "_DRAIN_TIMEOUT", 0.5)
    environment["FAKE_MPS_BEHAVIOUR"] = "never-drain"
    with pytest.warns(RuntimeWarning, match="had not drained"), mps.private_mps(environment, GPUS):
        pass
    assert daemon_is_gone(environment)


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_hidden_gpus_are_not_counted(hidden):
    assert visible_gpus({**os.environ, "CUDA_VISIBLE_DEVICES": hidden}) == []


@pytest.mark.gpu
def test_gpus_are_listed_as_torch_sees_them():
    program = """
import torch
for index in range(torch.cuda.device_count()):
    print(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
"""
    assert run_python(["-c", program], gpus=True).stdout.split() == visible_gpus()
