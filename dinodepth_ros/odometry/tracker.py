"""KLT feature tracking: corners (Shi and Tomasi, 1994), pyramidal Lucas-Kanade (Bouguet, 2000)."""

import cv2
import numpy as np

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.odometry.parameters import COARSE_TRACKER, TRACKER, TrackerParameters

_PATCH_PX = np.array(
    np.meshgrid(TRACKER.patch_offsets_px, TRACKER.patch_offsets_px, indexing="ij"), np.float32
).reshape(2, -1)


def preprocess_tracking_image(rgb: Array) -> Array:
    """Return a high-pass filtered gray image, so that exposure changes do not bias the tracks."""
    gray, gain = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), TRACKER.high_pass_gain
    local_mean = cv2.blur(gray, TRACKER.high_pass_size_px)
    return cv2.addWeighted(gray, 1.0, local_mean, -gain, round(128 * gain))


def compute_trackable_mask(valid_mask: Array) -> Array:
    """Erode `valid_mask` to where a tracking window contains only valid pixels."""
    kernel = np.ones((2 * TRACKER.border_px + 1,) * 2, np.uint8)
    return cv2.erode(
        valid_mask.astype(np.uint8), kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,)
    )


def track_features(
    previous_image: Array,
    image: Array,
    previous_px: Array,
    predicted_px: Array,
    mask: Array,
    parameters: TrackerParameters = TRACKER,
) -> tuple[Array, Array]:
    """Track (N, 2) `previous_px`, initialized at `predicted_px`.

    Return the (N, 2) positions and an (N,) mask of the tracks that lie inside `mask` and pass the
    forward-backward (Kalal et al., 2010) and normalized cross-correlation checks.
    """
    if not len(previous_px):
        return previous_px, np.zeros(0, dtype=bool)
    pixels, has_forward = _compute_flow(
        previous_image,
        image,
        previous_px,
        predicted_px,
        parameters.forward_pyramid_level,
        parameters,
    )
    backward_px, has_backward = _compute_flow(
        image, previous_image, pixels, previous_px, parameters.backward_pyramid_level, parameters
    )
    x, y = np.clip(np.nan_to_num(pixels), 0, np.array(mask.shape[::-1]) - 1).astype(int).T
    products = _extract_patches(previous_image, previous_px) * _extract_patches(image, pixels)
    is_valid = has_forward & has_backward & (mask[y, x] > 0)
    error_px = np.linalg.norm(backward_px - previous_px, axis=1)
    is_valid &= error_px < parameters.max_forward_backward_px
    return pixels.astype(float), is_valid & (products.sum(axis=1) > parameters.min_correlation)


def track_features_multiscale(
    previous_image: Array, image: Array, previous_px: Array, predicted_px: Array, mask: Array
) -> tuple[Array, Array]:
    """Like `track_features`. If most tracks fail, track those again at half resolution.

    In a noisy or motion-blurred image, only a larger window contains enough texture.
    """
    pixels, is_tracked = track_features(previous_image, image, previous_px, predicted_px, mask)
    if is_tracked.sum() >= TRACKER.coarse_tracked_fraction * len(previous_px):
        return pixels, is_tracked
    failed = np.flatnonzero(~is_tracked)
    coarse_px, is_tracked[failed] = track_features(
        _halve_image(previous_image),
        _halve_image(image),
        (previous_px[failed] - 0.5) / 2,
        (predicted_px[failed] - 0.5) / 2,
        mask[::2, ::2],
        COARSE_TRACKER,
    )
    pixels[failed] = 2 * coarse_px + 0.5
    return pixels, is_tracked


def detect_corners(
    image: Array, tracked_px: Array, mask: Array, max_count: int = TRACKER.max_track_count
) -> Array:
    """Return at most one corner per grid cell, away from `tracked_px`, which `max_count` counts."""
    half = _halve_image(image)
    (height, width), response = half.shape, cv2.cornerMinEigenVal(half, 3)
    cell_area = half.size / (TRACKER.cells_per_track * max_count)
    cell_px = max(TRACKER.min_cell_px, round(cell_area**0.5))
    row_count, column_count = height // cell_px, width // cell_px
    is_free = mask[::2, ::2][:height, :width].copy()
    for x, y in (tracked_px / 2).astype(int).tolist():
        cv2.circle(is_free, (x, y), round(cell_px * TRACKER.exclusion_radius_cells), (0,), -1)
    is_peak = response >= cv2.dilate(response, np.ones(TRACKER.suppression_size_px, np.uint8))
    cells = (response * (is_free & is_peak))[: row_count * cell_px, : column_count * cell_px]
    cells = cells.reshape(row_count, cell_px, column_count, cell_px).swapaxes(1, 2)
    cells = cells.reshape(row_count * column_count, -1)
    max_response = cells.max(axis=1)
    selected = np.argsort(-max_response)[: max(0, max_count - len(tracked_px))]
    selected = selected[max_response[selected] > TRACKER.min_eigenvalue]
    row, column = np.divmod(selected, column_count)
    y, x = np.divmod(cells[selected].argmax(axis=1), cell_px)
    return np.asarray(np.column_stack([column * cell_px + x, row * cell_px + y]) * 2 + 0.5)


def _halve_image(image: Array) -> Array:
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _compute_flow(
    source: Array,
    target: Array,
    source_px: Array,
    predicted_px: Array,
    max_level: int,
    parameters: TrackerParameters,
) -> tuple[Array, Array]:
    criteria_type = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS
    target_px, status, _ = cv2.calcOpticalFlowPyrLK(
        source,
        target,
        source_px.astype(np.float32),
        predicted_px.astype(np.float32),
        winSize=parameters.window_size_px,
        maxLevel=max_level,
        criteria=(criteria_type, parameters.max_iteration_count, parameters.convergence_px),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    return target_px, status.ravel() > 0


def _extract_patches(image: Array, pixels: Array) -> Array:
    """Return a subsampled patch around each of `pixels`, with zero mean and unit norm."""
    x, y = pixels.T.astype(np.float32)[..., None] + _PATCH_PX[:, None]
    patches = cv2.remap(image, x, y, cv2.INTER_LINEAR).astype(np.float32)
    patches -= patches.mean(axis=1, keepdims=True)
    return np.asarray(patches / (np.linalg.norm(patches, axis=1, keepdims=True) + 1e-3))
