"""The shipped image on which engines are checked and FP16 value ranges are measured."""

import cv2
import numpy as np

from dinodepth_ros.datasets.image_files import read_rgb_image
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.rectification import resize_image
from dinodepth_ros.models.model import SHIPPED_MODELS_DIRECTORY

REFERENCE_IMAGE_PATH = SHIPPED_MODELS_DIRECTORY / "reference" / "image.jpg"


def load_reference_image(size_px: Size) -> Array:
    """Return (1, H, W, 3) uint8 RGB."""
    return resize_image(read_rgb_image(REFERENCE_IMAGE_PATH), size_px)[None]


def load_calibration_images(size_px: Size) -> list[Array]:
    """Return the reference image, an underexposed copy, and an overexposed, rotated one."""
    (image,) = load_reference_image(size_px)
    overexposed = cv2.convertScaleAbs(np.rot90(image, 2), alpha=2.5)
    return [variant[None] for variant in (image, image // 6, overexposed)]
