"""Closed-loop driving scenarios, for tests and benchmarks/driving.py. Each returns its metrics."""

import numpy as np
from support.obstacle_courses import GOAL_X_M, OBSTACLE_X_M, START_X_M, create_course
from support.simulated_robot import (
    LATENCY_S,
    ROBOT_HEIGHT_M,
    SPEED_M_PER_S,
    SimulatedRobot,
    build_distance_field,
)

MATCH_DISTANCE_M = 0.25  # between a lethal cell and the obstacle's near side
NAVIGATION_TIMEOUT_S = 40


def run_navigation_scenario(network, seed):
    """Navigate around three obstacles, using only the costmap."""
    robot = SimulatedRobot(course := create_course("clutter", seed), network, seed)
    get_distance_m = build_distance_field(course, course.obstacles, 0.02, ROBOT_HEIGHT_M)
    goal_m, clearance_m, stationary_s = np.array([GOAL_X_M, 0]), np.inf, 0
    while robot.time_s < NAVIGATION_TIMEOUT_S and stationary_s < 8 and clearance_m > 0:
        if np.linalg.norm(robot.odometry_pose[:2] - goal_m) < 0.25:
            return {"hit": False, "arrived": True, "clearance_m": clearance_m}
        command = robot.compute_velocity_command(goal_m)
        for _ in range(2):
            robot.step_simulation(*(0, 0) if command is None else command)
        stationary_s = 0 if robot.speed or robot.yaw_rate else stationary_s + 0.1
        if command is None and round(stationary_s * 10) % 20 == 19:  # Nav2's first recovery
            robot.costmap.lethal[:] = 0
        clearance_m = min(clearance_m, get_distance_m(robot.true_pose) - robot.costmap.radius_m)
    return {"hit": clearance_m <= 0, "arrived": False, "clearance_m": clearance_m}


def run_approach_scenario(network, course_type, seed):
    """Drive straight at an obstacle until it is 15 cm from the robot's front, or time runs out."""
    course = create_course(course_type, seed)
    robot = SimulatedRobot(course, network, seed, x_m=OBSTACLE_X_M - 2.6)
    get_distance_m = build_distance_field(course, course.target_obstacles, 0, ROBOT_HEIGHT_M)
    is_marked, max_error_m = {}, 0.0  # the former by the obstacle's range from the camera
    while (range_m := OBSTACLE_X_M - 0.1 - robot.true_pose[0]) > 0.23 and robot.time_s < 9:
        robot.step_simulation(SPEED_M_PER_S)
        lethal_m = robot.costmap.lethal_points_m + (robot.true_pose - robot.odometry_pose)[:2]
        lethal_m = lethal_m[np.abs(lethal_m[:, 1]) < robot.costmap.radius_m]
        is_match = np.abs(lethal_m[:, 0] - OBSTACLE_X_M) < MATCH_DISTANCE_M
        if course.target_obstacles:
            is_match &= get_distance_m(lethal_m) < MATCH_DISTANCE_M
        is_marked[range_m] = is_match.any()
        max_error_m = max(max_error_m, OBSTACLE_X_M - lethal_m[:, 0].min(initial=OBSTACLE_X_M))

    min_range_m, metrics = min(is_marked), {}
    for limit_m in 1.5, 1.0, 0.5:
        samples = (is_marked[range_m] for range_m in is_marked if range_m < limit_m + 0.02)
        metrics[f"from_{limit_m}_m"] = min_range_m < 1.0 and all(samples)
    return metrics | {"halted_blind": min_range_m > 0.3, "marks_too_near_m": max_error_m}


def run_free_space_scenario(network, course_type, seed):
    """Score the beams that have no obstacle within 3.3 m and 1 degree."""
    robot = SimulatedRobot(course := create_course(course_type, seed), network, seed)
    while robot.time_s < (11 if course_type == "ramp" else 5):
        robot.step_simulation(SPEED_M_PER_S)
    get_distance_m = build_distance_field(course, course.obstacles, 0.03, 1.0)
    radial_m, free_beams_m = np.arange(0.1, 3.3, 0.02)[:, None], []
    for scan, pose in robot.scans:
        first_rad = np.arctan2(pose[1, 0], pose[0, 0]) + scan.angle_min
        azimuths_rad = first_rad + scan.angle_increment * np.arange(len(scan.ranges))
        directions = np.column_stack([np.cos(azimuths_rad), np.sin(azimuths_rad)])
        distance_m = get_distance_m(pose[:2, 3] + radial_m[..., None] * directions)
        free_beams_m.append(scan.ranges[(distance_m > 0.01 + radial_m * np.radians(1)).all(axis=0)])
    range_m = np.concatenate(free_beams_m)
    blind = 1 - len(robot.scans) / int(robot.time_s / LATENCY_S - 0.1)
    return {"blocked": (range_m < 3).mean(), "unknown": np.isnan(range_m).mean(), "blind": blind}


def run_pedestrian_scenario(network, seed):
    """The pedestrian leaves the robot's lane at 2.8 s."""
    robot, last_marked_s = SimulatedRobot(create_course("pedestrian", seed), network, seed), np.nan
    while robot.time_s < 5.5:
        robot.step_simulation(0)
        x_m, y_m = robot.costmap.lethal_points_m.T
        if ((np.abs(y_m) < 0.5) & (x_m < START_X_M + 3)).any():
            last_marked_s = robot.time_s
    return {"trail_s": last_marked_s - 2.8}


def run_covered_camera_scenario(network, seed):
    """Cover a 10 Hz camera immediately after a frame."""
    robot = SimulatedRobot(create_course("plain", seed), network, seed, camera_hz=10)
    for _ in range(25):
        robot.step_simulation(SPEED_M_PER_S)
    speed, start_s, robot.is_camera_covered = robot.speed, robot.time_s, True
    while robot.speed > 0 and robot.time_s < start_s + 3:
        robot.step_simulation(SPEED_M_PER_S)
    return {"stop_s": robot.time_s - start_s + 0.05, "speed": speed}
