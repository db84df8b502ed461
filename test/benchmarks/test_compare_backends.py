import runpy
from pathlib import Path

import numpy as np
import pytest

from dinodepth_ros.core.errors import DinoDepthError

SCRIPT = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "compare_backends.py")


def make_depth_images(scales):
    depth_m = np.random.default_rng(0).uniform(1, 5, (12, 16))
    return {("/depth", stamp): depth_m * scale for stamp, scale in enumerate(scales)}


@pytest.mark.parametrize(
    ("scales", "is_consistent"),
    [
        ([1.005] * 20, True),
        ([1.03] * 20, False),
        ([1] * 19 + [0.9], False),
        ([1] * 17, False),
        ([1] * 17 + [np.nan] * 3, False),
    ],
)
def test_a_bias_an_outlier_and_missing_depth_are_detected(scales, is_consistent):
    result = SCRIPT["compare_depth"](make_depth_images(scales), make_depth_images([1] * 20))
    assert result.is_consistent == is_consistent


def test_runs_without_metric_depth_do_not_agree():
    with pytest.raises(DinoDepthError, match="no frame with metric depth"):
        SCRIPT["compare_depth"](make_depth_images([np.nan]), make_depth_images([np.nan]))
