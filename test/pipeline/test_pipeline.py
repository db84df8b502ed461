"""The pipeline's own contract: frozen frames, reset, and prefetching."""

import gc
import pickle
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.memoization import render_cached_frame
from support.pipeline_harness import (
    FRAME_PERIOD_NS,
    SMALL_SIZE_PX,
    assert_depth_accurate,
    create_fake_prediction,
)

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.status import StatusCode
from dinodepth_ros.core.types import Frame, OdometrySample, Transform
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.models.spec import ModelSpec
from dinodepth_ros.pipeline.pipeline import Pipeline
from dinodepth_ros.pipeline.prediction import Prediction

DRIVE = SimulatedDrive(seed=1, size_px=SMALL_SIZE_PX)


def create_pipeline(**settings):
    pipeline = Pipeline(Settings(**settings), ModelSpec())
    pipeline.add_event(Transform(None, "base_link", "camera", DRIVE.base_from_camera))
    return pipeline


def add_frame(pipeline, index):
    rgb, _ = render_cached_frame(DRIVE, index / 10)
    pipeline.add_event(Frame(index * FRAME_PERIOD_NS, "camera", rgb, DRIVE.camera_model))


def add_odometry(pipeline, index):
    pose = DRIVE.trajectory(index / 10)
    pipeline.add_event(OdometrySample(index * FRAME_PERIOD_NS, "base_link", pose))


def predict_request(request):
    _, true_m = render_cached_frame(DRIVE, request.stamp_ns / 1e9)
    return Prediction(request, create_fake_prediction(true_m, request.stamp_ns, DRIVE))


def track_frame(pipeline, index):
    add_odometry(pipeline, index)
    add_frame(pipeline, index)
    return pipeline.process_frames(pipeline.pop_frames())


def run_frames(pipeline, indices):
    results = []
    for index in indices:
        predictions = list(map(predict_request, track_frame(pipeline, index).requests))
        results += map(pipeline.detect_obstacles, pipeline.complete_frames(predictions))
    return results


def test_reset_gives_the_results_of_a_new_pipeline():
    used, new = (create_pipeline(camera_height=0.6) for _ in range(2))
    run_frames(used, range(10))
    used.reset()
    result, expected = (run_frames(pipeline, range(10, 16))[-1] for pipeline in (used, new))
    assert_depth_accurate(result.depth.depth_m, render_cached_frame(DRIVE, 1.5)[1])
    np.testing.assert_array_equal(result.depth.depth_m, expected.depth.depth_m)
    np.testing.assert_allclose(result.scan.range_m, expected.scan.range_m, rtol=1e-4)


def test_reset_drops_frames_in_progress_and_keeps_the_pose():
    pipeline = create_pipeline(camera_height=0.6)
    run_frames(pipeline, range(8))
    stale = predict_request(*track_frame(pipeline, 8).requests)
    pipeline.reset()
    assert pipeline.complete_frames([stale]) == []
    position_m = track_frame(pipeline, 9).motion.world_from_base[:3, 3]
    assert np.linalg.norm(position_m) == pytest.approx(0.5, abs=0.1)


def test_later_frames_do_not_modify_a_tracked_frame():
    pipeline = create_pipeline(camera_height=0.6)
    frame = run_frames(pipeline, range(6))[-1].depth.frame
    before = pickle.dumps((frame.motion_estimate, frame.motion))
    run_frames(pipeline, range(6, 10))
    assert pickle.dumps((frame.motion_estimate, frame.motion)) == before


def test_results_hold_no_estimator():
    pipeline = create_pipeline(camera_height=0.6)
    results = run_frames(pipeline, range(4))
    camera = pipeline.cameras[0]
    estimators = camera._odometry._submap.estimator, camera._depth.scale, camera._local_map
    references = list(map(weakref.ref, estimators))
    del pipeline, camera, estimators
    gc.collect()
    assert results[-1].scan.range_m.size
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("is_prediction_first", [True, False])
def test_frame_is_prefetched_once_while_it_waits_for_odometry(is_prediction_first):
    pipeline, reference = create_pipeline(), create_pipeline()
    expected = run_frames(reference, range(9))[-1].depth.depth_m
    run_frames(pipeline, range(8))
    add_frame(pipeline, 8)
    assert pipeline.pop_frames() == []
    predictions = [predict_request(*pipeline.prefetch_frames())]
    assert pipeline.prefetch_frames() == []
    if is_prediction_first:
        assert pipeline.complete_frames([predictions.pop()]) == []
    add_odometry(pipeline, 8)
    assert pipeline.process_frames(pipeline.pop_frames()).requests == []
    (result,) = pipeline.complete_frames(predictions)
    assert result.depth_m is not None
    np.testing.assert_array_equal(result.depth_m, expected)


def test_frame_of_a_dropped_request_is_released():
    pipeline = create_pipeline()
    reference = weakref.ref(track_frame(pipeline, 0).frames[0])
    run_frames(pipeline, range(1, 4))
    assert reference() is None


def test_scale_conflict_survives_a_backward_time_jump():
    pipeline = create_pipeline(camera_height=1.2)
    assert run_frames(pipeline, range(20))[-1].depth.metric_depth.code is StatusCode.SCALE_CONFLICT
    assert [result.depth.depth_m for result in run_frames(pipeline, range(6))] == [None] * 6


def test_every_status_code_of_the_diagnostics_is_documented():
    page = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
    undocumented = {code.name.lower() for code in StatusCode} - set(re.findall(r"`(\w+)`", page))
    assert undocumented == {"ok", "no_ground_plane", "scan_unknown"}  # the last two are a scan's
