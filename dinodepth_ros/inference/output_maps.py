"""Converts any model's prediction to the four maps that `lite` outputs."""

from collections.abc import Mapping

import numpy as np

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.rectification import get_image_size, limit_image_size, resize_image
from dinodepth_ros.models import spec

MAX_MAP_PIXELS = 320 * 240  # the grid of the sparse-to-dense fusion
DEFAULT_RELATIVE_ERROR = 0.08
SATURATION_FRACTION = 0.97  # of the model's maximum depth
FAR_QUANTILE = 0.003  # of a disparity map: outliers, or all that a final ReLU has clipped


def convert_to_maps(
    outputs: Mapping[str, Array], model: spec.ModelSpec, batch_size: int = 1
) -> dict[str, Array]:
    """Where the prediction is saturated or invalid, the sky map holds INVALID_DEPTH_SENTINEL."""
    if model.has_maps:
        return dict(outputs)
    predictions = np.split(outputs[spec.PREDICTION_OUTPUT], batch_size)
    batch = [_convert_prediction(np.squeeze(prediction), model) for prediction in predictions]
    return {name: np.stack([maps[name] for maps in batch]) for name in spec.MAP_OUTPUTS}


def _convert_prediction(raw: Array, model: spec.ModelSpec) -> dict[str, Array]:
    if not np.isfinite(raw).all():
        raw = np.zeros_like(raw)
    if model.output == spec.DISPARITY:
        minimum = np.quantile(raw[::3, ::3], FAR_QUANTILE).astype(np.float32)
        is_valid, disparity = raw > minimum, np.maximum(raw - minimum, 0)
        shift = spec.DEFAULT_FAR_DISPARITY_FRACTION
        inverse_depth = shift + disparity * np.float32((1 - shift) / (disparity.mean() or 1))
    else:
        is_valid = (raw > 0) & (raw < SATURATION_FRACTION * (model.max_m or np.inf))
        inverse_depth = np.where(raw > 0, raw, np.float32(np.nan))
        if model.output != spec.INVERSE_DEPTH:
            inverse_depth = 1 / inverse_depth
        farthest = inverse_depth.min(where=raw > 0, initial=np.inf) if is_valid.any() else 1
        inverse_depth = np.nan_to_num(inverse_depth, nan=farthest)
    size_px = limit_image_size(get_image_size(raw), MAX_MAP_PIXELS)
    is_invalid = resize_image((~is_valid).astype(np.float32), size_px) > 0
    return {
        spec.INVERSE_DEPTH: resize_image(inverse_depth, size_px),
        spec.SKY_OUTPUT: is_invalid * np.float32(spec.INVALID_DEPTH_SENTINEL),
        spec.GROUND_OUTPUT: np.zeros(is_invalid.shape, np.float32),
        spec.ERROR_OUTPUT: np.full(is_invalid.shape, DEFAULT_RELATIVE_ERROR, np.float32),
    }
