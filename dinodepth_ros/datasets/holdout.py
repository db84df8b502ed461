"""Holds out contiguous segments for validation, because consecutive frames are correlated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dinodepth_ros.datasets.samples import SequenceSample

HOLDOUT_PERIOD, MAX_SEGMENT_LENGTH = 6, 40  # in segments; in frames
MAX_VALIDATION_SAMPLES = 60

Item = TypeVar("Item")


def compute_holdout_ranges(frame_count: int) -> list[range]:
    """Return the frame indices of every HOLDOUT_PERIOD-th segment."""
    if frame_count < HOLDOUT_PERIOD:
        return []
    segment_count = HOLDOUT_PERIOD * math.ceil(frame_count / (HOLDOUT_PERIOD * MAX_SEGMENT_LENGTH))
    edges = np.arange(segment_count + 1) * frame_count // segment_count
    return [range(*edges[i - 1 : i + 1]) for i in range(HOLDOUT_PERIOD, len(edges), HOLDOUT_PERIOD)]


@dataclass(frozen=True)
class HoldoutIntervals:
    intervals_ns: list[tuple[int, int]]

    @classmethod
    def from_samples(cls, samples: Sequence[SequenceSample]) -> "HoldoutIntervals":
        intervals_ns = []
        for segment in compute_holdout_ranges(len(samples)):
            stamps_ns = [samples[index].target_image.stamp_ns for index in segment]
            clock_resets = np.flatnonzero(np.diff(stamps_ns) < 0) + 1
            intervals_ns += [(int(s[0]), int(s[-1])) for s in np.split(stamps_ns, clock_resets)]
        return cls(intervals_ns)

    def contains_stamp(self, stamp_ns: int) -> bool:
        return any(first <= stamp_ns <= last for first, last in self.intervals_ns)

    def select_validation_samples(self, samples: Sequence[SequenceSample]) -> list[SequenceSample]:
        return [sample for sample in samples if self.contains_stamp(sample.target_image.stamp_ns)]

    def select_training_samples(self, samples: Sequence[SequenceSample]) -> list[SequenceSample]:
        """Exclude each sample whose target image or neighbor is held out."""
        return [
            sample
            for sample in samples
            if not any(
                self.contains_stamp(image.stamp_ns)
                for image in (sample.target_image, *sample.neighbors)
            )
        ]


def subsample_sequence(items: Sequence[Item], max_count: int) -> list[Item]:
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
