"""Data augmentation: random virtual cameras about the same optical center, and color jitter."""

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from dinodepth_ros.datasets.depth_labels import compute_ground_masks
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size

IGNORE_LABEL = 255
COLOR_JITTER_PROBABILITY = 0.5
# These replace depth values, so that one warp resamples all labels. 0 is unlabeled.
_SKY, _NOT_SKY = -1, -2

View = tuple[Array, ...]


def sample_random_view(sample: LabeledImage, size_px: Size, rng: np.random.Generator) -> View:
    """Return the image and, at half resolution, depth (0 if unknown), sky and ground labels."""
    image, *labels = _warp_sample(sample, *_sample_camera(sample.camera_model, size_px, rng))
    view = (apply_color_jitter(image, rng), *labels)
    return _flip_horizontally(view) if rng.random() < 0.5 else view


def sample_metric_view(
    sample: LabeledImage, size_px: Size, rng: np.random.Generator, *, flip: bool
) -> View:
    """Return the arrays of `sample_random_view`, and each label's normalized image coordinates.

    The view has the sample's intrinsics. A metric model infers depth from apparent size, so a
    zoom divides the depth labels.
    """
    camera, zoom = sample.camera_model.resize_to(size_px), np.exp(max(0, rng.uniform(-0.1, 0.2)))
    focal_px = camera.focal_px[0] * zoom, camera.focal_px[1] * zoom
    angles_rad = rng.uniform(-0.4, 0.4, 2) * (1 - 1 / zoom) * size_px / camera.focal_px
    rotation = Rotation.from_euler("YXZ", [*angles_rad, rng.normal(0, 0.02)]).as_matrix()
    zoomed_camera = CameraModel(size_px, focal_px, camera.center_px)
    image, depth_m, sky, ground = _warp_sample(sample, zoomed_camera, rotation)
    if rng.random() < COLOR_JITTER_PROBABILITY:
        image = apply_color_jitter(image, rng)
    camera = camera.resize_to(get_image_size(depth_m))
    rays = (np.indices(camera.size_px).T - camera.center_px) / camera.focal_px
    rays = (rays * (-1 if flip else 1, 1)).astype(np.float32)
    view = image, (depth_m / zoom).astype(np.float32), sky, ground, rays
    return _flip_horizontally(view) if flip else view


def apply_color_jitter(image: Array, rng: np.random.Generator) -> Array:
    """Randomize saturation, white balance, exposure, gamma, blur and sensor noise."""
    saturation = 0 if rng.random() < 0.15 else rng.uniform(0.6, 1.3)
    color_matrix = saturation * np.eye(3) + (1 - saturation) * np.array([0.3, 0.59, 0.11])
    gain = np.exp(rng.normal(0, 0.25) + rng.normal(0, 0.05, (3, 1)) * (saturation > 0))
    gamma_table = 255 * np.linspace(0, 1, 256) ** np.exp(rng.normal(0, 0.2))
    image = cv2.LUT(cv2.transform(image, color_matrix * gain), gamma_table.astype(np.uint8))
    if rng.random() < 0.3:
        sigma_x, sigma_y = rng.uniform(0.2, 1.8, 2)
        image = cv2.GaussianBlur(image, (7, 7), sigma_x, sigmaY=sigma_y)
    if rng.random() < 0.3:
        noise = rng.standard_normal(image.shape[:2], dtype=np.float32) * rng.uniform(1, 7)
        image = np.clip(image + noise[..., None], 0, 255).astype(np.uint8)
    return image


def _flip_horizontally(view: View) -> View:
    return tuple(np.ascontiguousarray(array[:, ::-1]) for array in view)


def _warp_sample(sample: LabeledImage, camera: CameraModel, sample_from_view: Array) -> View:
    def warp_array(array: Array, target: CameraModel, interpolation: int, border: int) -> Array:
        source = sample.camera_model.resize_to(get_image_size(array))
        homography = source.matrix @ sample_from_view @ np.linalg.inv(target.matrix)
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpPerspective(array, homography, target.size_px, None, flags, border)

    image = warp_array(sample.image, camera, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE)
    camera = camera.resize_to((camera.size_px[0] // 2, camera.size_px[1] // 2))
    is_sky = np.isinf(labels := sample.depth_m.astype(np.float32))
    # If any sky is labeled, all other pixels are not sky. Otherwise only those with depth are.
    labels = np.where(is_sky, _SKY, np.where(labels > 0, labels, _NOT_SKY * is_sky.any()))
    labels = warp_array(labels.astype(np.float32), camera, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT)
    z_ratio = sample_from_view[2] @ np.linalg.inv(camera.matrix)  # affine in pixel coordinates
    columns, rows = np.arange(camera.size_px[0]), np.arange(camera.size_px[1])[:, None]
    depth_m = np.maximum(labels, 0) / (z_ratio[0] * columns + z_ratio[1] * rows + z_ratio[2])
    sky = np.where(labels == 0, IGNORE_LABEL, labels == _SKY).astype(np.uint8)

    ground = np.full_like(sky, IGNORE_LABEL)
    if sample.ground_plane is not None:
        plane = sample.ground_plane @ sample_from_view
        on_ground, off_ground = compute_ground_masks(depth_m, camera, plane)
        ground[on_ground], ground[off_ground] = 1, 0
    ground[labels == _SKY] = 0
    return image, depth_m.astype(np.float32), sky, ground


def _sample_camera(
    source: CameraModel, size_px: Size, rng: np.random.Generator
) -> tuple[CameraModel, Array]:
    """Zoom by up to 1.8, then rotate or crop toward a random pixel. Return the rotation too."""
    size, source_size = np.array(size_px), np.array(source.size_px)
    scale = max(size / source_size) * np.exp(max(0, rng.uniform(-0.25, 0.6)))
    focal_px = np.array(source.focal_px) * scale * np.exp(rng.normal(0, 0.03, 2))
    target_px = source_size / 2 + rng.uniform(-0.5, 0.5, 2) * (source_size - size / scale)
    x, y = (target_px - source.center_px) / source.focal_px
    center_px, angles_rad = size / 2, [np.arctan(x), -np.arctan(y)]
    if rng.random() < 0.5:
        center_px, angles_rad = center_px - focal_px * (x, y), [0, 0]
    roll_rad = rng.normal(0, rng.choice([0.02, 0.1, 0.3], p=[0.6, 0.3, 0.1]))
    camera = CameraModel(size_px, (focal_px[0], focal_px[1]), (center_px[0], center_px[1]))
    return camera, Rotation.from_euler("YXZ", [*angles_rad, roll_rad]).as_matrix()
