"""Runs the network on one image of any size, without a calibration."""

from functools import partial

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.rectification import compute_aspect_ratio_mismatch, get_image_size
from dinodepth_ros.inference.session import InferenceSession

COMMON_SIZES_PX = (1000, 300), (1280, 720), (640, 480), (480, 640)  # only aspect ratios matter
MAX_MISMATCH = 1.4  # the largest that COMMON_SIZES_PX leave between them


def predict_single_image(session: InferenceSession, rgb: Array) -> dict[str, Array]:
    """Stretch `rgb` to one of a few aspect ratios, since each new one costs an export."""
    spec = session.model.spec
    compute_mismatch = partial(compute_aspect_ratio_mismatch, get_image_size(rgb))
    nearest_px = min(spec.exported_px or COMMON_SIZES_PX, key=compute_mismatch)
    is_unsupported = spec.exported_px and compute_mismatch(nearest_px) > MAX_MISMATCH
    # Without a size, `prepare_inputs` raises the error that lists the exported ones.
    return session.run(spec.prepare_inputs(rgb, None if is_unsupported else nearest_px))
