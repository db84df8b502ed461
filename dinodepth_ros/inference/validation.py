"""Compares a back end's outputs with the model's reference outputs."""

from collections.abc import Mapping

import cv2
import numpy as np

from dinodepth_ros.core.errors import EngineError
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.inference.backends.base import Backend
from dinodepth_ros.models.spec import ERROR_OUTPUT, GROUND_OUTPUT, IMAGE_INPUT, SKY_OUTPUT

# Mean absolute differences, relative to the reference's mean absolute deviation.
TOLERANCE, INT8_TOLERANCE = 0.02, 0.25
PATCHES_PER_SIDE, PATCH_TOLERANCE_FACTOR = 40, 10
_BOUNDED_OUTPUTS = SKY_OUTPUT, GROUND_OUTPUT, ERROR_OUTPUT  # may be constant over an image


def validate_backend(backend: Backend, reference: Mapping[str, Array], variant: str) -> float:
    """Return the largest mean difference of any output, or raise EngineError."""
    outputs = backend.run({IMAGE_INPUT: reference[IMAGE_INPUT]})
    require_finite_outputs(outputs)
    tolerance = INT8_TOLERANCE if variant == "int8" else TOLERANCE
    means = []
    for name in reference.keys() - {IMAGE_INPUT}:
        expected = reference[name]
        if name not in outputs or outputs[name].shape != expected.shape:
            raise EngineError(f"it has no {name} of shape {expected.shape}")
        deviation = np.abs(expected - expected.mean()).mean() + 0.01 * np.abs(expected).mean()
        unit = 0.25 if name in _BOUNDED_OUTPUTS else deviation
        difference = np.squeeze(np.abs(outputs[name] - expected) / unit)
        means.append(mean := float(difference.mean()))
        worst = cv2.blur(difference, (max(difference.shape) // PATCHES_PER_SIDE + 1,) * 2).max()
        if mean > tolerance or worst > PATCH_TOLERANCE_FACTOR * tolerance:
            raise EngineError(
                f"its {name} differs from the reference by {mean:.1%}, locally by {worst:.0%}"
            )
    return max(means)


def require_finite_outputs(outputs: Mapping[str, Array]) -> None:
    for name, output in outputs.items():
        if not np.isfinite(output).all():
            raise EngineError(f"its {name} is NaN or infinite")
