"""Trains each self-supervised recipe briefly from an untrained head, and uses the result."""

import re
import shutil
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from support.pipeline_harness import PipelineHarness, create_box
from support.training_data import (
    MESSAGE_BUILDER,
    SMALL_MODEL_OPTIONS,
    append_ground_truth,
    compute_vehicle_depth_ratio,
    create_traffic_drive,
    generate_right_camera_messages,
    load_candidate_model,
    parse_aligned_errors,
    predict_depth_ratio,
    record_bag,
    run_training,
    write_messages,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, SimulatedRecording
from dinodepth_ros.geometry.se3 import from_xyz_rpy, invert_pose
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.models.spec import INVERSE_DEPTH
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.tools.cli.main import main

pytestmark = pytest.mark.usefixtures("memoized_samples", "memoized_features")

DRIVE = SimulatedDrive(seed=1, size_px=(400, 300))


@pytest.fixture(scope="module")
def recording():
    return SimulatedRecording(DRIVE, frame_count=36, rate_hz=5)


@pytest.fixture(scope="module")
def labeled_bag(recording, tmp_path_factory):
    messages = append_ground_truth(recording, recording.generate_messages(MESSAGE_BUILDER))
    return write_messages(tmp_path_factory.mktemp("labeled") / "bag", messages)


@pytest.fixture(scope="module")
def get_model(recording, labeled_bag, tmp_path_factory):
    """Map a recipe to a model directory, training it on first use."""
    directory = tmp_path_factory.mktemp("recipes")
    messages = list(recording.generate_messages(MESSAGE_BUILDER))
    monocular_bag = write_messages(directory / "monocular_bag", messages)

    @cache
    def train_recipe(recipe):
        bag = monocular_bag
        if recipe == "stereo":
            stereo_messages = [*messages, *generate_right_camera_messages(recording)]
            stereo_messages.sort(key=lambda item: get_message_stamp_ns(item[1]))
            bag = write_messages(directory / "stereo_bag", stereo_messages)
        options = f"--recipe {recipe} --blocks 4 --steps 80 {SMALL_MODEL_OPTIONS}"
        assert run_training(bag, directory / recipe, options, validate=labeled_bag) == 0
        return directory / recipe

    return train_recipe


def read_summary(model):
    return (model / "evaluation.txt").read_text()


def run_harness(model_spec, *arguments, **options):
    harness_type = type("ModelHarness", (PipelineHarness,), {"spec": model_spec})
    return harness_type(*arguments, **options)


def run_two_view_networks(model, frame_count, drive=DRIVE, **settings):
    """Run the pipeline with `model`'s two-view networks, and a fake depth network."""
    model_spec = replace(open_model(str(model)).spec, output=INVERSE_DEPTH)
    return run_harness(model_spec, drive, frame_count, **settings)


@pytest.mark.parametrize(
    "recipe",
    ["adapt", pytest.param("stereo", marks=pytest.mark.slow), "monocular", "multiframe", "dynamic"],
)
def test_recipe_outperforms_constant_depth(recipe, get_model, recording):
    depths_m = list(recording.ground_truth_m.values())[::4]
    constant_error = np.mean([np.abs(1 / (np.mean(1 / z) * z) - 1).mean() for z in depths_m])
    assert parse_aligned_errors(read_summary(get_model(recipe)))[1] < 0.7 * constant_error


@pytest.mark.parametrize("recipe", ["stereo", "monocular", "dynamic"])
def test_recipe_learns_metric_scale(recipe, get_model):
    candidate = load_candidate_model(get_model(recipe))
    assert candidate.model_spec.output == "metres"
    ratio = predict_depth_ratio(candidate, *DRIVE.render_frame(3))
    assert np.median(1 / ratio) == pytest.approx(1, abs=0.25)


def test_model_directory_reports_regression_and_has_tensorboard_events(get_model):
    model = get_model("adapt")
    assert "adapt is WORSE" in read_summary(model)  # than lite
    events = EventAccumulator(str(model / "curves"), {"scalars": 0}).Reload()
    assert [event.step for event in events.Scalars("loss/photometric")] == list(range(80))
    assert events.Images("depth")[-1].width == 2 * 168
    assert not model.with_name("adapt.training").exists()


def test_pose_cnn_estimates_metric_translation_without_odometry(get_model):
    harness = run_two_view_networks(get_model("monocular"), 25, odom_topic="none", pose_net="model")
    first, last = harness.motion_results[0], harness.motion_results[-1]
    actual = invert_pose(first.world_from_base) @ last.world_from_base
    start, end = (DRIVE.trajectory(result.stamp_ns / 1e9) for result in (first, last))
    expected = invert_pose(start) @ end
    assert np.linalg.norm(expected[:3, 3]) > 0.9
    assert actual[:3, 3] == pytest.approx(expected[:3, 3], abs=0.25)
    assert not harness.compute_errors()  # a learned scale never produces depth


def test_odometry_remains_the_scale_source_with_pose_cnn(get_model):
    harness = run_two_view_networks(get_model("monocular"), 14, pose_net="model")
    harness.assert_accurate_or_invalid(range(9, 14))
    assert harness.depth_results[-1].metric_depth.source == "odometry"


def test_fine_tuning_initializes_pose_cnn_from_start_model(get_model, labeled_bag, tmp_path):
    start, model = get_model("monocular"), tmp_path / "model"
    assert run_training(labeled_bag, model, "--recipe dynamic --steps 1", start=start) == 0
    old, new = (np.load(path / "pairs.npz")["pose.4.weight"] for path in (start, model))
    assert 0 < np.abs(new - old).max() < 0.1 * np.abs(old).max()


def test_pose_cnn_is_opt_in_and_requires_weights(get_model):
    assert not run_two_view_networks(get_model("monocular"), 6, odom_topic="none").motion_results
    with pytest.raises(DinoDepthError, match="has no pose CNN"):
        run_two_view_networks("lite", 1, pose_net="model")


def test_multiframe_outperforms_its_teacher_in_evaluation_and_pipeline(get_model):
    summary = read_summary(model := get_model("multiframe"))
    teacher, student = re.findall(r"^  multiframe(?:, one frame)? +([\d.]+)", summary, re.M)[-2:]
    assert float(student) < 0.97 * float(teacher)
    candidate, errors = load_candidate_model(model), []
    for model_spec in (replace(candidate.model_spec, pairs=None), candidate.model_spec):
        harness = run_harness(model_spec, DRIVE, 24, network=candidate)
        errors.append(np.mean(list(harness.compute_errors().values())[-6:]))
    assert errors[1] < errors[0]


def test_scene_flow_measures_dynamic_object(get_model):
    def create_crossing_box(time_s):
        return [create_box(from_xyz_rpy([4, 0.9 - 0.8 * time_s, 0, 0, 0, 0]), (0.3, 1, 1.2))]

    drive = replace(DRIVE, dynamic_objects=create_crossing_box)
    result = run_two_view_networks(get_model("dynamic"), 13, drive).depth_results[-1]
    optical, scene = result.flow.fields
    mask = drive.render_frame(1.2)[1] < DRIVE.render_frame(1.2)[1]
    mask = cv2.resize(mask.astype("f4"), scene.shape[1::-1])
    expected = (drive.trajectory(1.2) @ drive.base_from_camera)[:3, :3].T @ (0, -0.8, 0)
    assert np.median(scene[mask == 1], axis=0) == pytest.approx(expected, abs=0.35)
    assert scene[mask == 0].any(axis=1).mean() < 0.15
    assert np.median(optical[mask == 1, 0] - np.median(optical[mask == 0, 0])) > 5


@pytest.mark.slow
def test_run_writes_optical_and_scene_flow(get_model, tmp_path):
    model, bag = get_model("dynamic"), record_bag(tmp_path / "in", DRIVE, 12, 5)
    assert main(["run", str(bag), str(tmp_path / "out"), "--set", f"model={model}"]) == 0
    topics = [f"/dinodepth/flow/{name}" for name in ("optical", "scene", "camera_info")]
    with BagReader(tmp_path / "out") as reader:
        optical, scene, info = map(dict(reader.read_messages(topics)).get, topics)
    assert (optical.encoding, scene.encoding, info.width) == ("32FC2", "32FC3", optical.width)
    flow_px = np.frombuffer(optical.data, "<f4").reshape(optical.height, optical.width, 2)
    assert flow_px[-8:, :, 1].mean() > 3  # the ground moves down in the image


@pytest.mark.slow
def test_evaluate_reports_flow_error(get_model, labeled_bag, tmp_path, capsys):
    model, camera = str(get_model("dynamic")), DRIVE.camera_model
    (first, depth_m), (second, _) = DRIVE.render_frame(2), DRIVE.render_frame(2.2)
    start, end = (DRIVE.trajectory(time_s) @ DRIVE.base_from_camera for time_s in (2, 2.2))
    motion = invert_pose(end) @ start
    rays = camera.unproject_pixels(pixels := camera.get_pixel_coordinates())
    points_m = rays / rays[:, 2:] * depth_m.reshape(-1, 1) @ motion[:3, :3].T + motion[:3, 3]
    true_px = (camera.project_points(points_m)[0] - pixels).reshape(300, 400, 2)
    encoded = np.dstack([true_px * 64 + 2**15, np.ones((300, 400))]).astype(np.uint16)
    for name, rgb in {"frame1": first, "frame2": second, "flow_gt": encoded}.items():
        cv2.imwrite(str(tmp_path / f"{name}.png"), rgb[..., ::-1])
    capsys.readouterr()
    assert main(["evaluate", str(tmp_path), str(labeled_bag), "--model", model, "--frames=4"]) == 0
    output = capsys.readouterr().out
    refined_error_px, _ = map(float, re.findall(r"mean error ([\d.]+)", output))
    assert refined_error_px < 0.4 * np.linalg.norm(true_px, axis=2).mean()
    assert "In the model's own metres" in output


def test_default_recipe_improves_lite(lite, labeled_bag, tmp_path):
    """The low input resolution increases lite's initial error."""
    shutil.copytree(lite.source.head_path.parent, start := tmp_path / "small")
    (start / "model.json").write_text((start / "model.json").read_text().replace("540", "108"))
    model, options = tmp_path / "model", "--steps 60 --batch 2"
    assert run_training(labeled_bag, model, options, start=start, validate=labeled_bag) == 0
    before, after = parse_aligned_errors(read_summary(model))
    assert after < 0.9 * before


@pytest.mark.slow
def test_scene_flow_prevents_infinite_depth_of_leading_vehicle(tmp_path):
    drive, ratios = create_traffic_drive(0), []
    bag = record_bag(tmp_path / "bag", drive, 24, 10)
    for name, recipe in (("unmasked", "monocular --no-mask"), ("dynamic", "dynamic")):
        options = f"--recipe {recipe} --steps 100 {SMALL_MODEL_OPTIONS}"
        assert run_training(bag, tmp_path / name, options) == 0
        ratios.append(compute_vehicle_depth_ratio(tmp_path / name, drive, (0.5, 1.5)))
    assert ratios[0] > 2
    assert ratios[1] < 1.5
    assert "NEAR OBSTACLES" in read_summary(tmp_path / "unmasked")
