"""Depth metrics and comparison summaries, on fake models with known errors."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.pipeline_harness import create_fake_prediction
from support.training_data import append_ground_truth, write_messages

from dinodepth_ros.datasets.training_data import load_evaluation_samples
from dinodepth_ros.models.spec import METRIC_DEPTH, ModelSpec
from dinodepth_ros.training.evaluation.comparison import (
    ALIGNED,
    ANCHORED,
    NATIVE_SCALE,
    CandidateModel,
    compare_models,
)
from dinodepth_ros.training.evaluation.metrics import (
    EvaluationProtocol,
    compute_planarity_error,
    find_planar_regions,
)
from dinodepth_ros.training.evaluation.summary import format_comparison, summarize_candidate

RIPPLE = 1 + 0.25 * np.sin(np.arange(320, dtype=np.float32) / 9)


@pytest.fixture(scope="module", params=["ground_truth", "landmarks"])
def samples(request, recording, drive_messages, tmp_path_factory):
    if request.param == "ground_truth":
        drive_messages = append_ground_truth(recording, drive_messages)
    bag = write_messages(tmp_path_factory.mktemp("comparison") / "bag", drive_messages)
    return load_evaluation_samples(bag, {}, 8)


@pytest.fixture
def create_model(recording, samples):
    def create_fake_model(name, distort=lambda inverse_depth: inverse_depth, **spec_fields):
        stamps_ns = iter([sample.target_image.stamp_ns for sample in samples])

        def predict_maps(_):
            true_m = recording.ground_truth_m[next(stamps_ns)]
            maps = create_fake_prediction(true_m, 0, recording.drive)
            return maps | {"inverse_depth": distort(cv2.resize(1 / true_m, (320, 240)))[None]}

        return CandidateModel(name, ModelSpec(**spec_fields), predict_maps, {})

    return create_fake_model


def compute_mean_abs_rel(result, mode, name):
    return np.mean([metrics.abs_rel for metrics in result.metrics[mode, name].values()])


def test_summary_distinguishes_better_worse_and_equal_models(create_model, samples):
    models = [
        create_model(name, lambda x, exponent=exponent: 3 * x * RIPPLE**exponent)
        for name, exponent in (("old", 1), ("same", 1), ("good", 0), ("bad", 2))
    ]
    result = compare_models(models, samples, EvaluationProtocol())
    assert summarize_candidate(result, "same").startswith("same is NO BETTER than old")
    assert summarize_candidate(result, "good").startswith("good is better than old")
    assert summarize_candidate(result, "bad").startswith("bad is WORSE")
    assert compute_mean_abs_rel(result, ANCHORED, "good") < 0.07
    has_ground_truth = samples[0].ground_truth_m is not None
    assert ("against ground truth" in format_comparison(result, "")) == has_ground_truth
    good, bad = (result.metrics[ALIGNED, name][1].flatness_percent for name in ("good", "bad"))
    assert good < 1 < 10 < bad if has_ground_truth else np.isnan(good)


def test_summary_flags_overestimated_depth_of_near_obstacles(create_model, samples):
    def double_near_depth(inverse_depth):
        mask = (inverse_depth > np.quantile(inverse_depth, 0.9)) & (RIPPLE > 1)
        return np.where(mask, inverse_depth / 2, inverse_depth)

    models = create_model("old", lambda x: x * RIPPLE**0.7), create_model("new", double_near_depth)
    result = compare_models(models, samples, EvaluationProtocol())
    assert "WORSE AT NEAR OBSTACLES" in summarize_candidate(result, "new")


def test_native_scale_is_not_aligned(create_model, samples):
    model = create_model("scaled", lambda x: x / 1.5, output=METRIC_DEPTH)
    result = compare_models([model], samples, EvaluationProtocol())
    assert compute_mean_abs_rel(result, NATIVE_SCALE, "scaled") == pytest.approx(0.5, abs=0.1)
    assert compute_mean_abs_rel(result, ALIGNED, "scaled") < 0.08


def test_held_out_landmarks_are_excluded_from_fits(create_model, samples):
    def bias_held_out_landmarks(sample):
        factor = 1 + 0.25 * (np.arange(len(sample.landmarks)) % 2)
        landmarks = replace(sample.landmarks, inverse_range=sample.landmarks.inverse_range * factor)
        return replace(sample, landmarks=landmarks, ground_truth_m=None)

    biased_samples = list(map(bias_held_out_landmarks, samples))
    result = compare_models([create_model("exact")], biased_samples, EvaluationProtocol())
    for mode in (ANCHORED, ALIGNED):
        assert compute_mean_abs_rel(result, mode, "exact") > 0.2


def test_metrics_match_hand_computed_values():
    true_m, predicted_m = np.array([1.0, 2, 4, 8]), np.array([1.5, 2, 4, 200])
    metrics = EvaluationProtocol(max_depth_m=10).compute_metrics(1 / predicted_m, true_m)
    assert metrics[:5] == pytest.approx((0.75 / 4, (4.25 / 4) ** 0.5, 0.5, 2 / 6, 1))


def test_planarity_error_measures_only_deviations_within_planes():
    rng = np.random.default_rng(0)
    x, y = (coordinates := rng.random((6000, 2))).T
    is_clutter = x > 0.8
    true_m = np.where(is_clutter, rng.uniform(0.2, 0.9, 6000), 1 / np.maximum(y, 0.4 - 0.1 * x))
    regions = find_planar_regions(coordinates, true_m)
    assert len(regions) == 2
    assert sorted(np.concatenate(regions)) == list(np.flatnonzero(~is_clutter))
    tilted_m = np.where(is_clutter, 5, 1 / (2 / true_m + 0.3 * x + 0.1))
    assert compute_planarity_error(coordinates, tilted_m, regions) < 1e-3
    rippled_m = true_m * (1 + 0.05 * np.sin(100 * x))
    error = compute_planarity_error(coordinates, rippled_m, regions)
    assert error == pytest.approx(0.05 * 2 / np.pi, rel=0.05)
    noise_regions = find_planar_regions(coordinates, rng.uniform(1, 9, 6000))
    assert np.isnan(compute_planarity_error(coordinates, true_m, noise_regions))


def test_protocol_applies_crop_and_depth_cap():
    pixels = np.mgrid[:640, :480].reshape(2, -1).T
    mask = EvaluationProtocol("eigen", 10).compute_valid_mask(
        (pixels + 0.5) / (640, 480), np.ones(len(pixels))
    )
    assert (*pixels[mask].min(0), *pixels[mask].max(0)) == (41, 45, 600, 470)
    coordinates = np.array([[0.5, 0.4], [0.5, 0.5], [0.5, 0.5], [0.02, 0.5]])
    mask = EvaluationProtocol("garg").compute_valid_mask(coordinates, np.array([5, 5, 81, 5]))
    assert mask.tolist() == [0, 1, 0, 0]
