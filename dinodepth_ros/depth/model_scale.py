"""A metric model's scale factor: calibrated while a source measures scale, used while none does."""

import math

import numpy as np

from dinodepth_ros.core.scale import MAX_SCALE_SIGMA, ScaleEstimate
from dinodepth_ros.core.types import MotionEstimate
from dinodepth_ros.depth.fusion import MetricDepth, RelativeDepth
from dinodepth_ros.depth.parameters import ALIGNMENT, MODEL_SCALE
from dinodepth_ros.geometry.robust import compute_median

MODEL = "model"  # the `scale_source` of the diagnostics


class ModelScaleEstimator:
    """A scalar Kalman filter, which also tracks the variance of its innovations."""

    def __init__(self) -> None:
        self._factor = ScaleEstimate(0.0, MODEL_SCALE.prior_sigma**2)  # true over predicted meters
        self._scatter_variance = MODEL_SCALE.initial_scatter**2
        # At the last update:
        self._stamp_ns: int | None = None
        self._map_id: int | None = None
        self._log_map_scale = math.nan

    def update_factor(
        self, stamp_ns: int, relative: RelativeDepth, estimate: MotionEstimate, depth: MetricDepth
    ) -> None:
        """`depth` is the frame's result, with the scale of an active source."""
        cells = np.s_[:: MODEL_SCALE.stride_px, :: MODEL_SCALE.stride_px]
        mask = relative.sky_probability[cells] == 0
        ratio = compute_median((relative.inverse_depth[cells] / depth.inverse_depth[cells])[mask])
        measurement = ScaleEstimate(
            math.log(ratio), depth.scale_sigma**2 + MODEL_SCALE.min_scatter**2
        )
        age_s = self._compute_age_s(stamp_ns)
        if self._stamp_ns is not None:
            innovation = measurement.log_scale - self._factor.log_scale
            step_s = min(age_s, MODEL_SCALE.max_scatter_step_s)
            weight = step_s / MODEL_SCALE.scatter_time_constant_s
            self._scatter_variance += weight * (innovation**2 - self._scatter_variance)
            self._factor = self._factor.add_variance(MODEL_SCALE.variance_per_s * age_s)
        independent_fraction = min(age_s / MODEL_SCALE.decorrelation_s, 1)
        self._factor = self._factor.fuse_measurement(measurement, independent_fraction)
        self._stamp_ns, self._map_id = stamp_ns, estimate.map_id
        self._log_map_scale = _measure_log_map_scale(relative, estimate)

    def predict_depth(
        self, stamp_ns: int, relative: RelativeDepth, estimate: MotionEstimate
    ) -> MetricDepth | None:
        """Return the model's corrected depth, or None once its sigma exceeds MAX_SCALE_SIGMA."""
        variance = self._factor.variance + max(self._scatter_variance, MODEL_SCALE.min_scatter**2)
        variance += MODEL_SCALE.variance_per_s * self._compute_age_s(stamp_ns)
        # A change against the map is the model's error or the map's drift, in equal parts.
        variance += (_measure_log_map_scale(relative, estimate) - self._log_map_scale) ** 2 / 2
        if estimate.map_id != self._map_id or not variance < MAX_SCALE_SIGMA**2:
            return None
        sigma = np.sqrt(relative.relative_error**2 + np.float32(variance))
        inverse_depth = relative.inverse_depth / np.float32(self._factor.meters_per_unit)
        return MetricDepth(
            inverse_depth,
            sigma,
            relative.sky_probability,
            relative.ground_probability,
            0,
            math.sqrt(variance),
            MODEL,
        )

    def _compute_age_s(self, stamp_ns: int) -> float:
        return math.inf if self._stamp_ns is None else abs(stamp_ns - self._stamp_ns) / 1e9


def _measure_log_map_scale(relative: RelativeDepth, estimate: MotionEstimate) -> float:
    """Return the log of predicted meters per map unit, or NaN if the landmarks are too few."""
    anchors = estimate.filtered_anchors
    pixels, mask = relative.project_points(anchors.rays)
    mask &= np.isfinite(anchors.variance) & (anchors.inverse_range > 0)
    if mask.sum() < ALIGNMENT.min_anchor_count:
        return math.nan
    predicted = relative.sample_inverse_range(pixels[mask], anchors.rays[mask])
    return math.log(compute_median(anchors.inverse_range[mask] / predicted))
