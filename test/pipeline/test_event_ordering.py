from dataclasses import replace

import numpy as np
import pytest
from support.pipeline_harness import (
    FRAME_PERIOD_NS,
    SMALL_SIZE_PX,
    assert_depth_accurate,
    create_fake_prediction,
)

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.types import Frame, OdometrySample, Transform
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.models.spec import ModelSpec
from dinodepth_ros.pipeline.pipeline import Pipeline
from dinodepth_ros.pipeline.prediction import Prediction

DRIVE = SimulatedDrive(seed=1, size_px=SMALL_SIZE_PX)
EXTRINSICS = Transform(None, "base_link", "camera", DRIVE.base_from_camera)
FRAME_COUNT = 16


@pytest.fixture(scope="module")
def renders():
    return [DRIVE.render_frame(index / 10) for index in range(FRAME_COUNT)]


def create_frame(renders, index, camera_model=DRIVE.camera_model):
    return Frame(index * FRAME_PERIOD_NS, "camera", renders[index][0], camera_model)


def create_odometry(index, offset_ns=0):
    return OdometrySample(
        index * FRAME_PERIOD_NS + offset_ns, "base_link", DRIVE.trajectory(index / 10)
    )


def play_events(renders, events, *, is_network_ready=lambda: True, **settings):
    """Like the node, keep only the newest frame, and complete it once `is_network_ready`."""
    pipeline, results, newest = Pipeline(Settings(**settings), ModelSpec()), [], None
    for event in [*events, None]:
        if event:
            pipeline.add_event(event)
        else:
            pipeline.synchronizer.flush()
        while True:
            if frames := pipeline.pop_frames():
                (newest,) = pipeline.process_frames(frames).requests
            if newest and is_network_ready():
                outputs = create_fake_prediction(
                    renders[newest.stamp_ns // FRAME_PERIOD_NS][1], 0, DRIVE
                )
                results += pipeline.complete_frames([Prediction(newest, outputs)])
                newest = None
            if len(frames) == 0:
                break
    return results


def create_ordered_events(renders):
    return [
        EXTRINSICS,
        *(
            event
            for i in range(FRAME_COUNT)
            for event in (create_odometry(i), create_frame(renders, i))
        ),
    ]


@pytest.mark.parametrize("seed", range(4))
def test_late_odometry_and_slow_inference_barely_change_depth(renders, seed):
    rng = np.random.default_rng(seed)
    expected = {
        result.stamp_ns: result.depth_m
        for result in play_events(renders, create_ordered_events(renders))
    }
    lag = rng.uniform(0, 4)
    timed = [(i, create_frame(renders, i)) for i in range(FRAME_COUNT)] + [
        (i + lag, create_odometry(i)) for i in range(FRAME_COUNT)
    ]
    events = [event for _, event in sorted([*timed, (2.5, EXTRINSICS)], key=lambda pair: pair[0])]
    results = play_events(renders, events, is_network_ready=lambda: rng.random() < 0.4)
    metric = [result for result in results if result.depth_m is not None]
    assert metric
    for result in metric:
        assert_depth_accurate(result.depth_m, renders[result.stamp_ns // FRAME_PERIOD_NS][1])
        assert np.nanmedian(np.abs(result.depth_m / expected[result.stamp_ns] - 1)) < 0.04


def test_looping_bag_repeats_its_depth(renders):
    results = play_events(renders, create_ordered_events(renders) * 2)
    assert len(results) == 2 * FRAME_COUNT
    assert_depth_accurate(results[-1].depth_m, renders[-1][1])
    np.testing.assert_array_equal(results[-1].depth_m, results[FRAME_COUNT - 1].depth_m)


@pytest.mark.parametrize(
    ("others", "awaiting"),
    [
        ([EXTRINSICS], "odometry on /odom"),
        (
            [EXTRINSICS, create_odometry(0, offset_ns=60 * 10**9)],
            "/odom is +58.50 s from the images",
        ),
        ([create_odometry(i) for i in range(FRAME_COUNT)], "TF from base_link to camera"),
    ],
)
def test_every_frame_gets_a_preview_and_a_status(renders, others, awaiting):
    results = play_events(
        renders, [*others, *(create_frame(renders, i) for i in range(FRAME_COUNT))]
    )
    assert len(results) == FRAME_COUNT
    assert all(result.depth_m is None and result.preview.any() for result in results)
    assert awaiting in results[-1].metric_depth.reason


def test_uncalibrated_camera_gets_a_preview(renders):
    (result,) = play_events(
        renders, [EXTRINSICS, create_odometry(0), create_frame(renders, 0, camera_model=None)]
    )
    assert "calibration" in result.metric_depth.reason
    assert result.preview.any()


def test_jitter_in_intrinsics_does_not_reset_tracking(renders):
    camera_models = [
        replace(DRIVE.camera_model, focal_px=(300 + i % 2 / 10, 300)) for i in range(FRAME_COUNT)
    ]
    events = [
        event
        for i in range(FRAME_COUNT)
        for event in (create_odometry(i), create_frame(renders, i, camera_models[i]))
    ]
    assert_depth_accurate(play_events(renders, [EXTRINSICS, *events])[-1].depth_m, renders[-1][1])


def test_one_out_of_order_image_is_rejected_and_two_start_a_timeline(renders):
    pipeline = Pipeline(Settings(), ModelSpec())
    pipeline.add_event(create_frame(renders, 5))
    with pytest.raises(BadMessageError, match="out of order"):
        pipeline.add_event(create_frame(renders, 1))
    pipeline.add_event(create_frame(renders, 2))
    pipeline.synchronizer.flush()
    (before,), (after,) = pipeline.pop_frames(), pipeline.pop_frames()
    assert (before.stamp_ns, after.stamp_ns) == (5 * FRAME_PERIOD_NS, 2 * FRAME_PERIOD_NS)
    assert after.starts_timeline


def test_repeated_stamp_is_rejected(renders):
    with pytest.raises(BadMessageError, match="same stamp"):
        play_events(renders, [create_frame(renders, 0)] * 2)


@pytest.mark.parametrize("settings", [{}, {"odom_topic": "none", "camera_height": 0.6}])
def test_late_network_start_gives_accurate_depth(renders, settings):
    calls = iter(range(100))
    results = play_events(
        renders,
        create_ordered_events(renders),
        is_network_ready=lambda: next(calls) > 18,
        **settings,
    )
    assert results[-1].depth_m is not None
    for result in results:
        if result.depth_m is not None:
            true_m = renders[result.stamp_ns // FRAME_PERIOD_NS][1]
            assert np.nanmean(np.abs(result.depth_m / true_m - 1)) < 0.1
            assert_depth_accurate(result.depth_m, true_m)
