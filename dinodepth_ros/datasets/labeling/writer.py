"""Writes labeled images as a training directory, with a preview."""

from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from dinodepth_ros.core.files import create_output
from dinodepth_ros.datasets.depth_labels import invert_depth
from dinodepth_ros.datasets.image_files import write_image
from dinodepth_ros.datasets.labeled_directory import read_labeled_images, write_labeled_images
from dinodepth_ros.datasets.labeling.labels import create_square_kernel
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.depth.postprocessing import colorize_depth
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.rectification import resize_image

PREVIEW_FILE, PREVIEW_ROW_COUNT, PREVIEW_WIDTH_PX = "preview.jpg", 4, 640
SPARSE_FRACTION = 0.05  # of the pixels; sparser labels are dilated in the preview


def write_labeled_dataset(directory: Path, samples: Iterable[LabeledImage], source: str) -> int:
    """Create `directory` atomically, and return the number of images."""
    with create_output(directory) as path:
        progress = tqdm(samples, unit="image", leave=False, delay=1, disable=None)
        write_labeled_images(path, progress, source)
        written = read_labeled_images(path)  # the preview shows what training will read
        indices = np.unique(np.linspace(0, len(written) - 1, PREVIEW_ROW_COUNT).round().astype(int))
        rows = [_render_preview_row(written[index]) for index in indices.tolist()]
        write_image(path / PREVIEW_FILE, np.vstack(rows))
    return len(written)


def _render_preview_row(sample: LabeledImage) -> Array:
    """Return the image next to an overlay of its labels: near is red, far blue, and sky white."""
    depth_m, (height, width) = sample.depth_m, sample.image.shape[:2]
    size_px = PREVIEW_WIDTH_PX, round(height * PREVIEW_WIDTH_PX / width)
    image, has_label = resize_image(sample.image, size_px), depth_m > 0
    inverse_depth: Array = np.where(np.isinf(depth_m), np.float32(-1), invert_depth(depth_m))
    if has_label.mean() < SPARSE_FRACTION:
        inverse_depth = cv2.dilate(inverse_depth, create_square_kernel(2))
    inverse_depth = cv2.resize(inverse_depth, size_px, interpolation=cv2.INTER_NEAREST_EXACT)
    is_finite, is_sky = inverse_depth > 0, inverse_depth < 0
    overlay = np.repeat(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None] // 2, 3, axis=2)
    overlay[is_finite] = colorize_depth(inverse_depth, is_sky, size_px)[is_finite]
    overlay[is_sky] = 255
    if len(finite_m := depth_m[has_label & np.isfinite(depth_m)]):
        text = f"{finite_m.min():.2f} to {finite_m.max():.2f} m, {has_label.mean():.1%} labeled"
        overlay[:22, :330] = 0
        cv2.putText(overlay, text, (6, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255))
    return np.hstack([image, overlay])
