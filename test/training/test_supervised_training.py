"""Supervised training of the lite head: labels, augmentation and the loss."""

import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from support.pipeline_harness import create_box
from support.training_data import SMALL_MODEL_OPTIONS, parse_aligned_errors, run_training

from dinodepth_ros.datasets.bag_labels import extract_labeled_images
from dinodepth_ros.datasets.depth_labels import compute_ground_masks, preprocess_labels
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy
from dinodepth_ros.training.augmentation import IGNORE_LABEL, sample_random_view
from dinodepth_ros.training.evaluation.depth_error import compute_depth_error
from dinodepth_ros.training.losses import compute_aligned_residual, compute_supervised_loss


@pytest.fixture
def dataset(tmp_path, recording):
    rows = ["id,fx,fy,cx,cy"]
    for stamp_ns in list(recording.images)[::6]:
        cv2.imwrite(str(tmp_path / f"{stamp_ns}.jpg"), recording.images[stamp_ns][..., ::-1])
        encoded = (recording.ground_truth_m[stamp_ns][::2, ::2] * 256).astype(np.uint16)
        cv2.imwrite(str(tmp_path / f"{stamp_ns}.png"), encoded)
        rows.append(f"{stamp_ns},480,480,319.5,239.5")
    (tmp_path / "cameras.csv").write_text("\n".join(rows))
    return tmp_path


def test_supervised_recipe_trains_on_stills_and_rendered_images(dataset, capsys):
    options = f"--steps 100 --blocks 4 --rendered 3 {SMALL_MODEL_OPTIONS}"
    assert run_training(dataset, dataset / "model", options, validate=dataset) == 0
    output = capsys.readouterr().out
    before, after = map(float, re.search(r"Loss ([\d.]+) -> ([\d.]+)", output).groups())
    assert output.startswith("supervised: 7 images")
    assert after < 0.7 * before
    assert parse_aligned_errors(output)[1] < 0.3


def test_fine_tuning_starts_from_lite_and_four_frames_are_inconclusive(dataset, capsys):
    assert run_training(dataset, dataset / "model", "--steps 1 --batch 2", validate=dataset) == 0
    output = capsys.readouterr().out
    before, after = parse_aligned_errors(output)
    assert after == pytest.approx(before, abs=0.02)
    assert "too few frames to tell" in output
    assert (dataset / "model" / "evaluation.txt").read_text() in output


def test_missing_label_file_is_reported(dataset, capsys):
    label_path = next(dataset.glob("*.png"))
    label_path.unlink()
    assert run_training(dataset, dataset / "model") == 1
    assert label_path.name in capsys.readouterr().err
    assert not (dataset / "model").exists()


def test_bag_without_ground_truth_is_labeled_by_landmarks(write_bag, drive_messages, recording):
    labels = list(extract_labeled_images(write_bag(drive_messages), {}))[-1].depth_m
    true_m = list(recording.ground_truth_m.values())[-1][::2, ::2]
    assert compute_depth_error(true_m, labels).scale_error < 0.03
    assert np.count_nonzero(labels) > 500


def test_lidar_labels_are_extended_upward_by_landmarks(data):
    samples = list(extract_labeled_images(data / "bags" / "kitti_0001", {}))
    assert len(samples) == 36
    road_m = samples[10].depth_m[-10:, 200:300]
    assert np.median(road_m[road_m > 0]) == pytest.approx(6.3, abs=0.6)
    assert samples[10].depth_m[:30].any()  # above the lidar's field of view


@pytest.mark.parametrize("seed", range(8))
def test_augmentation_preserves_planarity(seed):
    camera = CameraModel((512, 384), (400, 400), (255.5, 191.5))
    inverse_depth = 0.2 + camera.get_pixel_coordinates() @ [0.0004, 0.001]
    depth_m = (1 / inverse_depth).reshape(384, 512).astype(np.float32)
    sample = LabeledImage(np.zeros((384, 512, 3), np.uint8), depth_m, camera)
    _, depth_m, sky, _ = sample_random_view(sample, (378, 280), np.random.default_rng(seed))
    y, x = np.nonzero(depth_m)
    design = np.column_stack([x, y, np.ones_like(x)])
    fitted = design @ np.linalg.lstsq(design, 1 / depth_m[y, x], rcond=None)[0]
    assert np.abs(fitted * depth_m[y, x] - 1).max() < 0.005
    assert (sky == np.where(depth_m > 0, 0, IGNORE_LABEL)).all()


def test_ground_plane_fit_excludes_table():
    base_from_camera = from_xyz_rpy([0, 0, 1.4, 0, 0.3, 0]) @ BODY_FROM_OPTICAL
    drive = SimulatedDrive(3, (320, 240), base_from_camera=base_from_camera)
    table = [create_box(drive.trajectory(0) @ from_xyz_rpy([1.4, 0.5, 0, 0, 0, 0]), (1, 1, 0.35))]
    image, depth_m = replace(drive, dynamic_objects=lambda _: table).render_frame(0)
    plane = preprocess_labels(LabeledImage(image, depth_m, drive.camera_model)).ground_plane
    assert plane == pytest.approx(-drive.base_from_camera[2, :3] / 1.4, abs=0.01)
    on_ground, off_ground = compute_ground_masks(depth_m, drive.camera_model, plane)
    table_mask = np.abs(depth_m - drive.render_frame(0)[1]) > 0.5
    assert table_mask.any()
    assert off_ground[table_mask].all()
    assert on_ground.mean() > 0.2
    low_camera_sample = LabeledImage(image, depth_m / 2, drive.camera_model)
    assert preprocess_labels(low_camera_sample).ground_plane is None


def test_preprocessing_removes_flying_pixels_and_preserves_slopes():
    depth_m = np.tile(1 / np.linspace(0.05, 1, 60, dtype=np.float32)[:, None], (1, 60))
    depth_m[20:40, :30], depth_m[20:40, 30] = 0.5, 0.8
    camera = CameraModel((60, 60), (60, 60), (30, 30))
    labels_m = preprocess_labels(LabeledImage(None, depth_m, camera)).depth_m
    assert not labels_m[22:38, 30].any()
    assert labels_m[5:, 40:].all()


def test_loss_is_invariant_to_scale_batch_size_and_unlabeled_pixels():
    torch.manual_seed(0)
    depth_m = torch.rand(2, 32, 32) * 5 + 1
    output = torch.stack(
        [-depth_m.log() + 1, *[torch.full_like(depth_m, -20)] * 2, depth_m * 0], dim=1
    )
    depth_m[:, :8], output[:, 0, :8] = 0, 3
    sky = torch.zeros_like(depth_m)
    correct_loss, flipped_loss = (
        compute_supervised_loss(o, depth_m, sky, sky) for o in (output, output.flip(-1))
    )
    assert correct_loss < 0.1 * flipped_loss
    repeated = (tensor.repeat_interleave(4, 0) for tensor in (output.flip(-1), depth_m, sky, sky))
    assert compute_supervised_loss(*repeated).item() == pytest.approx(flipped_loss.item(), rel=1e-4)
    target, valid = torch.rand(2, 8, 8), torch.ones(2, 8, 8, dtype=torch.bool)
    assert compute_aligned_residual(50 * target + 7, target, valid).abs().max() < 1e-3
