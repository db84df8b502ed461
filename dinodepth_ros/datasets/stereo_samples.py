"""Extracts synchronized stereo pairs from a bag."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dinodepth_ros.core.errors import BadMessageError, DinoDepthError
from dinodepth_ros.core.settings import NO_ODOMETRY
from dinodepth_ros.core.types import Frame, Transform
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.bags.topic_selection import (
    read_latched_messages,
    resolve_first_camera_settings,
    select_camera_overrides,
)
from dinodepth_ros.datasets.decimating_buffer import DecimatingBuffer
from dinodepth_ros.datasets.samples import SequenceSample
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.geometry.rectification import Rectifier
from dinodepth_ros.geometry.se3 import compute_rotation_angles, invert_pose
from dinodepth_ros.geometry.transform_buffer import TransformBuffer
from dinodepth_ros.inference.two_view.posed_image import PosedImage
from dinodepth_ros.ros.decoding.inputs import InputDecoder, require_distinct_calibrations

MAX_STAMP_OFFSET_NS = 5_000_000
MIN_BASELINE_M, MAX_ROTATION_RAD = 0.005, 0.6
MIN_MEAN_CHANGE = 3.0  # gray levels since the last selected pair: a stationary robot gives one pair
QUEUE_SIZE = 11  # frames per camera


def extract_stereo_samples(
    path: Path,
    image_topics: list[str],
    overrides: Mapping[str, Any],
    *,
    max_samples: int,
    get_input_size: Callable[[Size], Size],
) -> list[SequenceSample]:
    overrides = {**overrides, "odom_topic": NO_ODOMETRY, "range_topic": ""}
    matcher = _StereoMatcher(max_samples, get_input_size)
    with BagReader(path) as bag:
        per_camera = (select_camera_overrides(overrides, image_topics, index) for index in (0, 1))
        decoders = [InputDecoder(resolve_first_camera_settings(bag, item)) for item in per_camera]
        require_distinct_calibrations(overrides.get("calibration_file", ""), decoders)
        first, second = decoders
        messages = bag.read_timestamped_messages(first.topic_decoders | second.topic_decoders)
        for topic, *arrival in chain(read_latched_messages(bag, *decoders), messages):
            camera_index = int(topic not in first.topic_decoders)
            with suppress(BadMessageError):
                for event in decoders[camera_index].decode_message(topic, *arrival):
                    if isinstance(event, Transform):
                        link = event.parent_frame, event.child_frame, event.parent_from_child
                        matcher.transforms.add_transform(*link, event.stamp_ns)
                    elif isinstance(event, Frame) and event.camera_model:
                        matcher.add_frame(camera_index, event)
    if not matcher.samples.items:
        reason = first.calibration_error or second.calibration_error or matcher.failure_reason
        raise DinoDepthError(f"{path} has no stereo pair: {reason}")
    return matcher.samples.items


class _StereoMatcher:
    """Pairs two cameras' frames by stamp, and skips pairs that repeat the previous one."""

    def __init__(self, max_samples: int, get_input_size: Callable[[Size], Size]) -> None:
        self.transforms = TransformBuffer()
        self.samples = DecimatingBuffer[SequenceSample](max_samples)
        self.failure_reason = f"no two images are stamped within {MAX_STAMP_OFFSET_NS / 1e6:.0f} ms"
        self._get_input_size = get_input_size
        self._queues = [deque[Frame](maxlen=QUEUE_SIZE) for _ in range(2)]
        self._rectifiers: dict[int, Rectifier] = {}
        self._last_thumbnail = np.array(np.inf)

    def add_frame(self, camera_index: int, frame: Frame) -> None:
        self._queues[camera_index].append(frame)
        for other in self._queues[1 - camera_index]:
            if abs(other.stamp_ns - frame.stamp_ns) <= MAX_STAMP_OFFSET_NS:
                self._add_pair(*((other, frame) if camera_index else (frame, other)))

    def _add_pair(self, first: Frame, second: Frame) -> None:
        frame_ids = first.optical_frame, second.optical_frame
        pose = self.transforms.lookup_transform(*frame_ids, first.stamp_ns)
        if pose is None or np.linalg.norm(pose[:3, 3]) < MIN_BASELINE_M:
            one, other = first.pair_from_camera, second.pair_from_camera
            pose = None if one is None or other is None else invert_pose(one) @ other
        if pose is None or np.linalg.norm(pose[:3, 3]) < MIN_BASELINE_M:
            self.failure_reason = "neither TF nor CameraInfo's P gives the two cameras a baseline"
        elif compute_rotation_angles(pose[None, :3, :3])[0] > MAX_ROTATION_RAD:
            self.failure_reason = f"the cameras' orientations differ by over {MAX_ROTATION_RAD} rad"
        else:
            assert first.camera_model is not None
            size_px = self._get_input_size(first.camera_model.size_px)
            image = self._rectify_frame(0, first, size_px)
            thumbnail = image.resize_to((64, 48)).gray.astype(float)
            if np.abs(thumbnail - self._last_thumbnail).mean() > MIN_MEAN_CHANGE:
                reference = replace(self._rectify_frame(1, second, size_px), world_from_camera=pose)
                self.samples.add_item(SequenceSample(image, reference))
                self._last_thumbnail = thumbnail

    def _rectify_frame(self, camera_index: int, frame: Frame, size_px: Size) -> PosedImage:
        assert frame.camera_model is not None
        rectifier = self._rectifiers.get(camera_index)
        if rectifier is None or not rectifier.camera_model.is_close(frame.camera_model):
            rectifier = Rectifier(frame.camera_model, 4 * size_px[0] * size_px[1], frame.valid_mask)
            self._rectifiers[camera_index] = rectifier
        rgb, pinhole = rectifier.rectify_image(frame.image), rectifier.pinhole_model
        image = PosedImage(rgb, pinhole, rectifier.valid_mask, stamp_ns=frame.stamp_ns)
        return image.resize_to(size_px)
