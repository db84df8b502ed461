"""Relative depth of one image."""

import os
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import ArrayLike

from dinodepth_ros.api.arguments import parse_keyword_settings, parse_rgb
from dinodepth_ros.depth.parameters import POSTPROCESSING
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.inference.single_image import predict_single_image
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.models.spec import INVERSE_DEPTH, SKY_OUTPUT


def relative_depth(rgb: ArrayLike, **settings: str | os.PathLike[str]) -> Array:
    """Return (H, W) float32 depth whose median is 1, and +Inf for sky. It is not in meters.

    The `settings` are `model` and `backend`. The network stays open for the next call.
    """
    image, parsed = parse_rgb(rgb), parse_keyword_settings(settings, ("model", "backend"))
    outputs = predict_single_image(_open_session(parsed.model, parsed.backend), image)
    inverse_depth, sky = (
        cv2.resize(outputs[n][0], get_image_size(image)) for n in (INVERSE_DEPTH, SKY_OUTPUT)
    )
    depth: Array = np.full_like(inverse_depth, np.inf)
    if (is_finite := sky <= POSTPROCESSING.min_sky_probability).any():
        depth[is_finite] = np.median(inverse_depth[is_finite]) / inverse_depth[is_finite]
    return depth


@lru_cache(maxsize=1)
def _open_session(model: str, backend: str) -> InferenceSession:
    return InferenceSession(open_model(model), backend)
