"""The sample types of training and evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

from dinodepth_ros.core.types import NO_ANCHORS, Anchors
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.inference.two_view.posed_image import PosedImage


@dataclass(frozen=True)
class LabeledImage:
    image: Array  # (H, W, 3) RGB
    depth_m: Array  # any resolution over the same field of view; 0 unknown, +Inf sky
    camera_model: CameraModel  # a pinhole
    ground_plane: Array | None = None  # (3,) in 1/m: ground points p satisfy ground_plane @ p = 1


@dataclass(frozen=True)
class LazyImageDataset(Sequence[LabeledImage]):
    """Loads samples on access. It holds no open file, so it can be pickled or forked."""

    load_sample: Callable[[Any], LabeledImage]
    keys: Sequence[Any]

    def __len__(self) -> int:
        return len(self.keys)

    @overload
    def __getitem__(self, index: int) -> LabeledImage: ...

    @overload
    def __getitem__(self, index: slice) -> "LazyImageDataset": ...

    def __getitem__(self, index: int | slice) -> "LabeledImage | LazyImageDataset":
        if isinstance(index, slice):
            return LazyImageDataset(self.load_sample, self.keys[index])
        return self.load_sample(self.keys[index])


@dataclass(frozen=True)
class SequenceSample:
    """One frame of a recording, with its neighbor frames and triangulated landmarks."""

    target_image: PosedImage
    previous_image: PosedImage | None = None  # or the other camera's, of a stereo pair
    next_image: PosedImage | None = None
    landmarks: Anchors = NO_ANCHORS  # in meters
    ground_truth_m: Array | None = None  # aligned with target_image; 0 unknown

    @property
    def neighbors(self) -> list[PosedImage]:
        return [image for image in (self.previous_image, self.next_image) if image]

    def flip_horizontally(self) -> "SequenceSample":
        previous_image = self.previous_image and self.previous_image.flip_horizontally()
        next_image = self.next_image and self.next_image.flip_horizontally()
        landmarks = replace(self.landmarks, rays=self.landmarks.rays * (-1, 1, 1))
        target_image = self.target_image.flip_horizontally()
        return SequenceSample(target_image, previous_image, next_image, landmarks)
