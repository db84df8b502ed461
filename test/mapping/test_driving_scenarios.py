"""A subset of the driving benchmark's trials, with the real model."""

import pytest
from support import driving_scenarios


def test_robot_reaches_goal_without_collision(network):
    metrics = driving_scenarios.run_navigation_scenario(network, 0)
    assert (metrics["hit"], metrics["arrived"]) == (False, True)


@pytest.mark.parametrize(("course_type", "key"), [("box", "from_1.5_m"), ("step", "from_0.5_m")])
def test_obstacle_stays_marked_during_approach(network, course_type, key):
    metrics = driving_scenarios.run_approach_scenario(network, course_type, 0)
    assert not metrics["halted_blind"]  # otherwise `key` may be computed from no samples
    assert metrics[key]


def test_glossy_floor_is_free_space(network):
    metrics = driving_scenarios.run_free_space_scenario(network, "glossy", 0)
    assert (metrics["blocked"] < 0.01, metrics["blind"]) == (True, 0)
    assert metrics["unknown"] < 0.1


def test_costmap_clears_after_pedestrian_passes(network):
    assert -1 < driving_scenarios.run_pedestrian_scenario(network, 0)["trail_s"] < 2


def test_covered_camera_stops_robot(network):
    metrics = driving_scenarios.run_covered_camera_scenario(network, 0)
    assert (metrics["speed"], metrics["stop_s"] <= 0.5) == (pytest.approx(0.4), True)
