"""Clock, TF and message faults. Each gives the nominal depth, or a status that names it."""

from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support.bridge_harness import (
    CAMERA_INFO_TOPIC,
    IMAGE_TOPIC,
    MESSAGE_BUILDER,
    BridgeHarness,
    copy_with_arrival_times,
    set_stamp,
)
from support.pipeline_harness import SMALL_SIZE_PX

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.simulation.drive import START_NS, SimulatedDrive, SimulatedRecording
from dinodepth_ros.depth.estimator import DepthEstimator
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy, invert_pose
from dinodepth_ros.mapping.obstacle_buffer import ObstacleBuffer
from dinodepth_ros.models.spec import ModelSpec
from dinodepth_ros.ros import encoding
from dinodepth_ros.ros.bridge import Bridge
from dinodepth_ros.ros.decoding.poses import decode_odometry, decode_transforms

FRAME_COUNT, SECOND_NS, OPTICAL = 60, 10**9, "camera_optical_frame"
DRIVE = SimulatedDrive(seed=1, size_px=SMALL_SIZE_PX)
EXTRINSICS = DRIVE.base_from_camera
BODY = EXTRINSICS @ BODY_FROM_OPTICAL.T


@pytest.fixture(scope="module")
def recording():
    return SimulatedRecording(DRIVE, frame_count=FRAME_COUNT, rate_hz=10)


@pytest.fixture
def long_messages(recording):
    return copy_with_arrival_times(recording.generate_messages(MESSAGE_BUILDER))


@pytest.fixture
def messages(recording):
    return copy_with_arrival_times(recording.generate_messages(MESSAGE_BUILDER, 12))


@pytest.fixture(scope="module")
def play(recording):
    return lambda *rest, **settings: BridgeHarness(
        DRIVE, recording.ground_truth_m, *rest, **settings
    )


@pytest.fixture(scope="module")
def assert_nominal(recording, play):
    nominal = play(copy_with_arrival_times(recording.generate_messages(MESSAGE_BUILDER, 12)))
    nominal.assert_accurate(6)

    def assert_depths_equal(other):
        np.testing.assert_allclose(other.depths_m, nominal.depths_m, rtol=0.01)

    return assert_depths_equal


def select_topics(items, *topics):
    return [item for item in items if item[0] in topics]


def exclude_topics(items, *topics):
    return [item for item in items if item[0] not in topics]


def merge_messages(*items):
    return sorted(items, key=lambda item: item[2])


def create_tf(parent, child, pose, stamp_ns=None):
    message = MESSAGE_BUILDER.build_transform(
        MESSAGE_BUILDER.build_header(stamp_ns or 0, parent), child, pose
    )
    return "/tf" if stamp_ns else "/tf_static", message, stamp_ns or 0


def convert_to_tf(items, parent="odom", child="base_link"):
    return [
        create_tf(parent, child, decode_odometry(m, 0).world_from_child, arrival_ns)
        if t == "/odom"
        else (t, m, arrival_ns)
        for t, m, arrival_ns in items
    ]


@pytest.mark.parametrize(
    "topics", [[IMAGE_TOPIC], ["/odom"], [IMAGE_TOPIC, "/odom", CAMERA_INFO_TOPIC]]
)
def test_zero_stamps_are_replaced_by_arrival_times(messages, play, assert_nominal, topics):
    for _, message, _ in select_topics(messages, *topics):
        set_stamp(message, 0)
    assert_nominal(run := play(messages))
    assert f"{topics[0]} has zero stamps" in run.diagnostic_status.message


@pytest.mark.parametrize("topic", [IMAGE_TOPIC, "/odom"])
def test_repeated_and_isolated_zero_stamps_are_skipped(messages, play, topic):
    again, zero = select_topics(messages, topic)[4], select_topics(messages, topic)[7]
    messages.insert(next(i for i, item in enumerate(messages) if item is again), again)
    set_stamp(zero[1], 0)
    (run := play(messages)).assert_accurate(6)
    assert run.bridge.diagnostics.bad_message_count == (2 if topic == IMAGE_TOPIC else 1)


@pytest.mark.parametrize("skew_s", [-1e9, -3, 0.9, 1000])
def test_clock_skew_is_reported_as_odometry_lead(messages, play, assert_nominal, skew_s):
    for _, message, arrival_ns in select_topics(messages, IMAGE_TOPIC):
        set_stamp(message, arrival_ns + round(skew_s * 1e9))
    lead_s = float(play(messages).diagnostic_status.values["odometry_lead_ms"]) / 1e3
    assert lead_s == pytest.approx(-skew_s, abs=0.05)
    assert_nominal(play(messages, time_offset=-skew_s))


@pytest.mark.parametrize("skew_s", [-1000, -0.9, -0.5, 0.5, 0.9, 1000])
def test_clock_skew_gives_accurate_depth_or_names_time_offset(long_messages, play, skew_s):
    for _, message, arrival_ns in select_topics(long_messages, IMAGE_TOPIC):
        set_stamp(message, arrival_ns + round(skew_s * 1e9))
    run = play(long_messages)
    if abs(skew_s) < 1:
        run.assert_accurate(40)
        assert not run.diagnostic_status.values["awaiting"]
    else:
        assert (run.depths_m, run.bridge.diagnostics.restart_count) == ([], 0)
        assert "set time_offset" in run.diagnostic_status.message


@pytest.mark.parametrize(("every", "late_s"), [(10, 0), (50, 0), (1, 0.4), (1, 1.5), (25, 0.8)])
def test_low_rate_or_late_odometry(long_messages, play, every, late_s):
    late = [
        (t, m, arrival_ns + round(late_s * 1e9))
        for t, m, arrival_ns in select_topics(long_messages, "/odom")[::every]
    ]
    play(merge_messages(*exclude_topics(long_messages, "/odom"), *late)).assert_accurate(20)


def test_frames_do_not_wait_for_late_odometry_with_camera_height(long_messages, play):
    late = [
        (t, m, arrival_ns + SECOND_NS) for t, m, arrival_ns in select_topics(long_messages, "/odom")
    ]
    items = [
        item
        for item in merge_messages(*exclude_topics(long_messages, "/odom"), *late)
        if item[2] < START_NS + 3e9
    ]
    run = play(camera_height=0.6)
    run.bridge.flush = lambda: None
    run.play_messages(items)
    run.assert_accurate(30)


def test_large_clock_skew_at_varying_speed_gives_no_depth():
    def compute_pose(time_s):  # the robot went half as fast until the images begin
        return from_xyz_rpy([0.6 * time_s * (0.5 if time_s < 0 else 1), 0, 0, 0, 0, 0])

    drive = replace(
        DRIVE, trajectory=lambda time_s: from_xyz_rpy([1, 0, 0, 0, 0, 0]) @ compute_pose(time_s)
    )
    recording = SimulatedRecording(drive, frame_count=12, rate_hz=10)
    items = exclude_topics(
        copy_with_arrival_times(recording.generate_messages(MESSAGE_BUILDER)), "/odom"
    )
    for _, message, arrival_ns in select_topics(items, IMAGE_TOPIC):
        set_stamp(message, arrival_ns - 3 * SECOND_NS)
    for tick in range(-200, 60):
        arrival_ns = START_NS + tick * SECOND_NS // 50
        items.append(create_tf("odom", "base_link", compute_pose(tick / 50), arrival_ns))
    run = BridgeHarness(drive, recording.ground_truth_m, merge_messages(*items))
    assert not run.depths_m
    assert "odometry is +2.98 s from the images" in run.diagnostic_status.message


def test_unstamped_odometry_in_tf(messages, play, assert_nominal):
    for _, message, _ in select_topics(items := convert_to_tf(messages), "/tf"):
        set_stamp(message.transforms[0], 0)
    assert_nominal(play(items))


def test_stopped_odometry_is_reported(long_messages, play):
    kept = [item for item in long_messages if item[0] != "/odom" or item[2] == START_NS]
    assert "odometry on /odom, which has stopped" in play(kept).diagnostic_status.message


@pytest.mark.parametrize(
    ("frame", "settings"),
    [("odom", {}), ("/r1/odom", {}), ("odom", {"odom_topic": "/tf"}), ("w", {"odom_frame": "w"})],
)
def test_odometry_from_tf(messages, play, assert_nominal, frame, settings):
    others = [
        create_tf("r2/odom", "r2/base", np.eye(4), arrival_ns)
        for _, _, arrival_ns in select_topics(messages, "/odom")
    ]
    items = merge_messages(create_tf("map", frame, BODY), *others, *convert_to_tf(messages, frame))
    assert_nominal(play(items, **settings))


@pytest.mark.parametrize("frame", ["visual_odom", "map"])
def test_visual_odom_and_map_frames_are_not_odometry(messages, play, frame):
    run = play(convert_to_tf(messages, frame))
    assert not run.depths_m
    assert "odometry on /odom, or in TF from odom" in run.diagnostic_status.message


def test_odometry_twist_is_ignored(messages, play, assert_nominal):
    for _, message, _ in select_topics(messages, "/odom"):
        message.twist.twist.linear.y = 5.0
    assert_nominal(run := play(messages))
    motion = run.published[encoding.VISUAL_ODOM_TOPIC][-1]
    assert (motion.child_frame_id, encoding.TF_TOPIC in run.published) == ("base_link", False)
    linear = motion.twist.twist.linear
    assert [linear.x, linear.y] == pytest.approx([0.6, 0], abs=0.06)


@pytest.mark.parametrize(
    ("image_frame", "info_frame", "child"),
    [
        (f"/{OPTICAL} ", OPTICAL, "/base_link"),
        ("", OPTICAL, ""),
        ("", "", "base_link"),
        ("video0", OPTICAL, "base_link"),
    ],
)
def test_frame_ids_are_normalized(messages, play, assert_nominal, image_frame, info_frame, child):
    for topic, message, _ in select_topics(messages, IMAGE_TOPIC, CAMERA_INFO_TOPIC):
        message.header.frame_id = image_frame if topic == IMAGE_TOPIC else info_frame
    for _, message, _ in select_topics(messages, "/odom"):
        message.child_frame_id = child
    assert_nominal(run := play(messages))
    assert run.published[encoding.DEPTH_TOPIC][-1].header.frame_id == OPTICAL


@pytest.mark.parametrize("has_child", [True, False])
def test_image_in_a_body_frame(messages, play, assert_nominal, has_child):
    for _, message, _ in select_topics(messages, IMAGE_TOPIC, CAMERA_INFO_TOPIC):
        message.header.frame_id = "eye"
    links = [
        create_tf("base_link", "eye", BODY),
        *[create_tf("eye", "lens", BODY_FROM_OPTICAL)] * has_child,
    ]
    assert_nominal(run := play(links + exclude_topics(messages, "/tf_static")))
    frame = run.published[encoding.DEPTH_TOPIC][-1].header.frame_id
    assert frame == ("lens" if has_child else "eye_dinodepth_optical")
    added = [m.transforms[0].child_frame_id for m in run.published[encoding.TF_STATIC_TOPIC]]
    assert added == [frame] * (not has_child)
    assert ("eye does not look along z" in run.diagnostic_status.message) != has_child


def test_body_frame_detection_with_a_steep_mount_and_an_imu_base(messages, play):
    for _, message, _ in select_topics(messages, IMAGE_TOPIC, CAMERA_INFO_TOPIC):
        message.header.frame_id = "eye"
    steep = create_tf("base_link", "eye", from_xyz_rpy([0.2, 0, 0.6, 0, 0.9, 0]))
    run = play([steep, *exclude_topics(messages, "/tf_static")], mount="0.2 0 0.6 0 0.9 0")
    assert "outputs are in eye_dinodepth_optical" in run.diagnostic_status.message

    for _, message, _ in select_topics(messages, "/odom"):
        pose = decode_odometry(message, 0).world_from_child @ EXTRINSICS
        vars(message).update(
            vars(
                MESSAGE_BUILDER.build_odometry(
                    message.header, "imu", pose, np.zeros(6), [np.eye(6)] * 2
                )
            )
        )
    play(
        [create_tf("imu", "eye", np.eye(4)), *exclude_topics(messages, "/tf_static")]
    ).assert_accurate(6)


def test_missing_extrinsics_are_not_identity(messages, play):
    run = play(
        [create_tf("base_link", "cam_optical", EXTRINSICS), *exclude_topics(messages, "/tf_static")]
    )
    assert not run.depths_m
    assert (
        f"to {OPTICAL}: publish it, or set mount (TF has cam_optical,"
        in run.diagnostic_status.message
    )


def test_static_extrinsics_republished_on_tf(messages, play, assert_nominal):
    republished = [
        create_tf("base_link", OPTICAL, EXTRINSICS, START_NS - n * 2 * SECOND_NS) for n in (2, 1)
    ]
    assert_nominal(play(republished + exclude_topics(messages, "/tf_static")))


def test_pan_tilt_camera():
    def compute_head_pose(stamp_ns):
        time_s = (stamp_ns - START_NS) / 1e9
        return from_xyz_rpy([0, 0, 0.1, 0, 0.1 * np.sin(3 * time_s), 0.3 * np.sin(2 * time_s)])

    mast, camera_model = from_xyz_rpy([0.2, 0, 0.5, 0, 0.1, 0]), from_xyz_rpy([0.1, 0, 0, 0, 0, 0])
    camera_model = camera_model @ BODY_FROM_OPTICAL

    def compute_pose(time_s):  # for rendering: the robot that would put a fixed camera there
        return (
            DRIVE.trajectory(time_s)
            @ mast
            @ compute_head_pose(START_NS + time_s * 1e9)
            @ camera_model
            @ invert_pose(EXTRINSICS)
        )

    recording = SimulatedRecording(
        replace(DRIVE, trajectory=compute_pose), frame_count=16, rate_hz=10
    )
    recording.drive = DRIVE
    items = exclude_topics(
        copy_with_arrival_times(recording.generate_messages(MESSAGE_BUILDER)), "/tf_static"
    )
    joints = [
        create_tf("mast", "head", compute_head_pose(arrival_ns + 7), arrival_ns + 7)
        for _, _, arrival_ns in select_topics(items, "/odom")
    ]
    items += [create_tf("base_link", "mast", mast), create_tf("head", OPTICAL, camera_model)]
    BridgeHarness(DRIVE, recording.ground_truth_m, merge_messages(*items, *joints)).assert_accurate(
        8
    )
    stalled = BridgeHarness(DRIVE, recording.ground_truth_m, merge_messages(*items, *joints[:20]))
    assert "at the image's time: check what publishes head" in stalled.diagnostic_status.message


def test_invalid_poses_are_counted_and_skipped(messages, play, assert_nominal):
    mount = select_topics(messages, "/tf_static")[0][1]
    mount.transforms[:0] = [
        create_tf("a", "a", EXTRINSICS)[1].transforms[0],
        create_tf("a", "b", EXTRINSICS)[1].transforms[0],
    ]
    mount.transforms[1].transform.rotation.w = np.nan
    bad = [message.pose.pose for _, message, _ in select_topics(messages, "/odom")]
    bad[11].position.x, bad[12].position.y, bad[13].orientation.w = np.inf, 1e300, 0.0
    assert_nominal(run := play(messages))
    assert run.bridge.diagnostics.bad_message_count == 4


def test_single_valid_camera_info_among_blank_ones(messages, play, assert_nominal):
    for _, message, _ in select_topics(messages, CAMERA_INFO_TOPIC)[1:]:
        message.k, message.p = np.zeros(9), np.zeros(12)
    set_stamp(select_topics(messages, CAMERA_INFO_TOPIC)[0][1], 5)
    assert_nominal(play(messages))


def test_resolution_change_and_a_corrupt_frame(long_messages, recording):
    truths = dict(recording.ground_truth_m)
    for _, message, arrival_ns in select_topics(long_messages, IMAGE_TOPIC)[15:]:
        image, truths[arrival_ns] = (
            cv2.resize(x[arrival_ns], (320, 240)) for x in (recording.images, truths)
        )
        vars(message).update(vars(MESSAGE_BUILDER.build_image(message.header, image, "rgb8")))
    select_topics(long_messages, IMAGE_TOPIC)[25][1].data = np.zeros(5, np.uint8)
    (run := BridgeHarness(DRIVE, truths, long_messages[: len(long_messages) // 2])).assert_accurate(
        16
    )
    assert {depth_m.shape for depth_m in run.depths_m} == {(300, 400), (240, 320)}
    assert run.bridge.diagnostics.bad_message_count == 1


def test_live_settings(long_messages, play):
    run = play(long_messages[:100])
    run.bridge.configure(Settings(max_range=3.0))
    run.play_messages(long_messages[100:110])
    assert 2.9 < np.nanmax(np.where(np.isinf(run.depths_m[-1]), 0, run.depths_m[-1])) <= 3
    run.bridge.configure(Settings(camera_height=0.6))
    run.play_messages(long_messages[110:120])
    assert run.diagnostic_status.values["scale_source"] == "floor"


def test_unexpected_exception_resets_the_pipeline(long_messages, play, monkeypatch, caplog):
    run = play(long_messages[:70])
    with monkeypatch.context() as patch:
        patch.setattr(DepthEstimator, "estimate_depth", lambda *_: 1 / 0)
        run.play_messages(long_messages[70:84])
    assert caplog.text.count("ZeroDivisionError") == 1
    before = len(run.depths_m)
    run.play_messages(long_messages[84:180])
    assert run.diagnostic_status.values["restarts"] == "2"
    run.bridge.diagnostics.restart_count = 0
    run.assert_accurate(before + 5)


@pytest.mark.parametrize("seed", range(6))
def test_reordered_and_lost_messages(long_messages, play, seed):
    rng = np.random.default_rng(seed)
    delay_ns = dict(
        zip(("/odom", CAMERA_INFO_TOPIC, "/tf_static"), rng.uniform(0, 5e8, 3), strict=True)
    )
    timed = [
        (arrival_ns + delay_ns.get(topic, 0) + rng.exponential(3e7), (topic, message, arrival_ns))
        for topic, message, arrival_ns in long_messages[:280]
        for _ in range(1 if topic == "/tf_static" else rng.choice(3, p=[0.1, 0.8, 0.1]))
    ]
    play([item for _, item in sorted(timed, key=lambda pair: pair[0])]).assert_accurate(15)


def test_rig_in_a_namespace_publishes_on_its_declared_topics(play):
    settings = Settings(image_topics=("/one/front/image", "/rear/image"))
    network = SimpleNamespace(model=SimpleNamespace(spec=ModelSpec()))
    bridge = Bridge(settings, network, play(), float, namespace="/one")
    scans = [camera.resolve_topic(encoding.SCAN_TOPIC) for camera in bridge.cameras]
    assert scans == ["~/front/scan", "~/rear/scan"]
    assert set(scans) < encoding.get_output_types(settings, "/one").keys()


class ScanHarness(BridgeHarness):
    subscribed_topics = encoding.SCAN_TOPIC, encoding.OBSTACLES_TOPIC, encoding.BLIND_TOPIC

    def poll_blind_flag(self):
        self.bridge.on_timer()
        return self.published[encoding.BLIND_TOPIC][-1].data


def test_blind_before_scale_and_after_images_stop(messages, recording):
    run = ScanHarness(DRIVE, recording.ground_truth_m, messages[:5])
    assert run.poll_blind_flag()
    assert not run.published[encoding.SCAN_TOPIC] + run.published[encoding.OBSTACLES_TOPIC]
    run.play_messages(messages[5:])
    assert not run.poll_blind_flag()
    (level,) = decode_transforms(*run.published[encoding.TF_STATIC_TOPIC], static=True)
    assert level.parent_from_child == pytest.approx(from_xyz_rpy([0.2, 0, 0.6, 0, 0, 0]))
    frames = {
        run.published[topic][-1].header.frame_id
        for topic in (encoding.SCAN_TOPIC, encoding.OBSTACLES_TOPIC)
    }
    assert (level.parent_frame, {level.child_frame}) == ("base_link", frames)
    run.play_messages([(CAMERA_INFO_TOPIC, messages[1][1], messages[-1][2] + SECOND_NS)])
    assert run.poll_blind_flag()


def test_covered_lens_sets_blind_despite_an_older_result(messages, recording):
    run, late = ScanHarness(DRIVE, recording.ground_truth_m, messages[:-12], camera_height=0.6), []
    predict, run.bridge._submit = run.bridge._submit, late.append
    *_, (_, _, seen_ns), (_, covered, _) = select_topics(messages, IMAGE_TOPIC)
    covered.data = covered.data // 50
    scans = len(run.published[encoding.SCAN_TOPIC])
    assert not run.published[encoding.BLIND_TOPIC][-1].data
    run.play_messages(messages[-12:])
    assert run.published[encoding.BLIND_TOPIC][-1].data
    run._now_ns = seen_ns
    predict(late[-2])
    assert (run.poll_blind_flag(), len(run.published[encoding.SCAN_TOPIC])) == (True, scans)


@pytest.mark.parametrize("is_covered", [False, True])
def test_reset_by_a_live_setting_sets_blind(messages, recording, is_covered):
    if is_covered:
        covered = select_topics(messages, IMAGE_TOPIC)[-1][1]
        covered.data = covered.data // 50
    run = ScanHarness(DRIVE, recording.ground_truth_m, messages, camera_height=0.6)
    assert run.poll_blind_flag() == is_covered
    run.bridge.configure(Settings(camera_height=0.61))
    assert run.poll_blind_flag()


def test_inference_overlaps_the_wait_for_odometry(messages, recording):
    run, requests = ScanHarness(DRIVE, recording.ground_truth_m), []
    run.bridge._submit, run.bridge.flush = requests.append, list
    run.play_messages(exclude_topics(messages, "/odom")[:5])
    assert len(requests) == 2
    assert run.bridge.diagnostics.pose_count == 0


def test_failing_obstacle_buffer_is_replaced(long_messages, recording, monkeypatch):
    run, get_points, corrupted = (
        ScanHarness(DRIVE, recording.ground_truth_m, camera_height=0.6),
        ObstacleBuffer.get_points,
        [],
    )

    def fail_in_first_buffer(buffer, pose):
        corrupted[:] = corrupted or [buffer]
        return 1 / 0 if buffer is corrupted[0] else get_points(buffer, pose)

    monkeypatch.setattr(ObstacleBuffer, "get_points", fail_in_first_buffer)
    run.play_messages(long_messages[:40])
    assert (run.bridge.diagnostics.restart_count, run.poll_blind_flag()) == (1, False)


def test_stale_depth_gives_no_scan(long_messages, recording):
    late = [
        (t, m, arrival_ns + round(1.5e9))
        for t, m, arrival_ns in select_topics(long_messages, "/odom")
    ]
    items = [
        item
        for item in merge_messages(*exclude_topics(long_messages, "/odom"), *late)
        if item[2] < START_NS + 5e9
    ]
    run = ScanHarness(DRIVE, recording.ground_truth_m)
    run.bridge.flush = list
    run.play_messages(items)
    assert run.bridge.diagnostics.metric_result_count
    assert (run.poll_blind_flag(), run.published[encoding.SCAN_TOPIC]) == (True, [])
    assert "depth is 1.5 s old" in run.bridge.scan_warnings[0]
