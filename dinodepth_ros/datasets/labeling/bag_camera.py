"""Matches a depth sensor's messages in a bag with camera images and poses, by stamp.

Sensor messages, images and poses each have their own iterator, so memory use depends neither on
the bag's length nor on a topic's latency.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from dinodepth_ros.core.errors import BadMessageError, DinoDepthError
from dinodepth_ros.core.settings import NO_ODOMETRY, Settings
from dinodepth_ros.core.status import Status
from dinodepth_ros.core.types import Frame, OdometrySample, Transform
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.bags.topic_selection import read_latched_messages
from dinodepth_ros.datasets.labeling.labels import MIN_LABEL_COUNT, DepthLabels
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.rectification import (
    Rectifier,
    get_image_size,
    limit_image_size,
    resize_image,
)
from dinodepth_ros.geometry.se3 import IDENTITY, compute_motion_norms, invert_pose, to_vector
from dinodepth_ros.pipeline.transforms import RobotTransforms
from dinodepth_ros.ros.decoding.inputs import InputDecoder
from dinodepth_ros.ros.decoding.stamps import get_header_stamp_ns

MAX_STAMP_GAP_NS = 60_000_000  # from a sensor message to its image; limits object motion
MAX_ARRIVAL_GAP_NS = 2 * 10**9  # between messages with the same stamp
MAX_UNCOMPENSATED_MOTION_PX = 1.0
SPACING_RAD = 0.25  # the rotation between labeled images
SPACING_NS = 10**9  # the time between them, without odometry

logger = logging.getLogger(__name__)


class CameraFrame(NamedTuple):
    frame: Frame
    rectifier: Rectifier


class _EncodedImage(NamedTuple):
    stamp_ns: int
    arrival_ns: int
    message: Any


class BagCamera:
    """The methods raise BadMessageError if the current sensor message is unusable."""

    def __init__(self, bag: BagReader, settings: Settings) -> None:
        self.bag, self.settings = bag, settings
        self.has_odometry = settings.odom_topic != NO_ODOMETRY
        self._decoder, self._transforms = InputDecoder(settings), RobotTransforms(settings)
        self._pose_messages = bag.read_timestamped_messages({"/tf", settings.odom_topic})
        self._sensor_arrival_ns = self._pose_arrival_ns = 0
        self._images = self._read_images()
        self._nearest_images: deque[_EncodedImage] = deque(maxlen=2)
        self._rectifier: Rectifier | None = None
        for latched in read_latched_messages(bag, self._decoder):
            self._add_message(*latched)
        self.first_frame = self._read_first_frame()

    def advance_to_time(self, arrival_ns: int) -> None:
        """Buffer the poses for the sensor message that arrived at `arrival_ns`."""
        self._sensor_arrival_ns, end_ns = arrival_ns, arrival_ns + MAX_ARRIVAL_GAP_NS
        while self._pose_arrival_ns < end_ns and (item := next(self._pose_messages, None)):
            self._pose_arrival_ns = item[2]
            self._add_message(*item)

    def lookup_odometry(self, stamp_ns: int) -> Pose:
        pose = self._transforms.lookup_odometry(stamp_ns) if self.has_odometry else IDENTITY
        if isinstance(pose, Status):
            raise BadMessageError("there is no odometry at the sensor's or the image's stamp")
        return pose

    def find_nearest_frame(self, stamp_ns: int, spread_s: float = 0) -> CameraFrame:
        """Return the frame for measurements that were taken within `spread_s` of `stamp_ns`."""
        images = self._nearest_images
        while len(images) < 2 or self._is_before(images[-1], stamp_ns):
            if (image := next(self._images, None)) is None:
                break
            images.append(image)
        nearest = min(images, key=lambda image: abs(image.stamp_ns - stamp_ns))
        gap_ns = abs(nearest.stamp_ns - stamp_ns)
        arrival_gap_ns = abs(nearest.arrival_ns - self._sensor_arrival_ns)
        if gap_ns > MAX_STAMP_GAP_NS or arrival_gap_ns > MAX_ARRIVAL_GAP_NS:
            raise BadMessageError(
                f"no image is stamped within {MAX_STAMP_GAP_NS // 10**6} ms of the sensor "
                "message: synchronize the sensors' clocks"
            )
        frame = self._decode_image(nearest)
        if not self.has_odometry and (gap_s := gap_ns / 1e9 + spread_s):
            motion_rad = self._estimate_flow_rad_per_s() * gap_s
            if motion_rad * frame.rectifier.pinhole_model.focal_px[0] > MAX_UNCOMPENSATED_MOTION_PX:
                raise BadMessageError(
                    "the camera moves between the sensor message and the image: record odometry"
                )
        return frame

    def lookup_optical_transform(self, frame_id: str | None, stamp_ns: int, frame: Frame) -> Pose:
        """Map `frame_id` (None: the camera) at `stamp_ns` to the optical frame of `frame`."""
        transforms, image_ns = self._transforms, frame.stamp_ns
        has_base = self.has_odometry or self.settings.mount or self.settings.base_frame
        if not has_base and transforms.lookup_base_transform(frame.optical_frame, image_ns) is None:
            transforms.configure(replace(self.settings, base_frame=frame.optical_frame))  # handheld
        optical_frame = transforms.resolve_optical_frame(frame.optical_frame, image_ns)
        if (base_from_camera := transforms.lookup_extrinsics(optical_frame, image_ns)) is None:
            status = transforms.diagnose_missing_extrinsics(optical_frame, image_ns)
            raise BadMessageError(f"it needs {status.reason}")
        if frame_id is None:
            base_from_sensor = transforms.lookup_extrinsics(optical_frame, stamp_ns)
        else:
            base_from_sensor = transforms.lookup_base_transform(frame_id, stamp_ns)
        if base_from_sensor is None:
            raise BadMessageError(f"it needs TF from {transforms.base_frame} to {frame_id!r}")
        odom_from_camera = self.lookup_odometry(image_ns) @ base_from_camera
        odom_from_sensor = self.lookup_odometry(stamp_ns) @ base_from_sensor
        return np.asarray(invert_pose(odom_from_camera) @ odom_from_sensor)

    def _is_before(self, image: _EncodedImage, stamp_ns: int) -> bool:
        """Compare stamps, unless the arrival times indicate an invalid stamp or a clock reset."""
        arrival_gap_ns = image.arrival_ns - self._sensor_arrival_ns
        if abs(arrival_gap_ns) >= MAX_ARRIVAL_GAP_NS:
            return arrival_gap_ns < 0
        return not stamp_ns <= image.stamp_ns < stamp_ns + 3 * MAX_ARRIVAL_GAP_NS

    def _estimate_flow_rad_per_s(self) -> float:
        """Return the 90th percentile of the nearest images' optical flow (Farnebäck, 2003)."""
        (first, rectifier), (last, _) = (
            self._decode_image(self._nearest_images[i]) for i in (0, -1)
        )
        if (period_s := (last.stamp_ns - first.stamp_ns) / 1e9) <= 0:
            return math.inf
        size_px = limit_image_size(get_image_size(first.image), 320 * 240)
        before, after = (
            cv2.cvtColor(resize_image(frame.image, size_px), cv2.COLOR_RGB2GRAY)
            for frame in (first, last)
        )
        flow_px: Array = np.zeros((*before.shape, 2), np.float32)
        flow_px = cv2.calcOpticalFlowFarneback(before, after, flow_px, 0.5, 4, 15, 3, 5, 1.1, 0)
        motion_px = np.quantile(np.linalg.norm(flow_px, axis=2), 0.9)
        return float(motion_px / rectifier.pinhole_model.resize_to(size_px).focal_px[0] / period_s)

    def _read_first_frame(self) -> CameraFrame:
        cause = "it has no readable message"
        for image in self._images:
            self._nearest_images.append(image)
            try:
                return self._decode_image(image)
            except BadMessageError as error:
                cause = str(error)
        raise DinoDepthError(f"{self._decoder.image_topic} has no usable image: {cause}")

    def _decode_image(self, image: _EncodedImage) -> CameraFrame:
        decoder = self._decoder
        (frame,) = decoder.decode_message(decoder.image_topic, image.message, image.arrival_ns)
        assert isinstance(frame, Frame)
        if (camera_model := frame.camera_model) is None:
            raise BadMessageError(decoder.calibration_error)
        self._transforms.add_event(frame)
        if self._rectifier is None or self._rectifier.camera_model != camera_model:
            self._rectifier = Rectifier(camera_model, self.settings.depth_pixels, frame.valid_mask)
        return CameraFrame(frame, self._rectifier)

    def _read_images(self) -> Iterator[_EncodedImage]:
        decoder, offset_ns = self._decoder, round(self.settings.time_offset * 1e9)
        topics = {decoder.image_topic, decoder.info_topic} & decoder.topic_decoders.keys()
        for topic, message, arrival_ns in self.bag.read_timestamped_messages(topics):
            if topic == decoder.image_topic:
                stamp_ns = (get_header_stamp_ns(message.header) or arrival_ns) + offset_ns
                yield _EncodedImage(stamp_ns, arrival_ns, message)
            else:
                self._add_message(topic, message, arrival_ns)

    def _add_message(self, topic: str, message: Any, arrival_ns: int) -> None:
        with suppress(BadMessageError):
            for event in self._decoder.decode_message(topic, message, arrival_ns):
                if isinstance(event, OdometrySample | Transform):
                    self._transforms.add_event(event)


def label_sensor_messages(
    camera: BagCamera,
    topic: str,
    label_message: Callable[[Any, int], tuple[CameraFrame, DepthLabels]],
    spacing_m: float,
    offset_s: float = 0,
) -> Iterator[LabeledImage]:
    """Call `label_message(message, stamp_ns)` after each `spacing_m` or SPACING_RAD of motion.

    `offset_s` is added to the stamps. A message that raises BadMessageError is skipped.
    """
    errors: Counter[str] = Counter()
    min_range_m, max_range_m = camera.settings.min_range, camera.settings.max_range
    last_pose, last_stamp_ns, last_image_ns = None, 0, -1
    for _, message, arrival_ns in camera.bag.read_timestamped_messages({topic}):
        stamp_ns = (get_header_stamp_ns(message.header) or arrival_ns) + round(offset_s * 1e9)
        try:
            camera.advance_to_time(arrival_ns)
            pose = camera.lookup_odometry(stamp_ns)
            if last_pose is not None:
                distance_m, angle_rad = compute_motion_norms(
                    to_vector(invert_pose(last_pose) @ pose)
                )
                is_due = not camera.has_odometry and abs(stamp_ns - last_stamp_ns) >= SPACING_NS
                if distance_m < spacing_m and angle_rad < SPACING_RAD and not is_due:
                    continue
            (frame, rectifier), (depth_m, valid_mask) = label_message(message, stamp_ns)
            valid_mask = valid_mask & (depth_m >= min_range_m) & (depth_m <= max_range_m)
            if valid_mask.sum() < MIN_LABEL_COUNT:
                raise BadMessageError(
                    "too few points are in the camera's view and within min_range and "
                    "max_range: check the sensor's TF and unit"
                )
        except BadMessageError as error:
            errors[str(error)] += 1
            continue
        if frame.stamp_ns != last_image_ns:
            last_pose, last_stamp_ns, last_image_ns = pose, stamp_ns, frame.stamp_ns
            image = rectifier.rectify_image(frame.image)
            yield DepthLabels(depth_m, valid_mask).to_labeled_image(image, rectifier)
    if last_pose is None:
        cause = errors.most_common(1)[0][0] if errors else "it has no readable message"
        raise DinoDepthError(f"{topic} in {camera.bag.path} gives no labels: {cause}")
    for cause, count in errors.most_common(3):
        logger.warning("Skipped %d messages on %s: %s", count, topic, cause)
