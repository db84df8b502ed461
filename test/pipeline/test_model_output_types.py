"""Models that output only disparity or metric depth."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.pipeline_harness import (
    MIN_COVERAGE,
    SMALL_SIZE_PX,
    PipelineHarness,
    create_box,
    create_fake_prediction,
    create_range_sensor,
)

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.status import StatusCode
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, compute_slalom_pose
from dinodepth_ros.geometry.se3 import from_xyz_rpy
from dinodepth_ros.inference.output_maps import convert_to_maps
from dinodepth_ros.models.spec import ModelSpec

DRIVE = SimulatedDrive(seed=1, size_px=SMALL_SIZE_PX)


class SingleOutputHarness(PipelineHarness):
    """`model(relative, true_m, rng)` gives the prediction."""

    def __init__(self, output, model, *arguments, **settings):
        self.model, self.spec = model, ModelSpec(output, has_maps=False, max_m=80)
        super().__init__(*arguments, **settings)

    def predict_maps(self, frame):
        true_m = self.true_depths_m[frame.stamp_ns]
        relative = create_fake_prediction(true_m, frame.stamp_ns, self.drive)["inverse_depth"][0]
        prediction = self.model(relative, true_m, np.random.default_rng(frame.stamp_ns))
        return convert_to_maps({"prediction": np.float32(prediction)[None]}, self.spec)


def predict_disparity(relative, _, rng):
    """As Depth Anything has it: the farthest things are 0, however near they are."""
    return np.maximum(relative - np.quantile(relative, rng.uniform(0, 0.02)), 0)


def create_metric_model(gain, scatter=0.02):
    return lambda relative, true_m, rng: (
        np.median(relative * cv2.resize(true_m, relative.shape[::-1]))
        / relative
        * gain
        * np.exp(rng.normal(0, scatter))
    )


def compute_spin_pose(time_s):
    return compute_slalom_pose(min(time_s, 5)) @ from_xyz_rpy([0, 0, 0, 0, 0, max(time_s - 5, 0)])


@pytest.mark.parametrize("model", [predict_disparity, lambda relative, *_: 3 * relative - 40])
def test_disparity_shift_is_estimated(model):
    run = SingleOutputHarness("disparity", model, DRIVE, 30)
    run.assert_accurate_or_invalid(range(10, 30), limit=0.1)
    assert np.isfinite(run.depth_results[-1].depth_m).mean() > 0.8


def run_stationary_with_scanner(drive):
    stationary = replace(drive, trajectory=lambda _: compute_slalom_pose(0))
    return SingleOutputHarness(
        "disparity",
        predict_disparity,
        stationary,
        3,
        extra_events=create_range_sensor(stationary),
        range_topic="/scan",
    )


def test_range_sensor_constrains_the_shift_at_rest():
    run = run_stationary_with_scanner(DRIVE)
    run.assert_accurate_or_invalid(range(3), limit=0.1)


def test_anchors_at_one_range_leave_other_ranges_invalid():
    """The scanner sees only a wall, and the camera also a low box well before it."""
    objects = [
        create_box(compute_slalom_pose(0) @ from_xyz_rpy([2, 0, 0, 0, 0, 0]), (0.1, 5, 3)),
        create_box(compute_slalom_pose(0) @ from_xyz_rpy([1, 0, 0, 0, 0, 0]), (0.2, 0.4, 0.4)),
    ]
    run = run_stationary_with_scanner(replace(DRIVE, dynamic_objects=lambda _: objects))
    depth_m, true_m = (
        run.depth_results[-1].depth_m,
        run.true_depths_m[run.depth_results[-1].stamp_ns],
    )
    assert (true_m < 0.9).any()
    assert np.isnan(depth_m[true_m < 0.9]).all()
    assert np.isfinite(depth_m[true_m > 1.6]).mean() > MIN_COVERAGE
    assert np.nanmedian((depth_m / true_m)[true_m > 1.6]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("gain", [0.5, 2])
def test_calibrated_metric_model_bridges_pure_rotation(gain):
    run = SingleOutputHarness(
        "metres", create_metric_model(gain), replace(DRIVE, trajectory=compute_spin_pose), 90
    )
    run.assert_accurate_or_invalid(range(10, 80), limit=0.15)
    assert run.depth_results[0].depth_m is None
    assert run.depth_results[79].metric_depth.source == "model"


def test_metric_model_stops_bridging_when_its_scale_changes():
    gains = iter(np.interp(range(90), [68, 75], [1, 1.6]))
    model = lambda *arguments: next(gains) * create_metric_model(1)(*arguments)  # noqa: E731
    run = SingleOutputHarness("metres", model, replace(DRIVE, trajectory=compute_spin_pose), 90)
    run.assert_accurate_or_invalid(range(10, 68), limit=0.2)
    run.assert_no_depth(range(75, 90), StatusCode.NO_PARALLAX)


def test_metric_model_with_unstable_scale_bridges_nothing():
    run = SingleOutputHarness(
        "metres",
        create_metric_model(1, scatter=0.25),
        replace(DRIVE, trajectory=compute_spin_pose),
        90,
    )
    run.assert_accurate_or_invalid(range(10, 50), limit=0.15)
    sources = {run.depth_results[index].metric_depth.source for index in run.compute_errors()}
    assert sources == {"odometry"}
    run.assert_no_depth(range(76, 90), StatusCode.NO_PARALLAX)


@pytest.mark.parametrize(
    ("output", "nothing"), [("disparity", 0), ("metres", 80), ("depth", 0), ("inverse_depth", -1)]
)
def test_saturated_predictions_are_invalid(output, nothing):
    prediction = np.tile(np.linspace(1, 9, 640, dtype=np.float32), (1, 1, 480, 1))
    prediction[..., :100, :] = nothing
    maps = convert_to_maps({"prediction": prediction}, ModelSpec(output, has_maps=False, max_m=80))
    assert (maps["sky"][0, :50] == 0.5).all()
    assert not maps["sky"][0, 50:].any()
    assert 0 < maps["inverse_depth"].min() < maps["inverse_depth"].max() < np.inf
    assert (np.diff(maps["inverse_depth"][0, -1]) > 0).all() == (
        output in ("disparity", "inverse_depth")
    )


def test_camera_height_is_rejected_without_a_ground_output():
    with pytest.raises(DinoDepthError, match="camera_height needs a model that marks the floor"):
        SingleOutputHarness("disparity", predict_disparity, DRIVE, 1, camera_height=0.6)
