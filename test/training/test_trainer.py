"""Checkpoints, resuming and distributed training."""

import os
import re
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from support.training_data import build_train_arguments, record_bag, run_training

from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.training import run

pytestmark = pytest.mark.usefixtures("memoized_samples")

OPTIONS = "--recipe monocular --blocks 4 --patches 48 --batch 2"
SAVE_FINAL_STATE_SCRIPT = """
import os, sys, torch
from dinodepth_ros.tools.cli.main import main
from dinodepth_ros.training import run, trainer

def train_and_save_state(recipe, *arguments):
    losses = trainer.run_training_loop(recipe, *arguments)
    torch.save((recipe.state_dict(), losses), f"{__file__}.{os.environ['RANK']}")
    return losses

run.run_training_loop = train_and_save_state
sys.exit(main())
"""


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    drive = SimulatedDrive(seed=1, size_px=(320, 240))
    return record_bag(tmp_path_factory.mktemp("trainer") / "bag", drive, 24, 5)


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "model.training" / "checkpoint.pt"


@pytest.mark.slow
def test_killed_run_resumes_to_identical_weights(bag, tmp_path, checkpoint_path, capsys):
    model, reference = tmp_path / "model", tmp_path / "reference"
    options = f"{OPTIONS} --steps 40"
    command = [sys.executable, "-m", "dinodepth_ros", *build_train_arguments(bag, model, options)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not checkpoint_path.exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGSTOP)
        exit_code = run_training(bag, model, options)
        process.kill()
    assert exit_code == 1
    assert "another process is training" in capsys.readouterr().err
    assert 0 < len(torch.load(checkpoint_path)["losses"]) < 40
    assert not model.exists()

    assert run_training(bag, model, f"{OPTIONS} --steps 50") == 1
    assert "unfinished run with steps 40, not 50" in capsys.readouterr().err
    assert run_training(bag, model, options) == 0
    assert "Resuming at step" in capsys.readouterr().err
    assert run_training(bag, reference, options) == 0
    actual, expected = (load_file(path / "head.safetensors") for path in (model, reference))
    assert all(torch.equal(actual[name], expected[name]) for name in actual)
    assert set(tmp_path.iterdir()) == {model, reference}


@pytest.mark.slow
def test_two_ranks_synchronize_gradients(bag, tmp_path):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    (script := tmp_path / "save_final_state.py").write_text(SAVE_FINAL_STATE_SCRIPT)
    arguments = build_train_arguments(bag, tmp_path / "model", f"{OPTIONS} --steps 6")
    result = subprocess.run(
        [sys.executable, *launcher.split(), script, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Wrote") == 1
    (weights_0, losses_0), (weights_1, losses_1) = (torch.load(f"{script}.{i}") for i in (0, 1))
    assert len(losses_0) == len(losses_1) == 6
    assert losses_0 != losses_1  # the ranks sample different batches
    assert all(torch.equal(weights_0[name], weights_1[name]) for name in weights_0)
    assert weights_0["stacks.pose.4.weight"].any()  # initialized to zero
    assert (tmp_path / "model" / "pairs.npz").is_file()


def test_run_with_default_step_count_resumes(bag, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "DEFAULT_STEP_RANGE", (2, 3))
    with monkeypatch.context() as patch:
        patch.setattr(run, "save_model", Mock(side_effect=KeyboardInterrupt))
        assert run_training(bag, tmp_path / "model", OPTIONS) == 130
    assert run_training(bag, tmp_path / "model", OPTIONS) == 0
    assert "Resuming at step 3" in capsys.readouterr().err


def test_checkpoint_resumes_after_graph_version_changes(bag, tmp_path, monkeypatch, capsys):
    arguments = bag, tmp_path / "model", "--steps 1 --patches 48"
    monkeypatch.setattr(run, "save_model", Mock(side_effect=KeyboardInterrupt))
    assert run_training(*arguments) == 130
    monkeypatch.setattr("dinodepth_ros.models.model.GRAPH_VERSION", 99)
    assert run_training(*arguments) == 130
    assert "Resuming at step 1" in capsys.readouterr().err


def test_minutes_option_limits_the_run(bag, tmp_path, capsys):
    assert run_training(bag, tmp_path / "model", f"{OPTIONS} --minutes 0.01") == 0
    assert int(re.search(r"in (\d+) steps", capsys.readouterr().out)[1]) < 300


def test_corrupt_checkpoint_is_reported_and_preserved(bag, tmp_path, checkpoint_path, capsys):
    checkpoint_path.parent.mkdir()
    checkpoint_path.write_bytes(b"PK\3\4 truncated")
    assert run_training(bag, tmp_path / "model", OPTIONS) == 1
    assert f"{checkpoint_path} is corrupt" in capsys.readouterr().err
    assert checkpoint_path.exists()


@pytest.mark.parametrize("version", [1, 3])
def test_other_checkpoint_format_is_rejected(bag, tmp_path, checkpoint_path, capsys, version):
    checkpoint_path.parent.mkdir()
    torch.save({"format_version": version}, checkpoint_path)
    assert run_training(bag, tmp_path / "model", OPTIONS) == 1
    assert f"has format version {version}, not 2" in capsys.readouterr().err
    assert checkpoint_path.exists()
