import numpy as np
import pytest
from scipy.optimize import least_squares

from dinodepth_ros.geometry.robust import compute_quantile, solve_robust_least_squares

DESIGN = np.column_stack([np.linspace(0, 1, 50), np.ones(50)])
LINE = np.array([2.0, -1.0])  # slope and intercept
TARGET = DESIGN @ LINE + np.random.default_rng(0).normal(0, 0.05, 50)


@pytest.mark.parametrize("count", [1, 2, 7, 100])
@pytest.mark.parametrize("level", [0, 0.2, 0.5, 0.68, 1])
def test_quantile_matches_numpy(count, level):
    values = np.random.default_rng(count).normal(size=count)
    assert compute_quantile(values, level) == pytest.approx(np.quantile(values, level))


@pytest.mark.parametrize("cauchy_scale", [1, 3])
def test_fit_with_outliers_matches_scipy_cauchy_loss(cauchy_scale):
    is_inlier = np.arange(50) % 5 > 0
    target = TARGET + 5 * ~is_inlier
    expected = least_squares(
        lambda x: (DESIGN @ x - target) / 0.05, LINE, loss="cauchy", f_scale=cauchy_scale
    ).x
    fit = solve_robust_least_squares(
        DESIGN, target, 0.05**2, 50, cauchy_scale_squared=cauchy_scale**2
    )
    assert fit.solution == pytest.approx(expected, abs=1e-4)
    inlier_fit = np.linalg.lstsq(DESIGN[is_inlier], target[is_inlier], rcond=None)[0]
    assert fit.solution == pytest.approx(inlier_fit, abs=0.05)
    assert fit.weights[~is_inlier].max() < 0.01 * np.median(fit.weights)


def test_first_iteration_is_gaussian_posterior():
    prior, row_weights = np.array([30.0, 0.0]), np.linspace(0.1, 1, 50)
    fit = solve_robust_least_squares(
        DESIGN, TARGET, 0.25, 1, prior_information=prior, row_weights=row_weights
    )
    row_scale = np.sqrt(row_weights / 0.25)
    inverse = np.linalg.pinv(np.vstack([DESIGN * row_scale[:, None], np.diag(np.sqrt(prior))]))
    assert fit.solution == pytest.approx(inverse @ np.r_[TARGET * row_scale, 0, 0])
    assert fit.covariance == pytest.approx(inverse @ inverse.T)


@pytest.mark.parametrize("mode", [0.0, 10.0])
def test_initial_solution_selects_local_minimum(mode):
    target = np.repeat([0.0, 10.0], [6, 4])
    fit = solve_robust_least_squares(np.ones((10, 1)), target, 0.01, 5, initial=np.array([mode]))
    assert fit.solution == pytest.approx([mode], abs=0.01)


def test_weights_use_custom_prediction_and_variance_function():
    fit = solve_robust_least_squares(
        np.ones((1, 1)), np.array([3.0]), np.square, 2, predict=lambda x: np.minimum(x, 2)
    )
    assert fit.weights == pytest.approx([1 / (2**2 + (3 - 2) ** 2)])


def test_rows_with_infinite_variance_are_ignored():
    variance = np.array([1, 1, np.inf])
    fit = solve_robust_least_squares(np.ones((3, 1)), np.array([2, 2, 99]), variance, 3)
    assert fit.solution == pytest.approx([2])


@pytest.mark.parametrize(("row_count", "expected"), [(0, [0, 0]), (5, [1, 1])])
def test_rank_deficient_system_returns_minimum_norm_solution(row_count, expected):
    fit = solve_robust_least_squares(np.ones((row_count, 2)), np.full(row_count, 2), 1.0, 3)
    assert fit.solution == pytest.approx(expected)


def test_nan_target_propagates_to_solution():
    fit = solve_robust_least_squares(np.eye(3), np.array([1, 2, np.nan]), 1.0, 3)
    assert np.isnan(fit.solution).all()
