import numpy as np
import pytest
import torch
from support.pose_baseline import PnpInitializer, score_pose_initializer

from dinodepth_ros.datasets.simulation.tracks import generate_tracks
from dinodepth_ros.odometry.pose_net import DEFAULT_WEIGHTS_PATH, PoseNet, forward
from dinodepth_ros.tools.cli.main import main

PAIR = generate_tracks(np.random.default_rng(5), 200)


def test_shipped_weights_are_small_and_outperform_pnp():
    assert DEFAULT_WEIGHTS_PATH.stat().st_size < 2e6
    scores, baseline = (score_pose_initializer(cls, 200) for cls in (PoseNet, PnpInitializer))
    for metric in ("translation_px", "rotation_px", "over_5_px"):
        assert scores[metric] < 0.8 * baseline[metric]
    assert scores["moving_precision"] > 0.9
    assert scores["moving_recall"] > 0.8


def test_numpy_and_torch_outputs_match():
    pose, probability = PoseNet()(PAIR.before, PAIR.after, PAIR.inverse_range)
    inputs = (torch.tensor(a[None]).float() for a in (PAIR.before, PAIR.after, PAIR.inverse_range))
    weights = {name: torch.tensor(array) for name, array in np.load(DEFAULT_WEIGHTS_PATH).items()}
    rotation, translation, logit = forward(torch, weights, *inputs)[-1]
    assert pose[:3, :3] == pytest.approx(rotation[0].numpy(), abs=1e-4)
    assert pose[:3, 3] == pytest.approx(translation[0, 0].numpy(), abs=1e-4)
    assert probability == pytest.approx(logit[0].sigmoid().numpy(), abs=0.02)


def test_output_is_equivariant_to_track_order_and_range_unit():
    pose, probability = PoseNet()(PAIR.before, PAIR.after, PAIR.inverse_range)
    scaled_pose, reversed_probability = PoseNet()(
        PAIR.before[::-1], PAIR.after[::-1], PAIR.inverse_range[::-1] / 50
    )
    assert scaled_pose[:3, 3] / 50 == pytest.approx(pose[:3, 3], abs=1e-4)
    assert reversed_probability[::-1] == pytest.approx(probability, abs=0.02)


def test_zero_flow_gives_the_identity_pose():
    pose, probability = PoseNet()(PAIR.before, PAIR.before, PAIR.inverse_range)
    assert pose == pytest.approx(np.eye(4), abs=1e-5)
    assert probability.max() < 0.5


@pytest.mark.slow
def test_train_pose_command_writes_usable_weights(tmp_path):
    path = tmp_path / "pose.npz"
    assert main(["train-pose", "--steps", "150", "--out", str(path)]) == 0
    assert score_pose_initializer(lambda: PoseNet(path), 100)["rotation_px"] < 0.3
