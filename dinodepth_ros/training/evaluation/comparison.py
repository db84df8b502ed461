"""Evaluates several models on the same frames, against ground truth or held-out landmarks.

An array of `points` is (N, 3): x and y in [0, 1] across the image, and the true depth in meters.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.ndimage import map_coordinates
from tqdm import tqdm

from dinodepth_ros.core.types import Anchors
from dinodepth_ros.datasets.samples import SequenceSample
from dinodepth_ros.depth.fusion import (
    MetricDepth,
    RelativeDepth,
    estimate_disparity_shift,
    fuse_sparse_depth,
)
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.inference.two_view.matcher import refine_inverse_depth
from dinodepth_ros.inference.two_view.network import MATCHER_NETWORK, POSE_NETWORK, DilatedConvNet
from dinodepth_ros.inference.two_view.optical_flow import compute_classical_flow
from dinodepth_ros.inference.two_view.posed_image import PosedImage
from dinodepth_ros.models.spec import DISPARITY, MAP_OUTPUTS, METRIC_DEPTH, ModelSpec
from dinodepth_ros.odometry.pose_cnn import estimate_relative_pose
from dinodepth_ros.training.evaluation.metrics import (
    DepthMetrics,
    EvaluationProtocol,
    compute_planarity_error,
    find_planar_regions,
    fit_scale_and_shift,
)

ANCHORED, NATIVE_SCALE, ALIGNED = ALIGNMENT_MODES = (
    "In metres, anchored to landmarks",
    "In the model's own metres",
    "After a scale and shift in disparity",
)
MIN_POINT_COUNT = 8
# Landmarks far from the baseline model's depth, or on its edges, are mostly outliers.
MAX_LANDMARK_LOG_ERROR, MIN_EDGE_LOG_RATIO = 0.47, 0.2
OVERESTIMATE_RATIO = 1.5
NEAR_FRACTION = 0.7  # of the pixels; much of the road is nearer than a leading vehicle


@dataclass(frozen=True)
class CandidateModel:
    name: str
    model_spec: ModelSpec
    run: Callable[[Mapping[str, Array]], Mapping[str, Array]]
    two_view_networks: Mapping[str, DilatedConvNet]

    def predict_depth(self, image: PosedImage) -> RelativeDepth:
        outputs = self.run(self.model_spec.prepare_inputs(image.rgb))
        inverse_depth, sky, ground, error = (outputs[name][0] for name in MAP_OUTPUTS)
        return RelativeDepth(inverse_depth, sky, ground, error, image.camera_model)

    def resize_pair(self, first: PosedImage, second: PosedImage) -> tuple[PosedImage, PosedImage]:
        size_px = self.model_spec.compute_input_size(get_image_size(first.rgb))
        return first.resize_to(size_px), second.resize_to(size_px)


class ModelComparison:
    def __init__(self, model_names: list[str]) -> None:
        self.model_names = model_names  # the first is the baseline
        self.frame_count, self.has_ground_truth = 0, False
        # By alignment mode and row label, then by frame index.
        self.metrics: dict[tuple[str, str], dict[int, DepthMetrics]] = defaultdict(dict)
        # These have one entry per frame, by model name.
        self.overestimated_fractions: dict[str, list[float]] = defaultdict(list)
        self.translations_m: dict[str, list[tuple[float, float]]] = defaultdict(list)


def compare_models(
    candidates: Sequence[CandidateModel],
    samples: Sequence[SequenceSample],
    protocol: EvaluationProtocol,
) -> ModelComparison:
    result = ModelComparison([candidate.name for candidate in candidates])
    progress_bar = tqdm(samples, "Evaluating", unit="frame", leave=False, disable=None)
    for index, sample in enumerate(progress_bar):
        predictions = [candidate.predict_depth(sample.target_image) for candidate in candidates]
        if sample.ground_truth_m is None:  # hold out every second landmark from all fits
            halves = sample.landmarks[::2], sample.landmarks[1::2]
            splits = [_select_landmark_points(half, predictions[0]) for half in halves]
            sample = replace(sample, landmarks=halves[0])
        else:
            splits = 2 * [_select_ground_truth_points(sample.ground_truth_m)]
        fit_points, test_points = (
            p[protocol.compute_valid_mask(p[:, :2], p[:, 2])] for p in splits
        )
        if min(len(fit_points), len(test_points)) < MIN_POINT_COUNT:
            continue
        result.frame_count += 1
        result.has_ground_truth = sample.ground_truth_m is not None
        coordinates, true_m = test_points[:, :2], test_points[:, 2]
        regions = find_planar_regions(coordinates, true_m) if result.has_ground_truth else []
        for candidate, prediction in zip(candidates, predictions, strict=True):
            for mode, label, inverse_depth in _generate_depth_maps(candidate, prediction, sample):
                values = _sample_at_points(inverse_depth, test_points)
                if mode == ALIGNED:
                    fit_values = _sample_at_points(inverse_depth, fit_points)
                    values = np.polyval(fit_scale_and_shift(fit_values, fit_points[:, 2]), values)
                depth_m = protocol.to_clipped_depth(values)
                flatness = 100 * compute_planarity_error(coordinates, depth_m, regions)
                metrics = protocol.compute_metrics(values, true_m)
                result.metrics[mode, label][index] = metrics._replace(flatness_percent=flatness)
            fraction = _compute_overestimated_fraction(predictions[0], prediction, fit_points)
            result.overestimated_fractions[candidate.name].append(fraction)
            if POSE_NETWORK in candidate.two_view_networks and sample.previous_image:
                pair = candidate.resize_pair(sample.target_image, sample.previous_image)
                result.translations_m[candidate.name].append(_measure_translation(candidate, *pair))
    return result


def _generate_depth_maps(
    candidate: CandidateModel, prediction: RelativeDepth, sample: SequenceSample
) -> Iterator[tuple[str, str, Array]]:
    """Yield alignment mode, row label and inverse depth. In metric modes, sky is at infinity."""
    output, landmarks = candidate.model_spec.output, sample.landmarks
    maps = {ALIGNED: prediction.inverse_depth}
    if output == METRIC_DEPTH:
        maps[NATIVE_SCALE] = prediction.inverse_depth
    if len(landmarks) and prediction.is_valid():
        relative = prediction
        if output == DISPARITY:
            relative = estimate_disparity_shift(prediction, [landmarks])
        if isinstance(fused := fuse_sparse_depth(relative, landmarks, 0), MetricDepth):
            scale = compute_median((fused.inverse_depth / prediction.inverse_depth).ravel())
            maps[ANCHORED] = fused.inverse_depth
            maps[ALIGNED] = prediction.inverse_depth * np.float32(scale)
    for mode, inverse_depth in maps.items():
        mask = 1 if mode == ALIGNED else prediction.sky_probability <= 0.5
        if matcher := candidate.two_view_networks.get(MATCHER_NETWORK):
            yield mode, f"{candidate.name}, one frame", inverse_depth * mask
            if sample.previous_image and ANCHORED in maps:
                pair = candidate.resize_pair(sample.target_image, sample.previous_image)
                inverse_depth = refine_inverse_depth(matcher, *pair, inverse_depth)
        yield mode, candidate.name, inverse_depth * mask


def _select_ground_truth_points(true_m: Array) -> Array:
    rows, columns = np.nonzero(np.isfinite(true_m) & (true_m > 0))
    coordinates = (np.column_stack([columns, rows]) + 0.5) / get_image_size(true_m)
    return np.column_stack([coordinates, true_m[rows, columns]])


def _select_landmark_points(landmarks: Anchors, baseline: RelativeDepth) -> Array:
    landmarks = landmarks.select_precise()
    pixels, in_image = baseline.camera_model.resize_to((1, 1)).project_points(landmarks.rays)
    depth_m = landmarks.rays[:, 2] / landmarks.inverse_range
    points = np.column_stack([pixels + 0.5, depth_m])[in_image]
    kernel = np.ones((5, 5), np.uint8)
    edges = cv2.morphologyEx(np.log(baseline.inverse_depth), cv2.MORPH_GRADIENT, kernel)
    log_ratio = np.log(_sample_at_points(baseline.inverse_depth, points) * points[:, 2])
    is_inlier = np.abs(log_ratio - compute_median(log_ratio)) < MAX_LANDMARK_LOG_ERROR
    return np.asarray(points[is_inlier & (_sample_at_points(edges, points) < MIN_EDGE_LOG_RATIO)])


def _sample_at_points(values: Array, points: Array) -> Array:
    indices = points[:, 1::-1] * values.shape - 0.5
    return np.asarray(map_coordinates(values.astype(float), indices.T, order=1, mode="nearest"))


def _compute_overestimated_fraction(
    baseline: RelativeDepth, prediction: RelativeDepth, points: Array
) -> float:
    """Return the fraction of `baseline`'s near pixels that are OVERESTIMATE_RATIO times farther.

    An object that moves with the robot has no landmarks, so only another model reveals its error.
    """
    old, new = (
        depth.inverse_depth
        * (depth.sky_probability <= 0.5)
        / compute_median(_sample_at_points(depth.inverse_depth, points) * points[:, 2])
        for depth in (baseline, prediction)
    )
    new, is_near = cv2.resize(new, get_image_size(old)), old > np.quantile(old, 1 - NEAR_FRACTION)
    return float(np.mean(old[is_near] > OVERESTIMATE_RATIO * new[is_near]))


def _measure_translation(
    candidate: CandidateModel, current: PosedImage, previous: PosedImage
) -> tuple[float, float]:
    """Return the translation's length in meters: by the pose CNN, and by the images' poses."""
    flow = compute_classical_flow(previous, current)
    pose = estimate_relative_pose(
        candidate.two_view_networks[POSE_NETWORK], previous, current, flow
    )
    return float(np.linalg.norm(pose[:3, 3])), current.compute_baseline_m(previous)
