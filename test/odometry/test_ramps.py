"""Planar odometry agrees with the camera while the robot pitches."""

from dataclasses import replace

import numpy as np
from support.pipeline_harness import SMALL_SIZE_PX, PipelineHarness

from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy


def compute_straight_pose(time_s):
    return from_xyz_rpy([1 + 0.6 * time_s, 0, 0, 0, 0, 0])


DRIVE = SimulatedDrive(seed=2, size_px=SMALL_SIZE_PX, trajectory=compute_straight_pose)


def get_odometry_states(run):
    return {result.frame.calibration.odometry_state for result in run.depth_results[5:]}


def test_pitching_onto_a_ramp_is_not_slip():
    def compute_pose(time_s):
        pitch = -0.17 * np.clip(time_s - 0.8, 0, 0.6) / 0.6
        return compute_straight_pose(time_s) @ from_xyz_rpy([0, 0, 0, 0, pitch, 0])

    mount = from_xyz_rpy([0.2, 0, 1.2, 0, 0.2, 0]) @ BODY_FROM_OPTICAL
    drive = replace(DRIVE, trajectory=compute_pose, base_from_camera=mount)
    run = PipelineHarness(drive, 16, odometry=compute_straight_pose)
    assert get_odometry_states(run) == {"agrees"}
    run.assert_accurate_or_invalid(range(5, 16))
