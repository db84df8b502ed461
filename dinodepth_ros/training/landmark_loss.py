"""Sparse supervision from triangulated landmarks: a scale for each image, and a robust loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dinodepth_ros.datasets.samples import SequenceSample
from dinodepth_ros.training.photometric_loss import sample_maps, to_tensor

NETWORK_RELATIVE_SIGMA = 0.05  # a landmark's weight saturates below this sigma
ROBUST_LOG_SCALE, MIN_EDGE_LOG_RATIO = 0.15, 0.12


@dataclass(frozen=True)
class LandmarkBatch:
    """The methods take predicted log inverse depth, as (B, h, w)."""

    coordinates: Tensor  # (B, 1, N, 2) in [-1, 1]
    log_inverse_depth: Tensor  # (B, N) in 1/m
    weight: Tensor  # (B, N); 0 for padding

    @classmethod
    def from_samples(
        cls, samples: Sequence[SequenceSample], device: torch.device
    ) -> "LandmarkBatch":
        table = np.zeros((len(samples), max(len(sample.landmarks) for sample in samples), 4))
        for rows, sample in zip(table, samples, strict=True):
            landmarks = sample.landmarks.select_precise(0.15)
            camera = sample.target_image.camera_model.resize_to((2, 2))
            pixels, in_image = camera.project_points(landmarks.rays)
            network_variance = (NETWORK_RELATIVE_SIGMA * landmarks.inverse_range) ** 2
            weight = in_image / (1 + landmarks.variance / network_variance)
            log_inverse_depth = np.log(landmarks.inverse_range / landmarks.rays[:, 2])
            rows[: len(landmarks)] = np.column_stack([pixels - 0.5, log_inverse_depth, weight])
        values = to_tensor(table, device)
        return cls(values[:, None, :, :2], values[..., 2], values[..., 3])

    def compute_log_error(self, prediction: Tensor) -> Tensor:
        """The error is positive where the landmark is nearer than the prediction."""
        return self.log_inverse_depth - self._sample_at_landmarks(prediction)

    def compute_edge_mask(self, prediction: Tensor) -> Tensor:
        """Mark the landmarks on depth discontinuities, where their depth is ambiguous."""
        maximum, negated_minimum = (functional.max_pool2d(s * prediction, 5, 1, 2) for s in (1, -1))
        return self._sample_at_landmarks(maximum + negated_minimum) > MIN_EDGE_LOG_RATIO

    def to_metric_scale(self, prediction: Tensor) -> Tensor:
        """Align each image's scale to its landmarks, with Cauchy weights about the median."""
        error = self.compute_log_error(prediction)
        median = error.detach().masked_fill(self.weight == 0, torch.nan).nanmedian(1, True).values
        deviation = (error.detach() - median.nan_to_num()) / ROBUST_LOG_SCALE
        weight = self.weight / (1 + deviation**2)
        log_scale = (weight * error).sum(1) / weight.sum(1).clamp(min=1e-6)
        return prediction + log_scale[:, None, None]

    def compute_loss(self, prediction: Tensor, is_inlier: Tensor) -> Tensor:
        """The loss is L1 for small errors, and logarithmic for large ones."""
        error = self.compute_log_error(prediction).abs()
        loss, weight = (
            ROBUST_LOG_SCALE * (error / ROBUST_LOG_SCALE).log1p(),
            self.weight * is_inlier,
        )
        return (loss * weight).sum() / weight.sum().clamp(min=1)

    def _sample_at_landmarks(self, maps: Tensor) -> Tensor:  # (B, h, w) -> (B, N)
        return sample_maps(maps[:, None], self.coordinates)[:, 0, 0]
