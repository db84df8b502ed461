"""Selects a bag's keyframes by distance traveled, with their poses, neighbors and landmarks.

No depth network is involved, so the landmarks are unbiased when they are used to compare models.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dinodepth_ros.core.errors import BadMessageError, DinoDepthError
from dinodepth_ros.core.settings import NO_ODOMETRY
from dinodepth_ros.core.status import NO_PARALLAX, Status
from dinodepth_ros.core.types import Anchors, TrackedFrame
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.bags.topic_selection import (
    read_latched_messages,
    resolve_first_camera_settings,
)
from dinodepth_ros.datasets.decimating_buffer import DecimatingBuffer
from dinodepth_ros.datasets.ground_truth import GroundTruthReader
from dinodepth_ros.datasets.samples import SequenceSample
from dinodepth_ros.depth.parameters import ALIGNMENT
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.geometry.tiling import compute_roll_rad
from dinodepth_ros.inference.two_view.posed_image import (
    CAMERA_FROM_ROTATED,
    MAX_REFERENCE_IMAGES,
    REFERENCE_SPACING_RATIO,
    PosedImage,
)
from dinodepth_ros.models.spec import ModelSpec
from dinodepth_ros.pipeline.pipeline import Pipeline
from dinodepth_ros.ros.decoding.inputs import InputDecoder


def extract_samples(
    path: Path,
    overrides: Mapping[str, Any],
    *,
    use_ground_truth: bool,
    max_samples: int = 1000,
    get_input_size: Callable[[Size], Size] = lambda size_px: size_px,
) -> list[SequenceSample]:
    """Return the frames with ground truth, if requested and present; else the keyframes.

    `overrides` are settings. `get_input_size` maps the rectified size to the samples' size.
    """
    selector, skip_reasons, samples = _KeyframeSelector(max_samples), Counter[str](), []
    with BagReader(path) as bag:
        decoder = InputDecoder(resolve_first_camera_settings(bag, overrides))
        ground_truth = GroundTruthReader(bag, decoder, max_samples) if use_ground_truth else None
        if not ground_truth and decoder.settings.odom_topic == NO_ODOMETRY:
            missing = "neither truth depth nor" if use_ground_truth else "no"
            raise DinoDepthError(f"{path} has {missing} odometry, so no distance is known")
        for frame in _track_frames(bag, decoder):
            if (rectifier := frame.rectifier) is None:
                skip_reasons[f"a calibration ({decoder.calibration_error})"] += 1
                continue
            pinhole, stamp_ns = rectifier.pinhole_model, frame.stamp_ns
            image = PosedImage(frame.rgb, pinhole, rectifier.valid_mask, stamp_ns=stamp_ns)
            if frame.world_from_camera is None:
                selector.end_segment()
            else:
                image = replace(image, world_from_camera=frame.world_from_camera)
            rotation_count = _count_upright_rotations(frame)
            for _ in range(rotation_count):  # the node gives the network upright images too
                image = image.rotate_90_degrees()
            image = image.resize_to(get_input_size(get_image_size(image.rgb)))
            sample = SequenceSample(image)
            if isinstance(landmarks := _compute_metric_landmarks(frame, rotation_count), Status):
                skip_reasons[landmarks.reason] += 1
            else:
                sample = selector.add_sample(replace(sample, landmarks=landmarks))
            if ground_truth:
                selector.pending.clear()
                size_px = image.camera_model.size_px  # the ground truth is not rotated yet
                target = pinhole.resize_to(size_px[::-1] if rotation_count % 2 else size_px)
                depth_m = ground_truth.lookup_depth(stamp_ns, rectifier.camera_model, target)
                if depth_m is not None:
                    depth_m = np.rot90(depth_m, rotation_count).copy()
                    samples.append(replace(sample, ground_truth_m=depth_m))
    if not ground_truth:
        selector.end_segment()
        samples = selector.keyframes.items
    if samples:
        return samples
    if ground_truth and not any("calibration" in reason for reason in skip_reasons):
        raise DinoDepthError(
            f"{path} has no image with the stamp of a message on {ground_truth.topic}"
        )
    if not skip_reasons:
        raise DinoDepthError(f"{path} has no usable image on {decoder.image_topic}")
    reason, count = skip_reasons.most_common(1)[0]
    raise DinoDepthError(f"{path} has no usable frame: {count} waited for {reason}")


def _count_upright_rotations(frame: TrackedFrame) -> int:
    """Return how many 90 degree rotations make the image upright."""
    return round(compute_roll_rad(frame.tiles.up_vector) / (np.pi / 2)) % 4 if frame.tiles else 0


def _compute_metric_landmarks(frame: TrackedFrame, rotation_count: int) -> Anchors | Status:
    if isinstance(estimate := frame.motion_estimate, Status):
        return estimate
    if isinstance(scale := estimate.odometry_scale, Status):
        return scale
    anchors = estimate.triangulated_anchors
    landmarks = anchors[np.isfinite(anchors.variance)].scale_ranges(scale.meters_per_unit)
    if (
        len(landmarks.select_precise()) < ALIGNMENT.min_anchor_count
        or frame.world_from_camera is None
    ):
        return NO_PARALLAX
    for _ in range(rotation_count):
        landmarks = replace(landmarks, rays=landmarks.rays @ CAMERA_FROM_ROTATED[:3, :3])
    return landmarks


class _KeyframeSelector:
    """Selects keyframes by baseline, and assigns each a previous and a next reference image."""

    def __init__(self, max_samples: int) -> None:
        self.keyframes = DecimatingBuffer[SequenceSample](max_samples)
        # The keyframes that lack a next_image, with their median landmark range in meters.
        self.pending = deque[tuple[SequenceSample, float]]()
        self._recent = deque[PosedImage](maxlen=MAX_REFERENCE_IMAGES)  # newest first

    def add_sample(self, sample: SequenceSample) -> SequenceSample:
        """Return `sample` with its `previous_image`."""
        image, recent = sample.target_image, self._recent
        range_m = 1 / compute_median(sample.landmarks.select_precise().inverse_range)
        if recent and image.stamp_ns < recent[0].stamp_ns:
            self.end_segment()
        sample = replace(sample, previous_image=image.select_reference_image(recent, range_m))
        if not recent or image.compute_baseline_m(recent[0]) >= REFERENCE_SPACING_RATIO * range_m:
            recent.appendleft(image)
            while self.pending:
                oldest, oldest_range_m = self.pending[0]
                next_image = oldest.target_image.select_reference_image([image], oldest_range_m)
                if not next_image and len(self.pending) < MAX_REFERENCE_IMAGES:
                    break
                self._finalize_oldest(next_image)
            self.pending.append((sample, range_m))
        return sample

    def end_segment(self) -> None:
        """Finalize the pending keyframes, so that no pair spans a discontinuity of the pose."""
        self._recent.clear()
        while self.pending:
            self._finalize_oldest(None)

    def _finalize_oldest(self, next_image: PosedImage | None) -> None:
        sample = replace(self.pending.popleft()[0], next_image=next_image)
        if sample.neighbors:
            self.keyframes.add_item(sample)


def _track_frames(bag: BagReader, decoder: InputDecoder) -> Iterator[TrackedFrame]:
    """Yield every frame once its motion is known."""
    pipeline = Pipeline(decoder.settings, ModelSpec())

    def track_ready_frames() -> Iterator[TrackedFrame]:
        while frames := pipeline.pop_frames():
            yield from pipeline.process_frames(frames).frames

    messages = bag.read_timestamped_messages(decoder.topic_decoders)
    label, total = f"Reading {bag.path.name}", bag.get_message_count(decoder.image_topic)
    with tqdm(desc=label, total=total, unit="frame", leave=False, disable=None) as progress:
        for arrival in chain(read_latched_messages(bag, decoder), messages):
            progress.update(arrival[0] == decoder.image_topic)
            with suppress(BadMessageError):
                for event in decoder.decode_message(*arrival):
                    pipeline.add_event(event)
            yield from track_ready_frames()
    pipeline.synchronizer.flush()
    yield from track_ready_frames()
