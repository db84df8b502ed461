"""The metric heads, planes and eigen: their components, training, export and inference."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.portability import assert_portable
from support.training_data import run_training

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.labeled_directory import write_labeled_images
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.models.architectures.loading import load_network
from dinodepth_ros.models.architectures.planes_head import DepthDistribution, refine_with_planes
from dinodepth_ros.models.architectures.resnet import ResNet
from dinodepth_ros.models.architectures.vit import IMAGENET_MEAN, IMAGENET_STD
from dinodepth_ros.models.model import BackboneSource
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.models.spec import METRIC_DEPTH, ModelSpec
from dinodepth_ros.tools.cli.main import main
from dinodepth_ros.training import losses
from dinodepth_ros.training.augmentation import sample_metric_view
from dinodepth_ros.training.batches import MetricBatchSampler
from dinodepth_ros.training.config import IMAGENET_ENCODERS
from dinodepth_ros.training.distribution_regression import DistributionRegression
from dinodepth_ros.training.run_directory import RunDirectory

SIZE_PX = (112, 84)
CAMERA = CameraModel((160, 120), (130, 130), (70, 62))


def create_reference_resnet(layer_type):
    """Return a small ResNet from transformers, and its weights with timm's keys."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[2, 1, 1, 1], layer_type=layer_type
    )
    reference = transformers.ResNetModel(config)
    reference(torch.randn(2, 3, 64, 64))  # updates the batch normalization statistics
    renames = {
        r"embedder.embedder.convolution": "conv1",
        r"embedder.embedder.normalization": "bn1",
        r"encoder.stages.(\d).layers": lambda m: f"layer{int(m[1]) + 1}",
        r"layer.(\d).convolution": lambda m: f"conv{int(m[1]) + 1}",
        r"layer.(\d).normalization": lambda m: f"bn{int(m[1]) + 1}",
        r"shortcut.convolution": "downsample.0",
        r"shortcut.normalization": "downsample.1",
    }
    weights = reference.state_dict()
    for pattern, name in renames.items():
        weights = {re.sub(pattern, name, key): value for key, value in weights.items()}
    return reference.eval(), weights


@pytest.fixture(scope="module")
def dataset(recording, tmp_path_factory):
    directory = tmp_path_factory.mktemp("heads") / "stills"
    frames = list(zip(recording.images.values(), recording.ground_truth_m.values(), strict=True))
    camera = recording.drive.camera_model.resize_to((160, 120))
    samples = [LabeledImage(rgb[::4, ::4], z_m[::4, ::4], camera) for rgb, z_m in frames[::4]]
    write_labeled_images(directory, samples, "")
    return directory


@pytest.fixture
def train_model(dataset, tmp_path, monkeypatch):
    save_file(create_reference_resnet("basic")[1], tmp_path / "model.safetensors")
    monkeypatch.setitem(IMAGENET_ENCODERS, "resnet18", BackboneSource(tmp_path, "main", ()))

    def train_small_model(name, options, **path_options):
        options += " --patches 48 --batch 2"
        return run_training(dataset, tmp_path / name, options, validate=dataset, **path_options)

    return train_small_model


def parse_native_scale_error(output, name):
    return float(re.search(rf"own metres.*\n +{name} +([\d.]+)", output)[1])


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
def test_resnet_matches_transformers(layer_type):
    (reference, weights), image = create_reference_resnet(layer_type), torch.rand(1, 42, 56, 3)
    pixels = (image - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    stages = reference(pixels.permute(0, 3, 1, 2), output_hidden_states=True).hidden_states[1:]
    for actual, expected in zip(ResNet(weights)(2 * image - 1), stages, strict=True):
        assert torch.allclose(actual.permute(0, 3, 1, 2), expected, atol=1e-4)


@pytest.mark.parametrize("head_type", ["planes", pytest.param("eigen", marks=pytest.mark.slow)])
def test_head_learns_metric_depth_exports_and_runs(
    head_type, train_model, tmp_path, write_bag, drive_messages, capsys
):
    assert train_model("model", f"--head {head_type} --encoder resnet18 --steps 60") == 0
    assert parse_native_scale_error(capsys.readouterr().out, "model") < 0.45
    model = open_model(str(tmp_path / "model"))
    assert (model.source.head_type, model.spec.output) == (head_type, METRIC_DEPTH)
    assert_portable(model, SIZE_PX)
    bag = write_bag(drive_messages[:30])
    assert main(["run", str(bag), str(tmp_path / "out"), "--set", f"model={model.name}"]) == 0
    assert "4 frames" in capsys.readouterr().out


def test_planes_head_freezes_lite_and_resumes_to_identical_weights(
    train_model, lite, tmp_path, monkeypatch, capsys
):
    def save_and_interrupt(run_directory, state, save_checkpoint=RunDirectory.save_checkpoint):
        save_checkpoint(run_directory, state)
        if len(state["losses"]) >= 8:
            raise KeyboardInterrupt

    options = "--head planes --steps 14"
    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "save_checkpoint", save_and_interrupt)
        assert train_model("resumed", options) == 130
    assert train_model("resumed", options) == train_model("reference", options) == 0
    captured = capsys.readouterr()
    assert "Resuming at step" in captured.err
    assert parse_native_scale_error(captured.out, "reference") < 0.35
    actual = load_file(tmp_path / "resumed" / "head.safetensors")
    expected = load_file(tmp_path / "reference" / "head.safetensors")
    expected_lite = load_file(lite.source.head_path)
    assert all(torch.equal(actual[name], expected[name]) for name in actual)
    assert all(torch.equal(actual[f"lite.{name}"], expected_lite[name]) for name in expected_lite)
    network = load_network(open_model(str(tmp_path / "reference")), SIZE_PX)
    assert sum(value.numel() for value in network.state_dict().values()) < 46e6


def test_fine_tuning_inherits_head_type_and_disabled_parts(train_model, tmp_path, capsys):
    start, model = tmp_path / "start", tmp_path / "model"
    options = "--head planes --encoder resnet18 --without distribution --without coefficients"
    assert train_model("start", f"{options} --steps 1") == 0
    assert train_model("model", "--steps 1", start=start) == 0
    assert open_model(str(model)).source.disabled_parts == ("coefficients", "distribution")
    names = load_file(model / "head.safetensors")
    assert not [name for name in names if name.startswith(("planes", "distribution"))]
    assert train_model("rejected", "--steps 1 --head lite", start=start) == 1
    assert "has a different head" in capsys.readouterr().err
    manifest = model / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"without": ["unknown"]}))
    with pytest.raises(DinoDepthError, match="without may list only"):
        open_model(str(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--encoder resnet18", "--encoder requires --head"),
        ("--head eigen --without 3d", "--without requires --head planes"),
        ("--head planes --start none", "requires a trained lite head"),
        ("--head planes --recipe adapt", "requires --recipe supervised"),
    ],
)
def test_incompatible_options_are_rejected(options, message, tmp_path, capsys):
    assert run_training(tmp_path, tmp_path / "model", options) == 1
    assert message in capsys.readouterr().err


def test_plane_refinement_denoises_slope_and_preserves_box():
    torch.manual_seed(0)
    clean = torch.linspace(0.2, 1, 96)[:, None].repeat(1, 1, 1, 128)
    clean[..., 40:56, 50:70] = 0.9
    noise = torch.randn(1, 1, 48, 64).repeat_interleave(2, 2).repeat_interleave(2, 3)
    noisy = clean.log() + 0.01 * noise
    refined = refine_with_planes(noisy, torch.zeros(1, 3, 48, 64))
    error = (refined - clean.log()).abs()
    assert error.mean() < 0.7 * (noisy - clean.log()).abs().mean()
    assert error[..., 40:56, 50:70].max() < 0.05  # the box differs from the slope by at least 0.3
    assert (refined - noisy).abs().max() < 0.03


def test_plane_refinement_preserves_exact_plane_at_odd_size():
    plane = (0.3 + 0.01 * torch.arange(70.0)[:, None] + 0.004 * torch.arange(95.0))[None, None]
    refined = refine_with_planes(plane.log(), torch.zeros(1, 3, 35, 48))
    assert (refined.exp() / plane - 1).abs().max() < 1e-3


def test_distribution_regression_generalizes_to_held_out_image():
    torch.manual_seed(0)
    log_depth = torch.randn(201, 1, 1) + torch.linspace(-0.5, 0.5, 36).expand(20, 36)
    features = torch.cat([2 * log_depth[:, None] + 7, torch.randn(201, 5, 20, 36)], 1)
    valid = torch.ones_like(log_depth, dtype=torch.bool)
    valid[1] = False  # an unlabeled image
    regression = DistributionRegression(module := DepthDistribution(6))
    regression.accumulate_batch(features[1:], log_depth[1:], valid[1:])
    regression.solve_weights(module)
    expected = log_depth[0].quantile((torch.arange(16) + 0.5) / 16)
    assert (module(features[:1])[0] - expected).abs().max() < 0.15


@pytest.mark.parametrize("seed", range(6))
def test_metric_augmentation_preserves_object_size(seed):
    """A square of 1 m on a wall, to the right of the optical axis."""
    rays = (CAMERA.get_pixel_coordinates() - CAMERA.center_px) / CAMERA.focal_px
    x_m, y_m = (3 * rays).T.reshape(2, 120, 160)
    depth_m = np.where((np.abs(x_m - 0.6) < 0.5) & (np.abs(y_m) < 0.5), 3, 0).astype(np.float32)
    sample, flip = LabeledImage(np.zeros((120, 160, 3), np.uint8), depth_m, CAMERA), seed % 2 == 1
    _, z_m, _, _, rays = sample_metric_view(
        sample, (378, 280), np.random.default_rng(seed), flip=flip
    )
    points_m = (rays * z_m[..., None])[z_m > 0]
    assert points_m.std(axis=0) * 12**0.5 == pytest.approx([1, 1], abs=0.04)
    assert points_m[:, 0].mean() == pytest.approx(-0.6 if flip else 0.6, abs=0.25)


def test_metric_sampler_samples_without_replacement():
    blank = LabeledImage(np.zeros((120, 160, 3), np.uint8), np.ones((120, 160), np.float32), CAMERA)
    samples = [replace(blank, depth_m=blank.depth_m * 2**i) for i in range(6)]
    sampler = MetricBatchSampler([samples], ModelSpec(patches=48), 2)
    depths_m = np.concatenate([sampler[seed][1][0][:, 20, 28] for seed in range(3)])
    assert sorted(np.rint(np.log2(depths_m))) == list(range(6))


def test_3d_losses_penalize_curvature_and_ignore_scale_and_unlabeled_pixels():
    v, u = torch.meshgrid(
        torch.linspace(-0.4, 0.4, 60), torch.linspace(-0.5, 0.5, 80), indexing="ij"
    )
    rays, inverse_depth = torch.stack([u, v, 1 + 0 * u], 2), (0.6 + v)[None]
    depth_m = (u < 0.3) / inverse_depth

    def compute_losses(log_inverse_depth):
        log_inverse_depth = log_inverse_depth.where(depth_m > 0, 3)
        predicted_m = losses.align_depth_scale(log_inverse_depth, depth_m)
        clouds = rays * predicted_m[..., None], rays * depth_m[..., None]
        point_loss = losses.compute_point_loss(*clouds)
        normal_loss = losses.compute_virtual_normal_loss(*clouds, 0)
        collinearity_loss = losses.compute_collinearity_loss(log_inverse_depth, depth_m)
        return torch.stack([point_loss, normal_loss, collinearity_loss])

    assert compute_losses(inverse_depth.log() + 1).max() < 1e-3
    curved = inverse_depth * (1 + 0.1 * (12 * u).sin())
    assert compute_losses(curved.log()).min() > 0.05
    compressed = curved + 0.5  # a smaller depth range must not reduce the collinearity loss
    assert compute_losses(compressed.log())[2] > 0.95 * compute_losses(curved.log())[2]
