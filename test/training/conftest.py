"""Memoization of the deterministic steps that a module's training runs have in common."""

import pytest

from dinodepth_ros.datasets import training_data


def memoize_by_repr(function):
    results = {}

    def get_result(*arguments, **options):
        if (key := repr((arguments, options))) not in results:
            results[key] = function(*arguments, **options)
        return results[key]

    return get_result


@pytest.fixture(scope="module")
def memoized_samples():
    """Run visual odometry once per bag and configuration. The module must not modify its bags."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("load_unlabeled_data", "load_evaluation_samples"):
            patch.setattr(training_data, name, memoize_by_repr(getattr(training_data, name)))
        yield


@pytest.fixture(scope="module")
def memoized_features():
    """Run each backbone once per input."""
    from dinodepth_ros.training.features import FeatureExtractor

    features = {}

    class MemoizedExtractor(FeatureExtractor):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.arguments = arguments

        def __call__(self, image, *, quantized=False):
            key = self.arguments, quantized, image.shape, image.cpu().numpy().tobytes()
            if key not in features:
                features[key] = super().__call__(image, quantized=quantized)
            return features[key]

    with pytest.MonkeyPatch.context() as patch:
        for module in ("run", "model_io"):
            patch.setattr(f"dinodepth_ros.training.{module}.FeatureExtractor", MemoizedExtractor)
        yield
