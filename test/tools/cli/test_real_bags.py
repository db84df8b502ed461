import pytest
from support.scoring import score_bag

from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.tools.cli.main import main


def run_and_score(data, tmp_path, bag, *odom):
    source, output = data / "bags" / bag, tmp_path / "out"
    assert main(["run", str(source), str(output), "--odom", *odom]) == 0
    metrics = score_bag(data.parent, source, output)
    for file in output.iterdir():
        file.unlink()  # up to a gigabyte
    return metrics


# Each limit has a small margin over docs/results.md, for other processors.
@pytest.mark.parametrize(
    ("bag", "options", "limits"),
    [
        (
            "kitti_0009",
            ["/wheel_odom"],
            {
                "abs_rel": 0.085,
                "scale_error": 0.02,
                "scale_jitter": 0.02,
                "near_too_far": 0.03,
                "translation_error": 0.035,
                "rotation_deg_per_s": 0.1,
            },
        ),
        pytest.param(
            "tum_xyz",
            ["/odom"],
            {"abs_rel": 0.075, "scale_error": 0.03, "scale_jitter": 0.02, "first_depth_s": 0.35},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "kitti_following",
            ["none", "--set", "camera_height=1.65"],
            {"abs_rel": 0.15, "first_depth_s": 0},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "kitti_00_mono",
            ["/wheel_odom"],
            {"translation_error": 0.023, "rotation_deg_per_s": 0.26},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_accuracy(data, tmp_path, bag, options, limits):
    metrics = run_and_score(data, tmp_path, bag, *options)
    assert {name: metrics[name] for name in limits if not metrics[name] <= limits[name]} == {}
    if "abs_rel" in limits:
        assert metrics["coverage"] >= 0.85
        assert metrics["near_coverage"] >= 0.88
    if "scale_error" in limits:
        assert metrics["within_sigma"] == pytest.approx(0.68, abs=0.08)
    if options[0] != "none":
        assert metrics["motion_coverage"] >= 0.95


@pytest.mark.parametrize(
    "bag",
    [
        "slow_person",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("slow_cart", "cart_pulls_away", "oncoming_person", "wheel_scale_drift")
        ),
    ],
)
def test_hard_case_is_not_too_far(data, tmp_path, bag):
    metrics = run_and_score(data, tmp_path, f"../hard_cases/{bag}", "/odom")
    assert 0.75 <= metrics["min_ratio"] <= metrics["max_ratio"] <= 1.15
    assert metrics["coverage"] >= 0.6


@pytest.mark.parametrize("bag", ["robot_hall", "robot_turns"])
@pytest.mark.slow
def test_real_wheels_are_corrected(data, tmp_path, bag):
    metrics = run_and_score(data, tmp_path, bag, "/odom")
    assert metrics["abs_rel"] <= 0.06
    assert metrics["max_ratio"] <= 1.1
    assert metrics["coverage"] >= 0.9
    assert 0.55 <= metrics["within_sigma"] <= 0.8


@pytest.mark.slow
def test_accuracy_on_the_first_seconds_of_a_hand_held_recording(data, tmp_path, write_bag):
    with BagReader(data / "bags/tum_xyz") as bag:
        messages = list(bag.read_timestamped_messages(bag.topic_types))
    end_ns = next(time_ns for topic, _, time_ns in messages if "image_raw" in topic) + 2 * 10**9
    source = write_bag((topic, message) for topic, message, time_ns in messages if time_ns < end_ns)
    assert main(["run", str(source), str(tmp_path / "out")]) == 0
    metrics = score_bag(data.parent, source, tmp_path / "out")
    assert metrics["abs_rel"] < 0.075
    assert metrics["first_depth_s"] <= 0.35
    assert metrics["coverage"] > 0.7  # the first frame with ground truth has no parallax


@pytest.mark.slow
def test_pure_rotation_gives_no_depth(data, tmp_path, capsys):
    metrics = run_and_score(data, tmp_path, "tum_rpy", "/odom")
    summary = capsys.readouterr().out
    assert metrics["coverage"] == 0
    assert " frames, 0 with metric depth" in summary
    assert "waited for parallax" in summary


@pytest.mark.parametrize("name", ["aruco_marker.bag", "fiducial_board_611.bag"])
@pytest.mark.slow
def test_ros1_bags_from_a_real_driver(data, tmp_path, capsys, name):
    assert main(["run", str(data / "foreign_bags" / name), str(tmp_path / "out")]) == 0
    assert "1 frames, 0 with metric depth" in capsys.readouterr().out
