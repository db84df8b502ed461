"""Searches an SDT checkpoint's hyperparameters, by scoring it on rendered images."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import count, islice, product, tee
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.simulation.random_views import render_random_views
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.rectification import get_image_size, resize_image
from dinodepth_ros.models.architectures.depth_networks import (
    ACTIVATIONS,
    SdtHyperparameters,
    SdtNet,
)

SCORING_IMAGE_COUNT = 12
_GROUP_COUNTS = (32, 16, 8, 4, 2, 1, 64)  # in descending prior probability
# A candidate must improve on the log error of a more probable one by both of these margins.
_MIN_IMPROVEMENT, _MIN_IMPROVEMENT_SIGMAS = 0.01, 2.0
_FIRST_SEED = 1_000_000  # disjoint from the seeds of the training scenes

logger = logging.getLogger(__name__)


def _generate_samples() -> Iterator[tuple[Array, Array]]:
    """Yield well-exposed (rgb, depth_m) views of objects on a ground plane."""
    for seed in count(_FIRST_SEED):
        for rgb, depth_m, camera, ground_plane in render_random_views(seed):
            coarse_m = depth_m[::8, ::8]
            coarse_camera = camera.resize_to(get_image_size(coarse_m))
            rays = coarse_camera.unproject_pixels(coarse_camera.get_pixel_coordinates())
            residual = rays @ ground_plane / rays[:, 2] - 1 / coarse_m.ravel()
            ground_fraction = np.mean(np.abs(residual) < 0.02 / coarse_m.ravel())
            near_m, far_m = np.quantile(np.minimum(coarse_m, 100), [0.1, 0.8])
            if 0.1 < ground_fraction < 0.4 and far_m > 2.5 * near_m and 70 < rgb.mean() < 190:
                yield rgb, depth_m
                break


(_SAMPLES,) = tee(_generate_samples(), 1)  # memoized: each copy replays the rendered samples


def _get_sample(index: int) -> tuple[Array, Array]:
    return next(islice(copy(_SAMPLES), index, None))


def render_scoring_image(index: int, size_px: Size) -> Array:
    """Return (1, H, W, 3) RGB."""
    return resize_image(_get_sample(index)[0], size_px)[None]


def render_ground_truth_depth_m(index: int) -> Array:
    return _get_sample(index)[1]


def predict_disparities(network: SdtNet, size_px: Size) -> list[Tensor]:
    """Return the network's (1, h, w) outputs for the scoring images."""
    device = network.head.fusion.device
    images = (render_scoring_image(index, size_px) for index in range(SCORING_IMAGE_COUNT))
    return [network(torch.from_numpy(image).to(device))[0].cpu() for image in images]


def score_disparities(disparities: Iterable[Tensor]) -> float:
    """Return the error after scale-and-shift alignment, divided by that of the best plane."""
    return _compute_score(_compute_errors(disparities))


def search_hyperparameters(
    build_network: Callable[[SdtHyperparameters], SdtNet],
    head_width: int,
    size_px: Size,
    fixed: Mapping[str, Any],
) -> tuple[SdtHyperparameters, dict[SdtHyperparameters, float]]:
    """Run a two-stage grid search. Return the selected candidate, and the scores of all."""
    choices: dict[str, Sequence[object]] = {
        "groups": [groups for groups in range(1, head_width + 1) if head_width % groups == 0],
        "final_norm": (True, False),
        "imagenet": (True, False),
        "activation": list(ACTIVATIONS),
    }
    for name, value in fixed.items():
        if value not in choices.get(name, ()):
            raise DinoDepthError(f"{name}={value!r} is invalid in the `details` of this SDT head")
    errors: dict[SdtHyperparameters, Array] = {}

    def select_candidate(*bases: SdtHyperparameters) -> SdtHyperparameters:
        """Return the first that is not significantly worse than the best, in a paired test."""
        candidates = [replace(b, **{"activation": a, **fixed}) for b in bases for a in ACTIVATIONS]
        for candidate in candidates:
            if candidate not in errors:
                logger.info("Scoring the SDT head with %s", candidate)
                network = build_network(replace(candidate, activation="none"))
                outputs = predict_disparities(network, size_px)
                for name, activation in ACTIVATIONS.items():
                    disparities = map(activation, outputs)
                    errors[replace(candidate, activation=name)] = _compute_errors(disparities)
        log_errors = np.log([errors[candidate][:, 0] for candidate in candidates])
        excess = log_errors - log_errors[log_errors.mean(axis=1).argmin()]
        margin = _MIN_IMPROVEMENT_SIGMAS * excess.std(axis=1) / SCORING_IMAGE_COUNT**0.5
        return candidates[int(np.argmax(excess.mean(axis=1) <= margin.clip(_MIN_IMPROVEMENT)))]

    grid = product((n for n in _GROUP_COUNTS if head_width % n == 0), (True, False))
    best = select_candidate(*(SdtHyperparameters(*values) for values in grid))
    best = select_candidate(best, replace(best, imagenet=False))
    return best, {candidate: _compute_score(values) for candidate, values in errors.items()}


def _compute_score(errors: Array) -> float:
    prediction_error, plane_error = errors.sum(axis=0)
    return float(prediction_error / plane_error)


def _compute_errors(disparities: Iterable[Tensor]) -> Array:
    """Return (images, 2): the errors of the prediction and of the best plane."""
    return np.array([_compute_image_errors(i, d[0].numpy()) for i, d in enumerate(disparities)])


def _compute_image_errors(index: int, disparity: Array) -> tuple[float, float]:
    """The errors are relative to the ground truth's mean absolute deviation."""
    depth_m = render_ground_truth_depth_m(index)
    rows, columns = np.nonzero(np.isfinite(depth_m[::4, ::4]))
    target = 1 / depth_m[::4, ::4][rows, columns]
    predicted = cv2.resize(disparity, get_image_size(depth_m))[::4, ::4][rows, columns]
    centered = target - target.mean()

    def compute_fit_error(*regressors: Array) -> float:
        design = np.column_stack([*regressors, np.ones(len(target))]).astype(float)
        fitted = design @ np.linalg.lstsq(design, target, rcond=None)[0]
        return float(np.abs(fitted - target).mean() / np.abs(centered).mean())

    is_correlated = np.isfinite(predicted).all() and predicted @ centered > 0
    return compute_fit_error(predicted) if is_correlated else 1.0, compute_fit_error(rows, columns)
