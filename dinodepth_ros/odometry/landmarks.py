"""A recursive inverse range filter for each track, in the current camera frame and in map units."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size, sample_bilinear
from dinodepth_ros.geometry.robust import compute_median, compute_weighted_median
from dinodepth_ros.geometry.se3 import invert_pose
from dinodepth_ros.odometry.parameters import LANDMARK, SCALE_DRIFT, TRACKER


@dataclass(frozen=True)
class Landmarks:
    pixels: Array  # (N, 2)
    stationary_pixels: Array  # (N, 2) when odometry last moved
    stationary_duration_s: Array  # (N,) tracked since then
    rays: Array  # (N, 3) unit bearing vectors
    inverse_range: Array  # (N,) filtered
    variance: Array  # (N,) from parallax alone; infinite without any
    window_inverse_range: Array  # (N,) the last triangulation, which assumes a static point
    window_variance: Array  # (N,)
    prior_inverse_range: Array  # (N,) from the depth network
    dynamic_probability: Array  # (N,)
    track_length: Array  # (N,) in frames
    has_moved: Array  # (N,) seen to start moving, and so dynamic for the rest of its track

    @classmethod
    def from_priors(cls, pixels: Array, rays: Array, prior: Array) -> "Landmarks":
        zeros, unknown = np.zeros(len(rays)), np.full(len(rays), np.inf)
        ranges = prior, unknown, prior, unknown, prior
        return cls(pixels, pixels, zeros, rays, *ranges, zeros, zeros, zeros > 0)

    def __len__(self) -> int:
        return len(self.rays)

    def __getitem__(self, index: Array) -> "Landmarks":
        return Landmarks(*(getattr(self, name)[index] for name in self.__match_args__))

    def __add__(self, other: "Landmarks") -> "Landmarks":
        pairs = ((getattr(self, name), getattr(other, name)) for name in self.__match_args__)
        return Landmarks(*map(np.concatenate, pairs))

    @cached_property
    def relative_sigma(self) -> Array:
        """Relative to the prior, so that an overestimated inverse range is not favored."""
        return np.asarray(np.sqrt(self.variance) / self.prior_inverse_range)

    @property
    def is_static(self) -> Array:
        return self.dynamic_probability < LANDMARK.dynamic_threshold

    @property
    def is_dynamic(self) -> Array:
        """A probability that equals the threshold is neither static nor dynamic."""
        return self.dynamic_probability > LANDMARK.dynamic_threshold

    @cached_property
    def is_triangulated(self) -> Array:
        return np.asarray((self.relative_sigma < LANDMARK.max_triangulated_sigma) & self.is_static)

    @cached_property
    def scale_weight(self) -> Array:
        """Each landmark's weight in maintaining the map unit between frames."""
        sigma = np.minimum(self.relative_sigma, LANDMARK.prior_sigma)
        age = (self.track_length + LANDMARK.track_length_offset) / LANDMARK.mature_track_length
        weight = np.minimum(age, 1) * (LANDMARK.max_static_weight - self.dynamic_probability)
        return np.asarray(weight / (sigma**2 + LANDMARK.min_sigma**2))

    def estimate_scale_factor(self, inverse_range: Array) -> float:
        """Return the robust mean factor that converts `inverse_range` to map units."""
        limit = LANDMARK.min_inverse_range_ratio * self.prior_inverse_range
        log_ratio = np.log(np.maximum(self.inverse_range, limit) / np.maximum(inverse_range, limit))
        deviation = log_ratio - compute_weighted_median(log_ratio, self.scale_weight)
        weight = self.scale_weight / (1 + (deviation / LANDMARK.scale_kernel_log_ratio) ** 4)
        return float(np.exp(weight @ log_ratio / weight.sum()))

    def propagate_landmarks(self, previous_from_camera: Pose) -> "Landmarks":
        """The filter's prediction step. It leaves `pixels` unchanged."""
        pose, prior = invert_pose(previous_from_camera), self.prior_inverse_range
        rotated, translation = self.rays @ pose[:3, :3].T, pose[:3, 3]
        points = rotated + np.maximum(self.inverse_range, 0)[:, None] * translation
        range_ratio, prior_range_ratio = (
            np.maximum(np.linalg.norm(vectors, axis=1), LANDMARK.min_range_ratio)
            for vectors in (points, rotated + prior[:, None] * translation)
        )
        growth = 1 + LANDMARK.variance_growth_per_parallax * np.linalg.norm(translation) * prior
        return replace(
            self,
            rays=points / range_ratio[:, None],
            inverse_range=self.inverse_range / range_ratio,
            window_inverse_range=self.window_inverse_range / range_ratio,
            variance=self.variance * growth / range_ratio**4,
            prior_inverse_range=prior / prior_range_ratio,
        )

    def update_dynamic_probability(self, probability: Array) -> "Landmarks":
        """Average in one frame's `probability`, or 1 if triangulation is far beyond the prior."""
        is_too_far = (
            self.window_inverse_range + LANDMARK.dynamic_sigmas * np.sqrt(self.window_variance)
            < LANDMARK.dynamic_inverse_range_ratio * self.prior_inverse_range
        )
        innovation = np.maximum(probability, is_too_far | self.has_moved) - self.dynamic_probability
        rate = np.maximum(1 / (1 + self.track_length), LANDMARK.min_dynamic_update_rate)
        return replace(self, dynamic_probability=self.dynamic_probability + rate * innovation)

    def mark_moving(self, mask: Array) -> "Landmarks":
        return replace(
            self,
            variance=np.where(mask, np.inf, self.variance),
            dynamic_probability=np.maximum(self.dynamic_probability, mask),
            has_moved=self.has_moved | mask,
        )

    def fuse_triangulation(
        self, inverse_range: Array, variance: Array, *, has_depth_prior: bool
    ) -> "Landmarks":
        """The filter's update step. The estimates are correlated, so the lower variance is kept."""
        prior = self.prior_inverse_range
        max_variance = (LANDMARK.prior_sigma * prior) ** 2
        old, new = np.minimum(self.variance, max_variance), np.minimum(variance, max_variance)
        innovation = inverse_range - self.inverse_range
        inflation = np.maximum(innovation**2 / (old + new) / LANDMARK.innovation_sigmas**2, 1)
        gain = 1 / (1 + LANDMARK.filter_inertia / inflation * (new / old) ** 2)
        # Only the prior gives a dynamic point's range, unless triangulation gives a shorter one.
        min_ratio = np.where(self.is_dynamic, 1, LANDMARK.dynamic_inverse_range_ratio)
        use_prior = (inverse_range < prior * min_ratio) & has_depth_prior
        return replace(
            self,
            inverse_range=np.where(use_prior, prior, self.inverse_range + gain * innovation),
            variance=np.where(use_prior, np.inf, np.minimum(self.variance * inflation, variance)),
            window_inverse_range=inverse_range,
            window_variance=variance,
            track_length=self.track_length + 1,
        )


def update_depth_priors(
    landmarks: Landmarks, inverse_depth: Array, model: CameraModel, camera_from_source: Pose
) -> Landmarks | None:
    """Sample the priors from the relative `inverse_depth` of the source frame.

    Return None if fewer than `min_track_count` landmarks project into it.
    """
    rays = landmarks.propagate_landmarks(camera_from_source).rays
    pixels, in_image = model.resize_to(get_image_size(inverse_depth)).project_points(rays)
    if in_image.sum() < TRACKER.min_track_count:
        return None
    depth_per_range = np.maximum(model.compute_depth_per_range(rays), LANDMARK.min_depth_per_range)
    prior, old = sample_bilinear(inverse_depth, pixels), landmarks.prior_inverse_range
    prior = prior * depth_per_range
    prior *= compute_median(old[in_image]) / compute_median(prior[in_image])
    in_source = Landmarks.from_priors(pixels, rays, prior)
    prior = in_source.propagate_landmarks(invert_pose(camera_from_source)).prior_inverse_range
    prior *= landmarks[in_image].estimate_scale_factor(prior[in_image])
    prior, is_new = np.where(in_image, prior, old), landmarks.track_length == 0
    return replace(
        landmarks,
        prior_inverse_range=prior,
        inverse_range=np.where(is_new, prior, landmarks.inverse_range),
        window_inverse_range=np.where(is_new, prior, landmarks.window_inverse_range),
    )


def update_priors_from_triangulation(landmarks: Landmarks) -> Landmarks:
    """The fallback before the network's first depth."""
    prior = landmarks.prior_inverse_range
    limited = np.maximum(landmarks.inverse_range, LANDMARK.min_prior_ratio * prior)
    prior = np.where(landmarks.is_triangulated, limited, prior)
    return replace(landmarks, prior_inverse_range=prior)


def compute_landmark_loss_drift(landmarks: Landmarks, retained: Array) -> tuple[float, float]:
    """Return the lost fraction of `scale_weight`, and the log-scale variance that this adds."""
    loss = 1 - min(landmarks.scale_weight[retained].sum() / landmarks.scale_weight.sum(), 1)
    triangulated_count = landmarks.is_triangulated[retained].sum()
    prior_fraction = np.exp(-triangulated_count / SCALE_DRIFT.triangulated_count_scale)
    variance = SCALE_DRIFT.triangulated_sigma**2 + prior_fraction * SCALE_DRIFT.prior_sigma**2
    return loss, variance * loss / (1 - loss)


def compute_scale_correction_drift(
    log_correction: float, scale_factor: float, elapsed_s: float
) -> tuple[float, float]:
    """Return the new `log_correction`, and the log-scale variance that its growth adds.

    It is a leaky integral of the log of `scale_factor`, by which each frame rescales the past
    trajectory, and so grows only while the corrections have the same sign.
    """
    decayed = log_correction * np.exp(-elapsed_s / SCALE_DRIFT.correction_time_constant_s)
    updated = decayed + np.log(scale_factor)
    return updated, float(max(updated**2 - decayed**2, 0) * SCALE_DRIFT.correction_fraction**2)
