"""Derives advice from the pipeline's diagnostics, and from its results compared with the bag."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.status import StatusCode
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.odometry.parameters import TIME_OFFSET
from dinodepth_ros.odometry.wheel_odometry import STATE_GAP, STATE_JUMP, STATE_SLIP
from dinodepth_ros.tools.report.calibration_errors import (
    estimate_extrinsic_rotation_error,
    estimate_rotation_scale_error,
)
from dinodepth_ros.tools.report.camera_log import CameraLog
from dinodepth_ros.tools.report.collector import ReportCollector

MIN_STATUS_FRACTION, SEVERE_FRACTION = 0.05, 0.5  # of the frames
MIN_FAULT_S, MAX_STARTUP_S = 0.5, 3.0  # every drive starts without parallax
MIN_WHEEL_ERROR = 0.05
MIN_OFFSET_MS, LARGE_OFFSET_MS = 25, 100
MIN_ROTATION_ERROR_DEG, MIN_ROTATION_SCALE_ERROR, MIN_LOG_BIAS = 3.0, 0.08, 0.12

# Each fix is (title, remedy).
LOW_PARALLAX_FIX = (
    "The camera did not travel enough",
    "Odometry gives metric scale only after translation past textured surfaces; pure rotation "
    "gives none. On a floor, set camera_height, which needs no motion.",
)
CLOCK_MISMATCH_FIX = (
    "The camera and the odometry may have different clocks",
    "Stamp both by one clock, or set time_offset. The odometry must come at 1 Hz or more.",
)
INACTIVE_ODOMETRY_FIX = (
    "The odometry is inactive",
    "Keep it running while recording, or set camera_height to do without it.",
)
NO_GROUND_FIX = (
    "The floor is not found",
    "Tilt the camera down until it sees the floor, and check the mount's pitch and roll.",
)
DEFAULT_FIX = ("Depth was withheld", "See docs/troubleshooting.md for what it waited for.")
STATUS_FIXES = {
    StatusCode.NO_CALIBRATION: (
        "The camera has no usable calibration",
        "Calibrate it with camera_calibration at the size that it sends, and record camera_info "
        "or set calibration_file.",
    ),
    StatusCode.NO_TRANSFORM: (
        "TF lacks a sensor's extrinsics",
        'Publish the missing link and record /tf_static. For the camera, mount="x y z roll pitch '
        'yaw" will also do.',
    ),
    StatusCode.NO_SCALE_SOURCE: (
        "There is no source of metric scale",
        "Record the robot's odometry, or set camera_height or range_topic.",
    ),
    StatusCode.ODOMETRY_NOT_SYNCHRONIZED: CLOCK_MISMATCH_FIX,
    StatusCode.TIME_OFFSET_UNCONFIRMED: CLOCK_MISMATCH_FIX,
    StatusCode.NO_ODOMETRY: INACTIVE_ODOMETRY_FIX,
    StatusCode.ODOMETRY_INCONSISTENT: (
        "The odometry and the camera disagree about the motion",
        "Check first that the mount faces the way that the camera does, then the clocks and the "
        "calibration, then whether the wheels slip.",
    ),
    StatusCode.MULTIPLE_ODOMETRY_SOURCES: (
        "Two sources publish the odometry",
        "Find them with ros2 topic info --verbose, on odom_topic or on /tf. Stop one, or remap it "
        "to another topic and turn its TF broadcast off.",
    ),
    StatusCode.IMAGE_ORIENTATION_CONFLICT: (
        "The image is mirrored, flipped or rotated",
        "Turn the driver's flip and mirror settings off, and give the mount the camera's true "
        "roll. If the image is right, check the sign of the odometry's yaw.",
    ),
    StatusCode.FOCAL_LENGTH_CONFLICT: (
        "The calibration's focal length does not fit the images",
        "Calibrate the camera in the sensor mode and at the zoom that it records in. A cropped "
        "mode needs a calibration of its own, or the ROI in camera_info.",
    ),
    StatusCode.NO_PARALLAX: LOW_PARALLAX_FIX,
    StatusCode.NO_STEREO_MATCHES: (
        "Neighboring cameras have no stereo matches",
        "Their overlap must show textured objects, near enough for their baseline. If it does, "
        "calibrate their mounts again: a tenth of a degree matters.",
    ),
    StatusCode.IMAGE_DARK: ("The image is dark", "Uncover the lens, or add light."),
    StatusCode.NO_TEXTURE: ("The image has no texture", "Aim the camera at textured surfaces."),
    StatusCode.TRACKING_LOST: (
        "Features cannot be tracked between frames",
        "Turn more slowly, shorten the exposure, or raise the frame rate.",
    ),
    StatusCode.IMAGE_FROZEN: ("The image is frozen", "Check the camera's driver and its cable."),
    StatusCode.NO_GROUND: NO_GROUND_FIX,
    StatusCode.GROUND_TILTED: NO_GROUND_FIX,
    StatusCode.NO_RANGE_READINGS: (
        "The range sensor has no usable readings",
        "Check range_topic, its clock and its TF. It must hit objects that the camera sees.",
    ),
    StatusCode.MOVING_SCENE: (
        "One object filled the view from the start",
        "Start with some static scenery in view. If that object was a wall, the camera is higher "
        "above the ground than TF says: set camera_height.",
    ),
    StatusCode.SCALE_CONFLICT: (
        "Two scale sources disagree",
        "Measure camera_height again, and check the wheels' radius and the mounts.",
    ),
    StatusCode.ALIGNMENT_FAILED: (
        "The network's relative depth does not fit the measured distances",
        "Much of the image moves, or the model does not generalize to it. Check the "
        "calibration, then try another model, or dinodepth train.",
    ),
}
ODOMETRY_FAULT_FIXES = {
    STATE_SLIP: (
        "The wheels seem to slip",
        "The odometry differs from the visual motion. Drive more gently there, and set "
        "camera_height so that the scale does not depend on the wheels alone.",
    ),
    STATE_JUMP: (
        "The odometry jumps",
        "Use a continuous source, such as the wheels', and not one that GPS or a map corrects.",
    ),
    STATE_GAP: ("The odometry has gaps", "Find what stalls its publisher, or the recorder."),
}


@dataclass(frozen=True)
class Advice:
    title: str
    remedy: str
    evidence: str
    is_severe: bool = False  # most frames have no depth
    time_s: float | None = None  # of the first occurrence
    topic: str = ""  # of the affected camera


def get_suggested_fix(code: StatusCode) -> tuple[str, str]:
    return STATUS_FIXES.get(code, DEFAULT_FIX)


def generate_advice(collector: ReportCollector, failure: str) -> list[Advice]:
    """Return severe advice first. `failure` is the error that aborted playback, or ""."""
    cameras, settings = collector.camera_logs, collector.settings
    if not any(camera.frame_count for camera in cameras):
        remedy = "Record the camera in an encoding and a size that docs/inputs.md lists."
        return [Advice("No image could be used", remedy, failure, is_severe=True)]
    advice_list: list[Advice] = []
    for camera in cameras:
        clock_advice = list(_check_clock(camera, settings))
        camera_advice = [*clock_advice, *_check_statuses(camera, collector.duration_s)]
        # A large time offset would trigger each of these checks.
        offset_ms = camera.get_diagnostic_value("clock_offset_ms")
        if not (clock_advice and abs(offset_ms) > LARGE_OFFSET_MS):
            camera_advice += [
                *_check_odometry(camera, collector.duration_s),
                *_check_wheel_factor(camera),
                *_check_scale_bias(camera),
            ]
            advice_list += _check_calibration(collector)
        camera_advice += _check_skipped_messages(camera)
        prefix = f"{camera.topic}: " if settings.is_rig else ""
        advice_list += [
            replace(a, topic=camera.topic, evidence=prefix + a.evidence) for a in camera_advice
        ]
    if not advice_list and (failure or not any(camera.metric_frame_count for camera in cameras)):
        advice_list = [Advice(*DEFAULT_FIX, failure, is_severe=True)]
    by_title: dict[str, Advice] = {}
    for advice in sorted(advice_list, key=lambda advice: not advice.is_severe):
        by_title.setdefault(advice.title, advice)
    if INACTIVE_ODOMETRY_FIX[0] in by_title:  # it initially resembles a clock mismatch
        by_title.pop(CLOCK_MISMATCH_FIX[0], None)
    return list(by_title.values())


def _check_statuses(camera: CameraLog, duration_s: float) -> Iterator[Advice]:
    total = camera.frame_count
    for code, occurrence in camera.get_sorted_statuses():
        remedy = get_suggested_fix(StatusCode[code.upper()])
        fraction = occurrence.frame_count / total
        is_startup = remedy is LOW_PARALLAX_FIX and fraction * duration_s < MAX_STARTUP_S
        if fraction > SEVERE_FRACTION or (fraction >= MIN_STATUS_FRACTION and not is_startup):
            evidence = f"{occurrence.frame_count} of {total} frames waited for {occurrence.reason}."
            yield Advice(*remedy, evidence, fraction > SEVERE_FRACTION, occurrence.first_s)


def _check_odometry(camera: CameraLog, duration_s: float) -> Iterator[Advice]:
    for state, fault in camera.odometry_faults.items():
        fault_s = duration_s * fault.frame_count / camera.frame_count
        # Without any depth, a status reports the root cause.
        if camera.metric_frame_count and (state == STATE_JUMP or fault_s >= MIN_FAULT_S):
            evidence = f'{fault.frame_count} of {camera.frame_count} frames reported "{state}".'
            yield Advice(*ODOMETRY_FAULT_FIXES[state], evidence, time_s=fault.first_s)


def _check_clock(camera: CameraLog, settings: Settings) -> Iterator[Advice]:
    offset_ms = camera.get_diagnostic_value("clock_offset_ms")
    sigma_ms = camera.get_diagnostic_value("clock_offset_sigma_ms")
    leads_s = np.array(camera.series.to_columns().get("odometry_lead_ms", [])) / 1e3
    leads_s = leads_s[np.isfinite(leads_s)]
    lead_s = compute_median(leads_s)
    is_steady = compute_median(np.abs(leads_s - lead_s)) < TIME_OFFSET.max_offset_s
    lacks_depth = camera.metric_frame_count < camera.frame_count / 2
    if abs(lead_s) > TIME_OFFSET.max_offset_s and is_steady and lacks_depth:
        yield Advice(
            CLOCK_MISMATCH_FIX[0],
            f"Unless one of them is that late, set time_offset={settings.time_offset + lead_s:.3f}"
            ", or stamp both by one clock.",
            f"The odometry's stamps are {lead_s:+.2f} s from those of the images that arrive with "
            "them.",
            is_severe=True,
        )
    elif abs(offset_ms) > max(MIN_OFFSET_MS, 3 * sigma_ms):
        direction = "early" if offset_ms > 0 else "late"
        yield Advice(
            f"The camera's stamps are {abs(offset_ms):.0f} ms {direction}",
            f"Set time_offset={settings.time_offset + offset_ms / 1e3:.3f}. The node estimates "
            "this online, but does not store it.",
            f"Changes of velocity appear in the odometry {offset_ms:+.0f} ± {sigma_ms:.0f} ms "
            "after they do in the images.",
        )


def _check_calibration(collector: ReportCollector) -> Iterator[Advice]:
    motion_pairs = np.array(collector.trajectory_log.relative_pose_pairs.items).reshape(-1, 2, 6)
    rotation_deg = np.degrees(estimate_extrinsic_rotation_error(motion_pairs))
    if (angle_deg := float(np.linalg.norm(rotation_deg))) > MIN_ROTATION_ERROR_DEG:
        components = zip(rotation_deg, ("roll", "pitch", "yaw"), strict=True)
        corrections = " and ".join(
            f"{angle:+.1f}° ({math.radians(angle):+.3f} rad) of {name}"
            for angle, name in components
            if abs(angle) > angle_deg / 4
        )
        yield Advice(
            f"The camera's mount is about {angle_deg:.0f}° off",
            f"In TF or in mount, rotate it by {corrections}, about the robot's axes. For a "
            "forward-facing camera, positive pitch is down and positive yaw is left.",
            "The visual motion is rotated by that angle from the odometry's. A wrong "
            "center in the calibration does the same.",
        )
    if abs(scale_error := estimate_rotation_scale_error(motion_pairs)) > MIN_ROTATION_SCALE_ERROR:
        yield Advice(
            "The focal length, or the odometry's turning, is wrong",
            "Rotate the robot one full turn. If the odometry reads 360°, recalibrate the camera: "
            f"its focal length is about {1 + scale_error:.2f} times the calibrated one. "
            "If not, correct the wheel separation.",
            f"The visual rotation differs from the odometry's by {scale_error:+.0%}.",
        )


def _check_wheel_factor(camera: CameraLog) -> Iterator[Advice]:
    factor, sigma = map(camera.get_diagnostic_value, ("wheel_factor", "wheel_factor_sigma"))
    if abs(error := factor - 1) > max(MIN_WHEEL_ERROR, sigma):
        yield Advice(
            f"The odometry reads about {abs(error):.0%} too {'long' if error > 0 else 'short'}",
            f"Divide the wheels' radius by {factor:.2f}. Depth is already corrected, but other "
            "users of the odometry are not. If the wheels are right, the camera is higher or "
            "lower than TF or camera_height says.",
            f"Its distances are {factor:.2f} ± {sigma:.2f} times those by the camera's height, a "
            "range sensor or a rig.",
        )


def _check_scale_bias(camera: CameraLog) -> Iterator[Advice]:
    if abs(bias := camera.scorer.get_mean_metric("bias")) > MIN_LOG_BIAS:
        direction = "far" if bias > 0 else "near"
        yield Advice(
            f"All distances are about {abs(math.expm1(bias)):.0%} too {direction}",
            "They are only as accurate as their source: check the wheels' radius, camera_height, "
            "or a rig's mounts.",
            f"The published depth is {math.exp(bias):.2f} times the bag's ground truth.",
        )


def _check_skipped_messages(camera: CameraLog) -> Iterator[Advice]:
    if (count := camera.get_diagnostic_value("bad_messages")) > 0:
        yield Advice(
            "Some messages could not be used",
            "Check the driver that sent them; docs/inputs.md has the limits.",
            f"{count:.0f} skipped. The last: {camera.diagnostic_values['last_bad_message']}.",
        )
