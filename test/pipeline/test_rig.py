"""Several cameras in one node, in a rendered hall."""

import numpy as np
import pytest
from support.bridge_harness import MESSAGE_BUILDER, set_stamp
from support.rig_harness import (
    START_NS,
    RigHarness,
    create_camera,
    create_camera_ring,
    decode_points,
    generate_rig_messages,
    get_stationary_pose,
    replace_trajectory,
)

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.simulation.drive import compute_slalom_pose
from dinodepth_ros.geometry.se3 import compute_motion_norms, from_xyz_rpy, invert_pose, to_vector
from dinodepth_ros.pipeline.diagnostics import DiagnosticLevel
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.poses import decode_odometry, decode_transforms
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns

FUSED_TOPICS = "scan", "range", "blind", "visual_odom"
LEFT, RIGHT = (
    create_camera("left", [0.2, 0.1, 0.6, 0, 0.1, 0]),
    create_camera("right", [0.2, -0.1, 0.6, 0, 0.1, 0]),
)
REAR = create_camera("rear", [-0.2, 0, 0.4, 0, 0.1, np.pi])


def compute_surface_distances_m(rig, cloud):
    """How far each point of a cloud in the base frame is from any surface of the scene."""
    drive = rig.cameras[0].drive
    pose = drive.trajectory((get_message_stamp_ns(cloud) - START_NS) / 1e9)
    points_m = decode_points(cloud)[::20] @ pose[:3, :3].T + pose[:3, 3]
    distances_m = []
    for solid in drive.scene.solids:
        world_from_solid = solid.world_from_solid
        beyond_m = (
            np.abs((points_m - world_from_solid[:3, 3]) @ world_from_solid[:3, :3])
            - solid.half_size_m
        )
        distances_m.append(
            np.linalg.norm(beyond_m.clip(0), axis=1) - beyond_m.max(axis=1).clip(max=0)
        )
    return np.min(distances_m, axis=0)


def compute_trajectory_error(rig):
    """Of the last pose against the first, relative to their distance."""
    first, *_, last = (
        decode_odometry(m, get_message_stamp_ns(m)) for m in rig.published["~/visual_odom"]
    )
    expected = invert_pose(
        compute_slalom_pose((first.stamp_ns - START_NS) / 1e9)
    ) @ compute_slalom_pose((last.stamp_ns - START_NS) / 1e9)
    estimated = invert_pose(first.world_from_child) @ last.world_from_child
    return (
        compute_motion_norms(to_vector(invert_pose(expected) @ estimated))[0]
        / compute_motion_norms(to_vector(expected))[0]
    )


@pytest.fixture(scope="module")
def stationary_rig():
    """The camera that looks backwards fails after 0.1 s."""
    cameras = replace_trajectory(create_camera_ring(), get_stationary_pose)
    cameras[3] = type(cameras[3])("c3", cameras[3].drive, last_ms=100)
    return RigHarness(cameras, 600, odom_topic="none", topic_suffixes=FUSED_TOPICS)


def test_stationary_rig_has_depth_from_its_first_frames(stationary_rig):
    for camera in range(6):
        assert 0 in stationary_rig.compute_errors(camera)
        assert max(stationary_rig.compute_errors(camera).values()) < 0.08
    assert [len(batch) for batch in stationary_rig.batches] == [6, 6, 5, 5, 5, 5, 5]


def test_fused_cloud_is_in_the_base_frame(stationary_rig):
    cloud = stationary_rig.published["~/points"][0]
    assert cloud.header.frame_id == "base_link"
    assert cloud.width == sum(stationary_rig.published[f"~/c{i}/points"][0].width for i in range(6))
    assert np.quantile(compute_surface_distances_m(stationary_rig, cloud), 0.8) < 0.12


def test_panorama_covers_all_azimuths(stationary_rig):
    message = stationary_rig.published["~/panorama/range"][0]
    frames = decode_transforms(stationary_rig.published["/tf_static"][-1], static=True)
    (center,) = (f for f in frames if f.child_frame == message.header.frame_id)
    assert center.parent_from_child == pytest.approx(from_xyz_rpy([0, 0, 0.6, 0, 0, 0]), abs=1e-6)
    range_m = decode_depth(message)
    assert range_m.shape == (180, 360)
    assert np.isfinite(range_m[75:120]).mean() > 0.95
    assert np.nanmedian(range_m[119]) == pytest.approx(0.6 / np.sin(np.radians(29.5)), rel=0.05)
    assert np.nanmedian(range_m[80:90, 178:182]) == pytest.approx(12, rel=0.15)  # the far wall
    x, y, z = (decode_points(stationary_rig.published["~/points"][0]) - (0, 0, 0.6)).T
    left = np.abs(np.degrees(np.arctan2(y, x)) - 70) + np.abs(np.degrees(np.arctan2(z, y))) < 2
    assert np.nanmedian(range_m[89:91, 109:111]) == pytest.approx(
        np.median(np.hypot(x, y)[left]), rel=0.1
    )


def test_failed_camera_leaves_only_its_sector_unknown(stationary_rig):
    scans = stationary_rig.published["~/scan"]
    bearings = scans[0].angle_min + scans[0].angle_increment * np.arange(len(scans[0].ranges))
    assert bearings[-1] - bearings[0] > 6.27
    assert scans[0].header.frame_id == "base_link"
    behind = np.abs(bearings) > np.radians(172)
    assert (~np.isnan(scans[0].ranges)).mean() > 0.9
    assert (~np.isnan(scans[0].ranges[behind])).mean() > 0.8
    assert np.isnan(scans[-1].ranges[behind]).all()
    assert (~np.isnan(scans[-1].ranges[np.abs(bearings) < 2])).mean() > 0.9
    assert np.isnan(decode_depth(stationary_rig.published["~/panorama/range"][-1])[:, :8]).all()
    assert all(600 in stationary_rig.compute_errors(camera) for camera in (0, 1, 2, 4, 5))


def test_fused_scan_returns_lie_on_obstacles(stationary_rig):
    scan = stationary_rig.published["~/scan"][0]
    bearings = scan.angle_min + scan.angle_increment * np.arange(len(scan.ranges))
    hits = np.isfinite(scan.ranges)
    hits_m = scan.ranges[hits, None] * np.column_stack([np.cos(bearings), np.sin(bearings)])[hits]
    points_m = decode_points(stationary_rig.published["~/points"][0])
    raised_m = points_m[(points_m[:, 2] > 0.05) & (points_m[:, 2] < 1.5)][::2, :2]
    assert hits.mean() > 0.5
    assert np.quantile(np.linalg.norm(hits_m[:, None] - raised_m, axis=2).min(axis=1), 0.75) < 0.1


def test_failed_camera_is_reported():
    cameras = replace_trajectory(
        [LEFT, RIGHT, create_camera("rear", [-0.2, 0, 0.4, 0, 0.1, np.pi], last_ms=0)],
        get_stationary_pose,
    )
    rig = RigHarness(cameras, 2200, odom_topic="none", camera_height=0.6, topic_suffixes=("blind",))
    assert rig.diagnostic_status.level == DiagnosticLevel.WARN
    assert rig.diagnostic_status.message.startswith(
        "2 of 3 cameras publish metric depth; rear: waiting for images on /rear/image_raw"
    )
    names = [status.name for status in rig.published["/diagnostics"][-1].status]
    assert names == ["test", "test: left", "test: right", "test: rear"]
    flags = [rig.published[f"~/{name}blind"][-1].data for name in ("left/", "rear/", "")]
    assert flags == [False, True, True]
    assert rig.compute_errors(2)[0] < 0.05  # by a height that follows from the first camera's


def test_decoder_failure_resets_only_its_camera():
    rig = RigHarness([LEFT, REAR], 0)
    for topic, message, rig.now_ns in generate_rig_messages([LEFT, REAR], 700):
        if topic == "/rear/image_raw":
            message.data = None
        if rig.now_ns > START_NS:
            rig.bridge.handle_message(topic, message, rig.now_ns)
    rig.bridge.flush()
    assert [camera.diagnostics.restart_count for camera in rig.bridge.cameras] == [0, 7]
    assert rig.compute_errors(0)[700] < 0.1


def test_heterogeneous_cameras():
    cameras = [
        LEFT,
        create_camera(
            "side", [0.2, -0.2, 0.6, 0, 0.1, -0.4], (400, 225), 80, period_ms=70, first_ms=33
        ),
        create_camera(
            "rear", [-0.2, 0, 0.5, 0, 0.1, np.pi], (300, 300), 180, period_ms=125, first_ms=10
        ),
    ]
    rig = RigHarness(cameras, 900, odom_topic="none", topic_suffixes=FUSED_TOPICS)
    for camera in range(3):
        assert len(rig.compute_errors(camera)) >= 4
        assert max(rig.compute_errors(camera).values()) < 0.1
    assert len({r.inputs["image"].shape[1:] for batch in rig.batches for r in batch}) == 1
    stamps_ns = list(map(get_message_stamp_ns, rig.published["~/visual_odom"]))
    assert stamps_ns == sorted(set(stamps_ns))
    assert compute_trajectory_error(rig) < 0.06
    assert np.quantile(compute_surface_distances_m(rig, rig.published["~/points"][-1]), 0.7) < 0.12


def test_fused_cloud_is_motion_compensated():
    def compute_spin_pose(time_s):
        return from_xyz_rpy([4, 0, 0, 0, 0, 0.8 * time_s])

    slow = create_camera("rear", [-0.2, 0, 0.6, 0, 0.1, np.pi], period_ms=300)
    rig = RigHarness(replace_trajectory([LEFT, slow], compute_spin_pose), 500, camera_height=0.6)
    cloud, own = rig.published["~/points"][-1], rig.published["~/rear/points"][-1]
    assert get_message_stamp_ns(cloud) - get_message_stamp_ns(own) == 200_000_000
    pose = (
        invert_pose(compute_spin_pose(0.5)) @ compute_spin_pose(0.3) @ slow.drive.base_from_camera
    )
    expected_m = decode_points(own) @ pose[:3, :3].T + pose[:3, 3]
    parts_m = decode_points(cloud)[: own.width], decode_points(cloud)[-own.width :]
    assert min(np.abs(part_m - expected_m).mean() for part_m in parts_m) < 0.02


def test_scale_is_transferred_to_a_camera_without_overlap():
    rig = RigHarness([LEFT, RIGHT, REAR], 600, odom_topic="none", topic_suffixes=FUSED_TOPICS)
    assert rig.compute_errors(2)[600] < 0.08
    values = {item.key: item.value for item in rig.published["/diagnostics"][-1].status[3].values}
    assert values["scale_source"] == "rig"
    assert compute_trajectory_error(rig) < 0.05


def convert_to_ros_stereo(offset_m):
    def transform(messages):
        for topic, message, now_ns in messages:
            if topic.startswith("/right"):
                message.header.frame_id = "left"
            if topic == "/right/camera_info":
                message.p[3] = -offset_m * message.p[0]
            yield topic, message, now_ns

    return transform


def test_both_stereo_cameras_may_have_a_baseline():
    def reference_third_camera(messages):
        for topic, message, now_ns in messages:
            if topic == "/tf_static":
                third = create_camera("third", [0.2, 0.3, 0.6, 0, 0.1, 0])
                _, message, _ = next(generate_rig_messages([third], 0))
            elif topic != "/odom":
                message.header.frame_id = "third"
            if topic.endswith("/camera_info"):
                message.p[3] = -(0.4 if "right" in topic else 0.2) * message.p[0]
            yield topic, message, now_ns

    rig = RigHarness(
        replace_trajectory([LEFT, RIGHT], get_stationary_pose),
        200,
        transform_messages=reference_third_camera,
        odom_topic="none",
    )
    assert max(rig.compute_errors(0)[200], rig.compute_errors(1)[200]) < 0.05


def test_lower_stereo_camera_gets_its_own_height():
    cameras = [
        create_camera("left", [0.2, 0, 0.6, 0, 0, 0], first_ms=1),
        create_camera("right", [0.2, 0, 0.4, 0, 0, 0]),
    ]

    def stack_vertically(messages):
        for topic, message, now_ns in convert_to_ros_stereo(0)(messages):
            if topic == "/right/camera_info":
                message.p[7] = -0.2 * message.p[5]
            yield topic, message, now_ns

    rig = RigHarness(
        replace_trajectory(cameras, get_stationary_pose),
        101,
        transform_messages=stack_vertically,
        odom_topic="none",
        camera_height=0.6,
    )
    assert rig.bridge._pipeline.cameras[1]._settings.camera_height == pytest.approx(0.4)


def test_raw_stereo_pair_uses_its_rectification_rotation():
    cameras = [
        create_camera("left", [0.2, 0.1, 0.6, 0.01, 0.09, 0.02]),
        create_camera("right", [0.2, -0.1, 0.6, -0.01, 0.12, -0.015]),
    ]

    def add_rectification(messages):
        for topic, message, now_ns in convert_to_ros_stereo(0.2)(messages):
            if topic.endswith("/camera_info"):
                raw = cameras[topic.startswith("/right")].drive.base_from_camera
                message.r = (invert_pose(LEFT.drive.base_from_camera) @ raw)[:3, :3].ravel()
            yield topic, message, now_ns

    rig = RigHarness(
        replace_trajectory(cameras, get_stationary_pose),
        100,
        transform_messages=add_rectification,
        odom_topic="none",
    )
    assert max(rig.compute_errors(0)[100], rig.compute_errors(1)[100]) < 0.05


def test_stereo_baseline_from_camera_info():
    rig = RigHarness(
        replace_trajectory([LEFT, RIGHT], get_stationary_pose),
        100,
        transform_messages=convert_to_ros_stereo(0.2),
        odom_topic="none",
    )
    assert max(rig.compute_errors(0)[100], rig.compute_errors(1)[100]) < 0.05
    name = rig.published["~/right/points"][-1].header.frame_id
    frames = decode_transforms(rig.published["/tf_static"][-1], static=True)
    (added,) = (frame for frame in frames if frame.child_frame == name)
    assert (added.parent_frame, added.parent_from_child[0, 3]) == ("left", pytest.approx(0.2))


def test_shared_frame_without_a_baseline_gives_no_depth():
    rig = RigHarness(
        replace_trajectory([LEFT, RIGHT], get_stationary_pose),
        100,
        transform_messages=convert_to_ros_stereo(0),
        odom_topic="none",
    )
    assert not rig.published["~/points"]
    assert "right has the frame left, as another camera has" in rig.diagnostic_status.message


@pytest.mark.parametrize("yaw_deg", [0.1, 0.3, -0.3, 1, -1, 5, -5])
def test_extrinsic_error_gives_accurate_depth_or_none(yaw_deg):
    def perturb_extrinsics(messages):
        for topic, message, now_ns in messages:
            if topic == "/tf_static" and message.transforms[0].child_frame_id == "right":
                perturbed = create_camera("right", [0.2, -0.1, 0.6, 0, 0.1, np.radians(yaw_deg)])
                _, message, _ = next(generate_rig_messages([perturbed], 0))
            yield topic, message, now_ns

    rig = RigHarness(
        replace_trajectory([LEFT, RIGHT], get_stationary_pose),
        100,
        transform_messages=perturb_extrinsics,
        odom_topic="none",
    )
    for errors in (rig.compute_errors(0), rig.compute_errors(1)):
        if abs(yaw_deg) < 1:
            assert list(errors) == [0, 100]
            assert max(errors.values()) < 0.15
        else:
            assert not errors
            assert "things that a neighbouring camera sees too" in rig.diagnostic_status.message


def test_camera_with_a_skewed_clock_is_excluded():
    def shifted(messages):
        for topic, message, now_ns in messages:
            if topic == "/rear/image_raw":
                set_stamp(message, now_ns + 50 * 10**9)
            yield topic, message, now_ns

    rig = RigHarness(
        replace_trajectory([REAR, LEFT, RIGHT], get_stationary_pose),
        500,
        transform_messages=shifted,
        odom_topic="none",
    )
    assert len(rig.compute_errors(1)) >= 5
    assert "its stamps are +50.0 s from another camera's" in rig.bridge.diagnostics.last_bad_message


def delay_topics(prefix, delay_ms):
    def transform(messages):
        shifted = [(t, m, ns + delay_ms * 10**6 * t.startswith(prefix)) for t, m, ns in messages]
        return sorted(shifted, key=lambda item: item[2])

    return transform


def test_uncalibrated_camera_does_not_block_ego_motion():
    def transform(messages):
        return [m for m in delay_topics("/odom", 15)(messages) if m[0] != "/rear/camera_info"]

    rig = RigHarness([LEFT, REAR], 500, transform_messages=transform, topic_suffixes=FUSED_TOPICS)
    assert len(rig.published["~/visual_odom"]) == 6


def test_late_camera_is_excluded_from_fusion():
    cameras = replace_trajectory([LEFT, REAR], get_stationary_pose)
    rig = RigHarness(
        cameras,
        1000,
        transform_messages=lambda m: delay_topics("/rear", 450)(m)[:-10],
        camera_height=0.6,
    )
    stamps_ns = list(map(get_message_stamp_ns, rig.published["~/points"]))
    assert len(stamps_ns) >= 10
    assert stamps_ns == list(map(get_message_stamp_ns, rig.published["~/left/points"]))
    assert "rear comes too long after the others" in rig.diagnostic_status.message


def test_heights_follow_the_base_frame_of_the_odometry():
    def transform(messages):
        below = from_xyz_rpy([0, 0, 0.2, 0, 0, 0])
        yield (
            "/tf_static",
            MESSAGE_BUILDER.build_transform(
                MESSAGE_BUILDER.build_header(0, "footprint"), "base_link", below
            ),
            0,
        )
        for topic, message, now_ns in messages:
            if topic == "/odom":
                message.child_frame_id = "footprint"
            if topic != "/odom" or now_ns > START_NS:
                yield topic, message, now_ns

    shifted = create_camera("rear", [-0.2, 0, 0.4, 0, 0.1, np.pi], first_ms=100)
    rig = RigHarness(
        replace_trajectory([LEFT, shifted], get_stationary_pose),
        300,
        transform_messages=transform,
        camera_height=0.6,
    )
    assert 300 in rig.compute_errors(1)
    assert max(rig.compute_errors(1).values()) < 0.05


def test_one_calibration_file_is_rejected_for_several_cameras(tmp_path):
    for name in ("left", "right"):
        k = LEFT.drive.camera_model.matrix.ravel().tolist()
        (tmp_path / f"{name}.yaml").write_text(f"{{width: 320, height: 240, k: {k}, d: []}}")
    cameras = replace_trajectory([LEFT, RIGHT], get_stationary_pose)
    assert (
        RigHarness(cameras, 0, calibration_file=str(tmp_path / "{camera}.yaml")).compute_errors(1)[
            0
        ]
        < 0.05
    )
    with pytest.raises(DinoDepthError, match="does not hold a calibration for each camera"):
        RigHarness(cameras, 0, calibration_file=str(tmp_path / "left.yaml"))
    with pytest.raises(DinoDepthError, match="mount is for one camera"):
        RigHarness(cameras, 0, mount="0 0 0 0 0 0")
