import numpy as np
import pytest
import torch

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.samples import SequenceSample
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import remap_bilinear
from dinodepth_ros.geometry.se3 import from_xyz_rpy
from dinodepth_ros.inference.two_view import matcher
from dinodepth_ros.inference.two_view.network import DilatedConvNet, load_two_view_networks
from dinodepth_ros.inference.two_view.posed_image import PosedImage, reproject_static_pixels
from dinodepth_ros.training.photometric_loss import MultiViewBatch, compute_reprojection_loss
from dinodepth_ros.training.recipes.base import TorchDilatedConvNet

DRIVE = SimulatedDrive(seed=1, size_px=(320, 240))


def render_posed_image(time_s):
    """The principal point is off-center, so a horizontal flip must move it."""
    rgb, depth_m = (a[:, 40:] for a in DRIVE.render_frame(time_s))
    camera_model = CameraModel((280, 240), DRIVE.camera_model.focal_px, (119.5, 119.5))
    world_from_base = from_xyz_rpy([1, 2, 3, 0.1, 0.2, 0.3]) @ DRIVE.trajectory(time_s)
    pose = world_from_base @ DRIVE.base_from_camera
    return PosedImage(rgb.copy(), camera_model, np.ones((1, 1)), pose), 1 / depth_m


def test_numpy_network_matches_torch():
    torch.manual_seed(0)
    network, features = TorchDilatedConvNet(5, 3), torch.randn(1, 7, 20, 5)
    torch.nn.init.normal_(network[-1].weight)
    weights = {f"x.{name}": value.numpy() for name, value in network.state_dict().items()}
    expected = network(features)[0].detach().numpy()
    assert DilatedConvNet(weights, "x")(features[0].numpy()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("content", [None, b"", b"PK\3\4", b"text"])
def test_corrupt_weights_error_names_file(tmp_path, content):
    if content is not None:
        (tmp_path / "pairs.npz").write_bytes(content)
    with pytest.raises(DinoDepthError, match="npz is missing or corrupt"):
        load_two_view_networks(tmp_path / "pairs.npz")


@pytest.mark.parametrize("is_flipped", [False, True])
def test_true_depth_minimizes_photometric_error_in_numpy_and_torch(is_flipped):
    (image, inverse_depth), (reference, _) = render_posed_image(1.4), render_posed_image(1)
    sample = SequenceSample(image, reference)
    if is_flipped:
        sample, inverse_depth = sample.flip_horizontally(), inverse_depth[:, ::-1].copy()
    image, reference, factors = sample.target_image, sample.previous_image, (1, 0.9, 1.1)
    pose = image.compute_relative_pose(reference)
    tables = reproject_static_pixels(image.camera_model, inverse_depth, pose, factors)
    warped = (remap_bilinear(reference.gray, table) for table in tables)
    errors = [np.abs(gray - image.gray.astype(float)).mean() for gray in warped]
    batch = MultiViewBatch.from_samples([sample], torch.device("cpu"))
    tensor = torch.from_numpy(inverse_depth[None])
    points = (batch.transform_to_sources(k * tensor, batch.source_from_target) for k in factors)
    losses = [compute_reprojection_loss(batch, batch.project_points(p), (1,)) for p in points]
    for at_true_depth, *at_scaled_depths in (errors, losses):
        assert all(at_true_depth < other for other in at_scaled_depths)


def test_cost_volume_corrects_depth_and_limits_its_increase():
    (image, inverse_depth), (reference, _) = render_posed_image(1.4), render_posed_image(1)
    outputs = np.zeros(matcher.OUTPUT_CHANNELS)
    outputs[-1] = 9  # maximum confidence

    def compute_correction(log_error):
        features = matcher.build_cost_volume(
            image, reference, inverse_depth * np.float32(np.exp(log_error))
        )
        return matcher.compute_log_correction(np, 3 * features, outputs) / 3

    assert np.quantile(compute_correction(-0.5), 0.7) > 0.35
    assert np.quantile(compute_correction(0.5), 0.3) < -0.15
    assert compute_correction(0.5).min() > -matcher.MAX_LOG_DEPTH_INCREASE - 1e-6
