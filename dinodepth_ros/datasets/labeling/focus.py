"""Depth from focus, with Gaussian interpolation of the peak (Nayar and Nakagawa, 1994)."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

from dinodepth_ros.core.calibration import Calibration
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.csv_tables import normalize_file_stem, read_table
from dinodepth_ros.datasets.depth_labels import invert_depth
from dinodepth_ros.datasets.labeling import captures
from dinodepth_ros.datasets.labeling.labels import DepthLabels, create_square_kernel
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.rectification import get_image_size, limit_image_size, resize_image

TABLE_FILE, MIN_IMAGE_COUNT = "focus.csv", 5
WINDOW_SIGMA_PX = 2.5  # of the sharpness measure
MIN_PEAK_TO_NOISE_RATIO = 3.0
MIN_FIT_FRACTION = 0.25  # of the peak sharpness; lower samples are not fitted
MAX_END_FRACTION = 0.6  # of the peak sharpness, in the first and the last image
MAX_SECONDARY_PEAK_FRACTION = 0.5
MAX_RELATIVE_WIDTH = 0.8  # the full width at half maximum, over the inverse depth
MAX_RELATIVE_STEP, EDGE_WINDOW_PX = 0.09, 9  # of inverse depth, within that window


def label_from_focus_stacks(root: Path, calibration: Calibration) -> Iterator[LabeledImage]:
    for scene in captures.list_scene_directories(root):
        table_path = (scene if (scene / TABLE_FILE).exists() else root) / TABLE_FILE
        files, diopters = _read_focus_table(scene, table_path)
        rectifier = captures.create_rectifier(files[0], calibration)
        try:
            stack = list(captures.read_rectified_images(files, rectifier))
            image, labels = compute_focus_labels(stack, diopters)
        except cv2.error:
            raise DinoDepthError(f"the images in {scene} cannot be aligned") from None
        if labels.valid_mask.mean() < captures.MIN_VALID_FRACTION:
            raise DinoDepthError(
                f"{scene} has no clear focus peaks: open the aperture, move closer, use finer "
                "steps, and focus both in front of and behind the scene"
            )
        yield labels.to_labeled_image(image, rectifier)


def compute_focus_labels(stack: Sequence[Array], diopters: Array) -> tuple[Array, DepthLabels]:
    """Return the all-in-focus image and its labels, from RGB images at ascending `diopters`."""
    stack, valid_mask = _align_stack(stack)
    sharpness = np.array([_compute_sharpness(captures.to_grayscale(rgb)) for rgb in stack])
    peak_index = sharpness.argmax(axis=0)
    image = np.zeros_like(stack[0])
    for index, rgb in enumerate(stack):
        image[peak_index == index] = rgb[peak_index == index]

    peak, noise = sharpness.max(axis=0), sharpness.min(axis=0)
    inverse_depth, width = _fit_gaussian_peak(sharpness, diopters, peak_index)
    has_peak, kernel = peak > MIN_PEAK_TO_NOISE_RATIO * noise, create_square_kernel(EDGE_WINDOW_PX)
    local_max = cv2.dilate(inverse_depth * has_peak, kernel)
    local_min = cv2.erode(np.where(has_peak, inverse_depth, np.float32(np.inf)), kernel)
    valid_mask &= has_peak & (np.maximum(sharpness[0], sharpness[-1]) < MAX_END_FRACTION * peak)
    valid_mask &= cv2.medianBlur(width, 5) < MAX_RELATIVE_WIDTH * inverse_depth
    valid_mask &= _measure_secondary_peak(sharpness) < MAX_SECONDARY_PEAK_FRACTION * (peak - noise)
    valid_mask &= local_max - local_min < MAX_RELATIVE_STEP * inverse_depth
    return image, DepthLabels(invert_depth(inverse_depth), valid_mask)


def _fit_gaussian_peak(sharpness: Array, diopters: Array, peak_index: Array) -> tuple[Array, Array]:
    """Return the peak's center and width in diopters, in which defocus blur is linear.

    The fit is a parabola through the (K, H, W) log `sharpness`, by weighted least squares.
    """
    center, peak = np.clip(peak_index, 1, len(diopters) - 2), sharpness.max(axis=0)
    span = diopters[center + 1] - diopters[center - 1]
    moments, targets = np.zeros((5, *center.shape)), np.zeros((3, *center.shape))
    for index, values in enumerate(sharpness):
        x, fraction = (diopters[index] - diopters[center]) / span, values / peak
        term = 1e-3 * (np.abs(index - center) <= 1) + np.maximum(fraction - MIN_FIT_FRACTION, 0)
        for power in range(5):
            moments[power] += term
            if power < 3:
                targets[power] += term * np.log(fraction)
            term = term * x
    normal_matrix = np.moveaxis(moments, 0, -1)[..., np.add.outer(range(3), range(3))]
    coefficients = np.linalg.solve(normal_matrix, np.moveaxis(targets, 0, -1)[..., None])
    slope, curvature = coefficients[..., 1, 0], np.maximum(-coefficients[..., 2, 0], 1e-9)
    inverse_depth = diopters[center] + span * np.clip(slope / (2 * curvature), -1, 1)
    width = span * np.maximum(2 * np.sqrt(np.log(2) / curvature), 1)
    return inverse_depth.astype(np.float32), width.astype(np.float32)


def _measure_secondary_peak(sharpness: Array) -> Array:
    """Return the prominence of the second peak, which a defocused depth discontinuity causes."""
    before = np.maximum.accumulate(sharpness, axis=0)
    after = np.maximum.accumulate(sharpness[::-1], axis=0)[::-1]
    return np.asarray((np.minimum(before, after) - sharpness).max(axis=0))


def _compute_sharpness(gray: Array) -> Array:
    """Return the local energy of the Laplacian of Gaussian."""
    laplacian = cv2.Laplacian(cv2.GaussianBlur(gray / max(gray.mean(), 1), (0, 0), 0.8), -1)
    return np.asarray(cv2.GaussianBlur(laplacian**2, (0, 0), WINDOW_SIGMA_PX) + 1e-9)


def _align_stack(stack: Sequence[Array]) -> tuple[list[Array], Array]:
    """Remove focus breathing and camera shake by affine ECC (Evangelidis and Psarakis, 2008).

    Return the images, warped to the first one, and the mask of the pixels that all of them cover.
    """
    size_px = get_image_size(stack[0])
    small_px = limit_image_size(size_px, 320 * 240)
    sx, sy = np.divide(small_px, size_px)
    small_from_full = np.array([[sx, 0, (sx - 1) / 2], [0, sy, (sy - 1) / 2], [0, 0, 1]])
    small_images = (
        cv2.GaussianBlur(resize_image(captures.to_grayscale(rgb), small_px), (0, 0), 1.5)
        for rgb in stack
    )
    current_from_first, aligned, mask = np.eye(3), [stack[0]], np.ones(size_px[::-1], bool)
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-5
    flags = cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
    for (previous, current), rgb in zip(pairwise(small_images), stack[1:], strict=True):
        identity = np.eye(2, 3, dtype=np.float32)
        affine = cv2.findTransformECC(previous, current, identity, cv2.MOTION_AFFINE, criteria)[1]
        current_from_first = np.vstack([affine, [0, 0, 1]]) @ current_from_first
        warp = (np.linalg.inv(small_from_full) @ current_from_first @ small_from_full)[:2]
        aligned.append(cv2.warpAffine(rgb, warp, size_px, None, flags, cv2.BORDER_REPLICATE))
        mask &= cv2.warpAffine(np.ones_like(mask, np.uint8), warp, size_px, None, flags) > 0
    return aligned, mask


def _read_focus_table(scene: Path, table_path: Path) -> tuple[list[Path], Array]:
    """Return the image files and their inverse focus distances, in ascending order."""
    files_by_name = {
        name.lower(): file
        for file in captures.list_image_files(scene)
        for name in (normalize_file_stem(file.stem), file.name)
    }
    files: dict[float, Path] = {}  # by diopter
    for row in read_table(table_path, ("file", "focus_m")):
        if (file := files_by_name.get(normalize_file_stem(row.cells["file"]).lower())) is None:
            raise DinoDepthError(f"{row.location}: {scene} has no image {row.cells['file']}")
        diopter = 1 / row.parse_number("focus_m", positive=True, infinite=True)
        if diopter in files or file in files.values():
            raise DinoDepthError(f"{row.location} repeats an image or a focus distance")
        files[diopter] = file
    if len(files) < MIN_IMAGE_COUNT:
        raise DinoDepthError(f"{table_path} must list at least {MIN_IMAGE_COUNT} images")
    if max(files) < 0.1:
        raise DinoDepthError(f"{table_path} has no focus nearer than 10 m: give focus_m in meters")
    return [files[diopter] for diopter in sorted(files)], np.array(sorted(files))
