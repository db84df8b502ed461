"""Dispatches each input topic's messages to its decoder."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dinodepth_ros.core.calibration import Calibration, read_calibration, read_mask, validate_mask
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import CAMERA_PLACEHOLDER, NO_MASK, NO_ODOMETRY, Settings
from dinodepth_ros.core.types import Frame, OdometrySample, RangeScan, Transform, normalize_frame_id
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.ros import topics
from dinodepth_ros.ros.decoding.images import ImageDecoder
from dinodepth_ros.ros.decoding.poses import decode_odometry, decode_transforms
from dinodepth_ros.ros.decoding.ranges import decode_range_scan
from dinodepth_ros.ros.decoding.stamps import StampResolver

InputEvent = Frame | OdometrySample | RangeScan | Transform
_Decoder = Callable[[Any], Iterable[InputEvent]]
UNNAMED_CAMERA_FRAME = "camera_optical_frame"


def decode_camera_info(message: Any) -> Calibration:
    k, d, p, r = (
        list(map(float, getattr(message, name if hasattr(message, name) else name.upper())))
        for name in "kdpr"  # uppercase in ROS 1
    )
    size_px, binning = (message.width, message.height), (message.binning_x, message.binning_y)
    roi = message.roi
    roi_px = (roi.x_offset, roi.y_offset, roi.width, roi.height)
    return Calibration(size_px, k, message.distortion_model, d, p, roi_px, binning, r)


class InputDecoder:
    """Decodes one camera's input topics, and attaches the latest calibration to each image."""

    def __init__(self, settings: Settings, camera_index: int = 0) -> None:
        """`settings` are for a single camera, as from `Settings.select_camera`."""
        self.settings = settings  # may be replaced by settings with the same topics
        (self.image_topic,) = settings.image_topics
        self.info_topic = topics.get_camera_info_topic(self.image_topic)
        self.calibration: Calibration | None = None
        self.calibration_error = ""  # why the last frame had no camera model
        self._is_rectified = topics.is_rectified_topic(self.image_topic)
        self._camera_index, self._info_frame = camera_index, ""
        self._images, self._stamps = ImageDecoder(settings.depth_pixels), StampResolver()
        self._valid_mask = next((read_mask(f) for f in settings.mask_files if f != NO_MASK), None)
        # By topic: its possible message types, the most likely first, and its decoder.
        self.topic_decoders: dict[str, tuple[Sequence[str], _Decoder]] = {}
        decoders = self.topic_decoders
        decoders[self.image_topic] = topics.get_image_types(self.image_topic), self._decode_image
        if settings.calibration_file:
            self.calibration = read_calibration(settings.calibration_file, self.image_topic)
        else:
            decoders[self.info_topic] = [topics.CAMERA_INFO_TYPE], self._update_calibration
        if settings.odom_topic != NO_ODOMETRY:
            decoders[settings.odom_topic] = [topics.ODOMETRY_TYPE], self._decode_odometry
        if settings.range_topic:
            decoders[settings.range_topic] = topics.RANGE_TYPES, self._decode_ranges
        decoders["/tf"] = [topics.TF_TYPE], self._decode_tf
        decoders["/tf_static"] = [topics.TF_TYPE], partial(decode_transforms, static=True)

    @property
    def warnings(self) -> list[str]:
        unstamped = sorted(self._stamps.unstamped_topics)
        return [f"{topic} has zero stamps, so arrival times are used" for topic in unstamped]

    def decode_message(self, topic: str, message: Any, arrival_ns: int) -> Iterable[InputEvent]:
        """The iterator may raise BadMessageError after yielding some events."""
        self._stamps.arrival_ns = arrival_ns
        return self.topic_decoders[topic][1](message)

    def _decode_odometry(self, message: Any) -> list[InputEvent]:
        stamp_ns = self._stamps.resolve_stamp_ns(self.settings.odom_topic, message.header)
        return [decode_odometry(message, stamp_ns)]

    def _decode_tf(self, message: Any) -> Iterator[InputEvent]:
        """An unstamped transform is static, unless its parent is the odometry frame."""
        for item in decode_transforms(message):
            needs_stamp = item.stamp_ns is None and self.settings.is_odom_frame(item.parent_frame)
            yield replace(item, stamp_ns=self._stamps.arrival_ns) if needs_stamp else item

    def _decode_ranges(self, message: Any) -> list[InputEvent]:
        stamp_ns = self._stamps.resolve_stamp_ns(self.settings.range_topic, message.header)
        return [decode_range_scan(message, stamp_ns)]

    def _update_calibration(self, message: Any) -> list[InputEvent]:
        new, old = decode_camera_info(message), self.calibration
        # An uncalibrated driver may share the topic with a node that publishes the calibration.
        if not (new.is_uncalibrated and old and new.size_px in (old.size_px, (0, 0))):
            self.calibration, self._info_frame = new, normalize_frame_id(message.header.frame_id)
        return []

    def _decode_image(self, message: Any) -> list[InputEvent]:
        header, offset_s = message.header, self.settings.time_offset
        stamp_ns = self._stamps.resolve_stamp_ns(self.image_topic, header, offset_s)
        image, size_px = self._images.decode_image(message)
        try:
            camera_model = self._create_camera_model(size_px).resize_to(get_image_size(image))
            self.calibration_error = ""
        except DinoDepthError as error:
            camera_model, self.calibration_error = None, str(error)
        pair_pose = None
        if self.calibration:
            pair_pose = self.calibration.compute_pair_from_camera(rectified=self._is_rectified)
        frame_id = normalize_frame_id(header.frame_id) or self._info_frame or UNNAMED_CAMERA_FRAME
        camera_fields = self._info_frame, self._camera_index, self._valid_mask, pair_pose
        return [Frame(stamp_ns, frame_id, image, camera_model, *camera_fields)]

    def _create_camera_model(self, size_px: Size) -> CameraModel:
        if self.calibration is None:
            raise DinoDepthError(
                f"there is no CameraInfo on {self.info_topic}: publish it, or set calibration_file"
            )
        if self._valid_mask is not None:
            validate_mask(self._valid_mask, size_px)
        return self.calibration.create_camera_model(size_px, rectified=self._is_rectified)


def require_distinct_calibrations(calibration_file: str, decoders: Sequence[InputDecoder]) -> None:
    is_shared = calibration_file and CAMERA_PLACEHOLDER not in calibration_file
    if is_shared and len({repr(decoder.calibration) for decoder in decoders}) < len(decoders):
        raise DinoDepthError(
            f"{calibration_file} does not hold a calibration for each camera: use a Kalibr chain, "
            f"or put {CAMERA_PLACEHOLDER} in calibration_file as a placeholder for the camera name"
        )
