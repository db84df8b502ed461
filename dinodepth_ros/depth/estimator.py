"""From the network's output to metric depth: stitching, metric scale, sparse-to-dense fusion."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.scale import MAX_SCALE_SIGMA
from dinodepth_ros.core.status import NO_CALIBRATION, Status, StatusCode
from dinodepth_ros.core.types import MotionEstimate, TrackedFrame
from dinodepth_ros.depth.anchors import GroundObservation
from dinodepth_ros.depth.fusion import (
    ANCHOR_MISMATCH,
    MetricDepth,
    RelativeDepth,
    fuse_sparse_depth,
)
from dinodepth_ros.depth.ground_contact import compute_contact_bound
from dinodepth_ros.depth.model_scale import ModelScaleEstimator
from dinodepth_ros.depth.parameters import CONTACT
from dinodepth_ros.depth.scale import LANDMARKS, MOVING_SCENE, ScaleEstimator, SourceAnchors
from dinodepth_ros.depth.stitching import stitch_tiles
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.models.spec import DISPARITY, MAP_OUTPUTS, METRIC_DEPTH, ModelSpec

INVALID_OUTPUT = Status(StatusCode.INVALID_NETWORK_OUTPUT, "usable output from the network")


@profile_stage("anchor")
def stitch_outputs(
    frame: TrackedFrame, outputs: Mapping[str, Array], model: ModelSpec
) -> RelativeDepth | Status:
    """Return the network's relative depth over the camera's full field of view."""
    if frame.tiles is None:
        return NO_CALIBRATION
    inverse_depth, sky, ground, error = (outputs[name] for name in MAP_OUTPUTS)
    if not RelativeDepth(
        inverse_depth, sky, ground, error, frame.tiles.stitched_camera_model
    ).is_valid():
        return INVALID_OUTPUT
    return stitch_tiles(
        outputs, frame.tiles, frame.full_image, is_disparity=model.output == DISPARITY
    )


class DepthEstimator:
    def __init__(self, model: ModelSpec) -> None:
        self.scale = ScaleEstimator()
        self._model_scale = ModelScaleEstimator() if model.output == METRIC_DEPTH else None

    def estimate_depth(
        self,
        stamp_ns: int,
        relative: RelativeDepth,
        estimate: MotionEstimate,
        sources: SourceAnchors,
        ground: GroundObservation | None,
    ) -> MetricDepth | Status:
        metric = self.scale.update_scale(stamp_ns, relative, estimate, sources, ground)
        if isinstance(metric, Status):
            return self._fall_back_to_model(stamp_ns, relative, estimate, metric)
        landmarks, height, bound = metric.landmarks, self.scale.height, None
        max_sigma = CONTACT.max_height_sigma if ground and ground.height_m else MAX_SCALE_SIGMA
        if ground and height.sigma < max_sigma:
            bound = compute_contact_bound(relative, ground.normal, height)
            landmarks = bound.remove_moving_landmarks(landmarks, relative)
        is_rejected = np.isinf(estimate.filtered_anchors.variance)
        rejected_fraction = int(is_rejected.sum()) / max(len(is_rejected), 1)
        anchors = landmarks + metric.direct
        depth = fuse_sparse_depth(relative, anchors, metric.scale.sigma, rejected_fraction)
        if isinstance(depth, Status):
            return self._fall_back_to_model(stamp_ns, relative, estimate, depth)
        if bound is not None:
            depth = bound.limit_depth(depth)
        if self._model_scale and metric.source != LANDMARKS:
            self._model_scale.update_factor(stamp_ns, relative, estimate, depth)
        return replace(depth, source=metric.source)

    def _fall_back_to_model(
        self, stamp_ns: int, relative: RelativeDepth, estimate: MotionEstimate, status: Status
    ) -> MetricDepth | Status:
        """A metric model bridges missing measurements, but never contradictory ones."""
        is_contradiction = status in (ANCHOR_MISMATCH, MOVING_SCENE) or self.scale.has_conflict
        if self._model_scale is None or is_contradiction:
            return status
        return self._model_scale.predict_depth(stamp_ns, relative, estimate) or status
