"""Depth from Gray-coded structured light (Inokuchi et al., 1984)."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import yaml

from dinodepth_ros.core.calibration import Calibration, read_calibration
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import create_output, expand_user_path
from dinodepth_ros.datasets.depth_labels import invert_depth
from dinodepth_ros.datasets.labeling import captures
from dinodepth_ros.datasets.labeling.labels import DepthLabels
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.geometry.arrays import Array, Pose, Size
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import make_pose

MIN_BASELINE_M, MAX_BASELINE_M = 0.005, 3.0
MIN_CONTRAST = 12  # gray levels between the white and the black pattern
MIN_BIT_CONTRAST_FRACTION = 0.25  # of that contrast, between a pattern and its inverse
MAX_EPIPOLAR_ERROR_PX = 2.0  # in the projector
MAX_RELATIVE_UNCERTAINTY = 0.03
MIN_INLIER_FRACTION = 0.6  # of the decoded pixels; less indicates a wrong calibration or order
MIN_AMBIENT_LEVEL = 60  # the mean gray level above which the black pattern's capture is the image


@dataclass(frozen=True)
class Projector:
    camera_model: CameraModel
    projector_from_camera: Pose


def read_projector(path: Path) -> Projector:
    """Read a camera calibration file that also has `R` and `T` from cv2.stereoCalibrate."""
    calibration = read_calibration(str(path), "")
    text = expand_user_path(path).read_bytes().replace(b"%YAML:", b"#")  # OpenCV's invalid header
    document = next(filter(None, yaml.load_all(text, yaml.BaseLoader)))
    try:
        rotation, translation_m = (
            np.array(value["data"] if isinstance(value, dict) else value, float).ravel()
            for value in (document["R"], document["T"])
        )
        matrix = cv2.Rodrigues(rotation)[0] if len(rotation) == 3 else rotation.reshape(3, 3)
        pose = make_pose(matrix, translation_m.reshape(3))
    except (KeyError, TypeError, ValueError):
        raise DinoDepthError(f"{path} needs R with 9 or 3 numbers, and T with 3") from None
    if not np.allclose(matrix @ matrix.T, np.eye(3), atol=0.01):
        raise DinoDepthError(f"{path}: R is not a rotation")
    if not MIN_BASELINE_M < (baseline_m := np.linalg.norm(translation_m)) < MAX_BASELINE_M:
        raise DinoDepthError(f"{path}: the norm of T is {baseline_m:.3g}; give it in meters")
    return Projector(calibration.create_camera_model(calibration.size_px, rectified=False), pose)


def generate_patterns(size_px: Size) -> Iterator[Array]:
    """Yield white, black, then each bit and its inverse: columns before rows, highest bit first."""
    shape = size_px[::-1]
    yield from (np.full(shape, level, np.uint8) for level in (255, 0))
    for index, side_px in zip(np.indices(shape)[::-1], size_px, strict=True):
        for bit in reversed(range(_count_bits(side_px))):
            stripes = ((index ^ index >> 1) >> bit & 1).astype(np.uint8) * np.uint8(255)
            yield from (stripes, ~stripes)


def write_patterns(directory: Path, size_px: Size) -> int:
    """Return the number of patterns."""
    with create_output(directory) as path:
        path.mkdir()
        for index, pattern in enumerate(generate_patterns(size_px)):
            (path / f"{index:02d}.png").write_bytes(cv2.imencode(".png", pattern)[1].tobytes())
    return _count_patterns(size_px)


def label_from_gray_codes(
    root: Path, calibration: Calibration, projector: Projector
) -> Iterator[LabeledImage]:
    for scene in captures.list_scene_directories(root):
        files, (width, height) = captures.list_image_files(scene), projector.camera_model.size_px
        if len(files) != (count := _count_patterns((width, height))):
            raise DinoDepthError(
                f"{scene} has {len(files)} images, and a {width}x{height} projector has {count} "
                "patterns: capture each once"
            )
        rectifier = captures.create_rectifier(files[0], calibration)
        white, black = captures.read_rectified_images(files[:2], rectifier)
        try:
            images = map(captures.to_grayscale, captures.read_rectified_images(files, rectifier))
            labels = compute_gray_code_labels(images, rectifier.pinhole_model, projector)
        except DinoDepthError as error:
            raise DinoDepthError(f"{scene}: {error}") from None
        image = black if black.mean() > MIN_AMBIENT_LEVEL else white
        yield labels.to_labeled_image(image, rectifier)


def compute_gray_code_labels(
    images: Iterator[Array], pinhole: CameraModel, projector: Projector
) -> DepthLabels:
    """`images` are the rectified, grayscale, float captures of `generate_patterns`."""
    contrast, size_px = next(images) - next(images), projector.camera_model.size_px
    (x, x_uncertainty), (y, y_uncertainty) = (_decode_axis(images, contrast, n) for n in size_px)
    projector_px, uncertainty_px = np.dstack([x, y]), np.maximum(x_uncertainty, y_uncertainty)
    is_decoded = (contrast > MIN_CONTRAST) & (projector_px < size_px).all(axis=2)
    is_decoded &= uncertainty_px < max(size_px) / 50
    if is_decoded.mean() < captures.MIN_VALID_FRACTION:
        raise DinoDepthError(
            "the patterns cannot be decoded: dim the room, fix the exposure, and keep their order"
        )
    camera_px, uncertainty_px = np.argwhere(is_decoded)[:, ::-1], uncertainty_px[is_decoded]
    values, slope, error_px = _triangulate_pixels(
        camera_px, projector_px[is_decoded], pinhole, projector
    )
    is_inlier = (error_px < MAX_EPIPOLAR_ERROR_PX + uncertainty_px / 2) & (values > 0)
    if is_inlier.mean() < MIN_INLIER_FRACTION:
        raise DinoDepthError(
            f"only {is_inlier.mean():.0%} of the decoded pixels fit the calibration: check that R "
            "and T map the camera's frame to the projector's, and the order of the images"
        )
    is_precise = slope * (uncertainty_px + 1) / 2 < MAX_RELATIVE_UNCERTAINTY * values
    inverse_depth = np.zeros(contrast.shape, np.float32)
    inverse_depth[is_decoded] = values * (is_inlier & is_precise)
    # A pixel on a depth discontinuity can decode to a depth that neither surface has.
    deviation = np.abs(cv2.medianBlur(inverse_depth, 3) - inverse_depth)
    valid_mask = deviation < MAX_RELATIVE_UNCERTAINTY * inverse_depth
    if valid_mask.mean() < captures.MIN_VALID_FRACTION:
        raise DinoDepthError("the camera-projector baseline is too short for this distance")
    return DepthLabels(invert_depth(inverse_depth), valid_mask)


def _count_bits(side_px: int) -> int:
    return (side_px - 1).bit_length()


def _count_patterns(size_px: Size) -> int:
    return 2 + 2 * sum(map(_count_bits, size_px))


def _decode_axis(images: Iterator[Array], contrast: Array, side_px: int) -> tuple[Array, Array]:
    """Return the projector's column or row, and the maximum error from one low-contrast bit."""
    index, unreliable_masks = np.zeros(contrast.shape, np.int32), []
    for _ in range(_count_bits(side_px)):
        difference = next(images) - next(images)
        index = index << 1 | (index & 1) ^ (difference > 0)
        unreliable_masks.append(np.abs(difference) < MIN_BIT_CONTRAST_FRACTION * contrast)
    error_px = np.zeros_like(index)
    for bit, mask in enumerate(reversed(unreliable_masks)):  # a Gray bit flips all lower bits too
        error_px = np.maximum(error_px, mask * np.abs((index ^ (2 << bit) - 1) - index))
    return index, error_px


def _triangulate_pixels(
    camera_px: Array, projector_px: Array, pinhole: CameraModel, projector: Projector
) -> tuple[Array, Array, Array]:
    """Return inverse depth, its derivative per projector pixel, and the epipolar error."""
    pose, model = projector.projector_from_camera, projector.camera_model
    rays, beams = pinhole.unproject_pixels(camera_px), model.unproject_pixels(projector_px)
    rays, normalized = (rays / rays[:, 2:]) @ pose[:3, :3].T, beams[:, :2] / beams[:, 2:]
    # ray + inverse_depth * translation projects to `normalized`: two equations in one unknown.
    jacobian = pose[:2, 3] - normalized * pose[2, 3]
    disparity = normalized * rays[:, 2:] - rays[:, :2]
    norm = np.maximum(np.linalg.norm(jacobian, axis=1), 1e-9)
    inverse_depth = (jacobian * disparity).sum(axis=1) / norm**2
    px_per_unit = model.focal_px[0] / np.maximum(rays[:, 2] + inverse_depth * pose[2, 3], 1e-9)
    error_px = np.linalg.norm(disparity - inverse_depth[:, None] * jacobian, axis=1) * px_per_unit
    return inverse_depth, 1 / (norm * px_per_unit), error_px
