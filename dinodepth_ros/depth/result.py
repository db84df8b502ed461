"""One frame's depth. Its images and cloud are post-processed on first access."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from dinodepth_ros.core.status import Status
from dinodepth_ros.core.types import TrackedFrame
from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.depth.postprocessing import build_point_cloud, colorize_depth, postprocess_depth
from dinodepth_ros.depth.two_view import Flow
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.rectification import get_image_size


@dataclass(frozen=True)
class DepthResult:
    frame: TrackedFrame
    metric_depth: MetricDepth | Status
    relative_inverse_depth: Array  # (h, w) over the full field of view, for the preview
    sky: Array  # (h, w) probability
    range_limits_m: tuple[float, float]
    flow: Flow | None = None

    @property
    def stamp_ns(self) -> int:
        return self.frame.stamp_ns

    @cached_property
    def depth_m(self) -> Array | None:
        """Z on the grid of `frame.rgb`, or None without metric depth."""
        depth, rectifier = self.metric_depth, self.frame.rectifier
        if isinstance(depth, Status) or rectifier is None:
            return None
        inverse_depth = rectifier.remap_to_pinhole(depth.inverse_depth, is_inverse_depth=True)
        sky = rectifier.remap_to_pinhole(depth.sky_probability)
        return postprocess_depth(inverse_depth, sky, rectifier.valid_mask, self.range_limits_m)

    @cached_property
    def full_depth_m(self) -> Array | None:
        """Depth on the grid of `frame.full_image`. For a wide lens, it is the range."""
        depth, rectifier = self.metric_depth, self.frame.rectifier
        if isinstance(depth, Status) or rectifier is None or not rectifier.is_wide_angle:
            return self.depth_m
        return postprocess_depth(
            depth.inverse_depth,
            depth.sky_probability,
            rectifier.full_fov_map.valid_mask,
            self.range_limits_m,
        )

    @cached_property
    def sigma(self) -> Array | None:
        """The expected relative error of `depth_m`; NaN where that is not finite."""
        depth, rectifier = self.metric_depth, self.frame.rectifier
        if isinstance(depth, Status) or rectifier is None or self.depth_m is None:
            return None
        sigma = cv2.resize(rectifier.remap_to_pinhole(depth.sigma), get_image_size(self.depth_m))
        sigma[~np.isfinite(self.depth_m)] = np.nan
        return sigma

    @cached_property
    def cloud(self) -> Array | None:
        if self.full_depth_m is None or self.frame.rectifier is None:
            return None
        return build_point_cloud(
            self.full_depth_m, self.frame.full_image, self.frame.rectifier.full_fov_map.camera_model
        )

    @cached_property
    def preview(self) -> Array:
        """Colorized depth, at half the size of `frame.full_image`."""
        inverse_depth = self.relative_inverse_depth
        if isinstance(self.metric_depth, MetricDepth):
            inverse_depth = self.metric_depth.inverse_depth
        width, height = get_image_size(self.frame.full_image)
        return colorize_depth(inverse_depth, self.sky, (width // 2, height // 2))
