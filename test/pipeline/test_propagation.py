"""Depth between the results of a network that is slower than the camera."""

from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np
import pytest
from support.memoization import render_cached_frame
from support.pipeline_harness import SMALL_SIZE_PX, PipelineHarness, create_box

from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, compute_slalom_pose
from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.depth.postprocessing import postprocess_depth
from dinodepth_ros.depth.warp import DepthWarper
from dinodepth_ros.geometry.rectification import Rectifier
from dinodepth_ros.geometry.se3 import from_xyz_rpy, invert_pose

DRIVE = SimulatedDrive(seed=2, size_px=SMALL_SIZE_PX)


def run_with_propagation(drive, frames, latency_s=0.2, **settings):
    return PipelineHarness(drive, frames, latency_s=latency_s, carry_forward=True, **settings)


def index_results(run):
    return {run.frame_indices[result.stamp_ns]: result for result in run.depth_results}


def test_results_are_unique_ordered_and_accurate(network):
    run, reference = (
        run_with_propagation(DRIVE, 32, network=network, marks_ground=False),
        PipelineHarness(DRIVE, 32, network=network, marks_ground=False),
    )
    indices = [run.frame_indices[result.stamp_ns] for result in run.depth_results]
    assert indices == sorted(set(indices))
    results = [result for result in run.depth_results if run.frame_indices[result.stamp_ns] >= 12]
    assert len(results) >= 15  # of 20; the network answers 10
    error, reference_error = (
        np.mean([t.compute_errors()[run.frame_indices[result.stamp_ns]] for result in results])
        for t in (run, reference)
    )
    assert error < 1.1 * reference_error
    assert np.mean([np.isfinite(result.depth_m).mean() for result in results]) > 0.75
    assert {round(result.metric_depth.age_s, 1) for result in results} - {0} == {0.3, 0.4}
    first, second = next(
        (a, b) for a, b in pairwise(results) if b.metric_depth.age_s > a.metric_depth.age_s > 0
    )
    assert np.nanmedian(second.sigma) > np.nanmedian(first.sigma)


def test_propagation_is_off_by_default_and_idle_without_lag():
    default = PipelineHarness(DRIVE, 20, latency_s=0.2)
    assert 8 <= len(default.depth_results) <= 10
    assert {
        result.metric_depth.age_s for result in default.depth_results if result.depth_m is not None
    } == {0}
    run = run_with_propagation(DRIVE, 20, latency_s=0.05)
    assert {index_results(run)[index].metric_depth.age_s for index in range(8, 19)} == {0}


def test_no_propagation_beyond_the_maximum_age():
    run = run_with_propagation(DRIVE, 40, latency_s=0.3)
    ages_s = [
        result.metric_depth.age_s for result in run.depth_results if result.depth_m is not None
    ]
    assert max(ages_s) == pytest.approx(0.5)
    assert 8 <= len([index for index in run.compute_errors() if index >= 22]) <= 12  # of 18


def test_newly_visible_pixels_are_invalid():
    def compute_pose(time_s):
        return compute_slalom_pose(min(time_s, 2)) @ from_xyz_rpy(
            [0, 0, 0, 0, 0, 0.6 * max(time_s - 2, 0)]
        )

    run = run_with_propagation(replace(DRIVE, trajectory=compute_pose), 26)
    run.assert_accurate_or_invalid(range(12, 26), min_coverage=0.6)
    depth_m = index_results(run)[25].depth_m
    assert np.isnan(depth_m[:, :35]).all()
    assert np.isfinite(depth_m[:, 100:]).mean() > 0.7


def test_no_propagation_across_a_covered_lens():
    run = run_with_propagation(
        DRIVE, 24, transform_image=lambda time_s, rgb: rgb * (not 1.95 < time_s < 2.15)
    )
    assert run.compute_errors().keys() & {19, 20, 21, 22} == {19}


def test_appearing_obstacle_is_invalid_or_near():
    rng, too_far = np.random.default_rng(0), []
    for seed in range(16):
        drive, distance_m = replace(DRIVE, seed=seed), rng.uniform(1.2, 2.4)
        world_from_object = compute_slalom_pose(2) @ from_xyz_rpy(
            [distance_m, rng.uniform(-0.4, 0.4), 0, 0, 0, 0]
        )
        pedestrian = [
            replace(create_box(world_from_object, (0.3, 0.45, 1.6)), texture_index=seed + 4)
        ]
        (before, free_m), (now, true_m) = (
            drive.render_frame(2),
            replace(drive, dynamic_objects=lambda _, w=pedestrian: w).render_frame(2.15),
        )
        inverse_depth, rectifier = (
            cv2.resize(1 / free_m, (189, 140)),
            Rectifier(drive.camera_model, 10**6),
        )
        warper = DepthWarper(
            MetricDepth(inverse_depth, *[0 * inverse_depth] * 3, 0, 0), before, rectifier
        )
        motion = (
            invert_pose(compute_slalom_pose(2.15) @ drive.base_from_camera)
            @ compute_slalom_pose(2)
            @ drive.base_from_camera
        )
        if propagated := warper.warp_depth(now, motion, 0.15):
            depth_m = postprocess_depth(
                propagated.inverse_depth,
                propagated.sky_probability,
                rectifier.valid_mask,
                (0.1, 80),
            )
            pedestrian_mask = true_m < 0.7 * drive.render_frame(2.15)[1]
            too_far.append(np.mean((depth_m > 1.3 * true_m)[pedestrian_mask]))
            assert np.isfinite(depth_m[~pedestrian_mask]).mean() > 0.4
    assert len(too_far) >= 8
    assert max(too_far) < 0.03


@pytest.mark.parametrize("velocity", [(0, -1), (-1, 0), (-1.5, 0)])
def test_detected_pedestrian_keeps_a_near_depth(velocity):
    def pedestrian(time_s):
        x_m, y_m = np.add((1.5, 0), np.multiply(velocity, time_s - 2.6))
        return [
            create_box(
                compute_slalom_pose(2.6) @ from_xyz_rpy([x_m, y_m, 0, 0, 0, 0]), (0.3, 0.45, 1.6)
            )
        ]

    run = run_with_propagation(replace(DRIVE, dynamic_objects=pedestrian), 30)
    results = [result for index, result in index_results(run).items() if index >= 23]
    assert len(results) >= 2
    for result in results:
        true_m = run.true_depths_m[result.stamp_ns]
        pedestrian_mask = true_m < 0.7 * render_cached_frame(DRIVE, result.stamp_ns / 1e9)[1]
        assert np.mean((result.depth_m < 1.15 * true_m)[pedestrian_mask]) > 0.6


def test_illumination_change_falls_back_to_the_network():
    run = run_with_propagation(
        DRIVE, 26, transform_image=lambda time_s, rgb: rgb - rgb // 5 * 2 * int(time_s > 1.95)
    )
    assert (
        min(np.isfinite(index_results(run)[i].depth_m).mean() for i in run.compute_errors()) > 0.4
    )
    assert max(run.compute_errors()) >= 22
