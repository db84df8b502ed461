"""A Gaussian estimate of a monocular map's metric scale."""

import math
from dataclasses import dataclass

MAX_SCALE_SIGMA = 0.11  # relative; no depth is published with a less certain scale
# Successive measurements are correlated, so fusion stops at this fraction of one's sigma.
MIN_SIGMA_FRACTION = 0.5


@dataclass(frozen=True)
class ScaleEstimate:
    """The default is the uninformative prior."""

    log_scale: float = 0.0  # log of meters per map unit
    variance: float = math.inf  # of `log_scale`

    @property
    def meters_per_unit(self) -> float:
        return math.exp(self.log_scale)

    @property
    def sigma(self) -> float:
        return math.sqrt(self.variance)

    @property
    def is_converged(self) -> bool:
        return self.sigma < MAX_SCALE_SIGMA

    def compute_mahalanobis_distance(self, other: "ScaleEstimate") -> float:
        return abs(self.log_scale - other.log_scale) / math.sqrt(self.variance + other.variance)

    def add_variance(self, variance: float) -> "ScaleEstimate":
        return ScaleEstimate(self.log_scale, self.variance + variance)

    def fuse_measurement(
        self, measurement: "ScaleEstimate", independent_fraction: float
    ) -> "ScaleEstimate":
        """Return the posterior of a scalar Kalman update (Kalman, 1960).

        Only `independent_fraction` of the measurement's information counts as new. A measurement
        that is more precise than the prior passes its own variance on.
        """
        ratio = measurement.variance / self.variance
        gain = max(1 - ratio, independent_fraction / (independent_fraction + ratio + 1e-12))
        log_scale = self.log_scale + gain * (measurement.log_scale - self.log_scale)
        if ratio < 1:
            return ScaleEstimate(log_scale, measurement.variance)
        min_variance = min(self.variance, MIN_SIGMA_FRACTION**2 * measurement.variance)
        return ScaleEstimate(log_scale, max((1 - gain) * self.variance, min_variance))


UNKNOWN_SCALE = ScaleEstimate()
