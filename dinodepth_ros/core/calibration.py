"""Camera calibrations: ROS's CameraInfo, files of ROS, OpenCV, RTAB-Map or Kalibr, and masks."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import expand_user_path
from dinodepth_ros.geometry.arrays import Array, Pose, Size
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.geometry.se3 import make_pose

_PINHOLE_MODELS = {"plumbbob", "rationalpolynomial", "radtan", "radialtangential", "brownconrady"}
_FISHEYE_MODELS = {"equidistant", "equi", "fisheye", "kannalabrandt"}
_MIN_FOCAL_PER_WIDTH, _MAX_FOCAL_PER_WIDTH = 0.05, 200  # otherwise a placeholder, or not in pixels
# Four coefficients without a model name are equidistant if both are implausible for a pinhole.
_MIN_PINHOLE_FOCAL_PER_WIDTH, _MAX_TANGENTIAL_COEFFICIENT = 0.36, 0.002
# Of the principal point from the image center, as a fraction of the width or height.
_MAX_CENTER_OFFSET, _MAX_CENTER_OFFSET_WITHOUT_SIZE = 0.09, 0.06
_MAX_FILE_BYTES = 2**20
_MIN_MASK_VALID_FRACTION, _MAX_MASK_ASPECT_RATIO_ERROR = 0.05, 0.02


@dataclass(frozen=True)
class Calibration:
    """As in a CameraInfo, zeros mean unset."""

    size_px: Size
    k: Sequence[float]  # 3x3, row-major
    distortion_model: str
    d: Sequence[float]
    p: Sequence[float] = (0,) * 12  # 3x4, of the rectified image
    roi_px: tuple[int, int, int, int] = (0, 0, 0, 0)  # x, y, width, height, before binning
    binning: tuple[int, int] = (0, 0)
    r: Sequence[float] = (0,) * 9  # 3x3, rectified_from_raw

    @property
    def is_uncalibrated(self) -> bool:
        return not (self.k[0] > 1 or self.p[0] > 1)  # some drivers publish an identity matrix

    def compute_pair_from_camera(self, *, rectified: bool) -> Pose | None:
        """Return the pose in a stereo pair's first rectified camera, if `r` and `p` define one."""
        p, r = self.p, np.reshape(self.r, (3, 3))
        if rectified or not (r.any() or any(self.d)):
            r = np.eye(3)
        if not (min(p[0], p[5]) > 1 and math.isfinite(sum(p) + r.sum())):
            return None
        is_rotation = np.abs(r @ r.T - np.eye(3)).max() < 0.01 and r.trace() > 1.5
        return make_pose(r, (-p[3] / p[0], -p[7] / p[5], 0)) if is_rotation else None

    def create_camera_model(self, image_size_px: Size, *, rectified: bool) -> CameraModel:
        """The image may be a cropped, binned or scaled version of the calibrated one."""
        pinhole = self._create_pinhole(image_size_px, rectified)
        camera = pinhole if rectified else self._add_distortion(pinhole)
        camera = self._crop_to_roi(camera, image_size_px)
        width, height = camera.size_px
        binned_px = width / (self.binning[0] or 1), height / (self.binning[1] or 1)
        sizes_px = camera.size_px, binned_px  # some drivers report a size that is already binned
        if min(abs(h * image_size_px[0] / w - image_size_px[1]) for w, h in sizes_px) > 1.5:
            raise DinoDepthError(
                f"the calibration is for {width}x{height} but the image is "
                f"{image_size_px[0]}x{image_size_px[1]}: calibrate at this size"
            )
        return camera.resize_to(image_size_px)

    def _create_pinhole(self, image_size_px: Size, rectified: bool) -> CameraModel:
        k, p = self.k, self.p
        use_p = p[0] and (rectified or not (k[0] or any(self.d)))
        fx, cx, fy, cy = (p[0], p[2], p[5], p[6]) if use_p else (k[0], k[2], k[4], k[5])
        has_size = min(self.size_px) > 0
        width, height = self.size_px if has_size else image_size_px
        is_valid = all(_MIN_FOCAL_PER_WIDTH < f / width < _MAX_FOCAL_PER_WIDTH for f in (fx, fy))
        if not is_valid or not math.isfinite(cx + cy + sum(self.d)):
            raise DinoDepthError(
                f"the camera is not calibrated (its focal length is {fx:g} x {fy:g} pixels): "
                "calibrate it with camera_calibration, or set calibration_file"
            )
        # A wrong size scales both coordinates of the principal point equally; a crop seldom does.
        x, y = cx / width, cy / height
        offsets = abs(x - 0.5), abs(y - 0.5)
        is_scaled = min(offsets) > _MAX_CENTER_OFFSET and abs(x - y) <= 0.15 * abs(x)
        if is_scaled or (max(offsets) > _MAX_CENTER_OFFSET_WITHOUT_SIZE and not has_size):
            raise DinoDepthError(
                f"the calibration's principal point, ({cx:.0f}, {cy:.0f}), is not that of a "
                f"{width}x{height} image: specify the calibrated image size, or recalibrate"
            )
        return CameraModel((width, height), (fx, fy), (cx, cy))

    def _add_distortion(self, pinhole: CameraModel) -> CameraModel:
        model = re.sub("[^a-z]", "", self.distortion_model.lower())
        if model in ("", "none", "pinhole") and not any(self.d):
            return pinhole
        if not model and len(self.d) == 4:
            is_wide = pinhole.focal_px[0] < _MIN_PINHOLE_FOCAL_PER_WIDTH * pinhole.size_px[0]
            if not (is_wide and max(map(abs, self.d[2:])) > _MAX_TANGENTIAL_COEFFICIENT):
                raise DinoDepthError(
                    "the calibration has four distortion coefficients and no distortion_model: "
                    "set it to equidistant for a fisheye, or else to plumb_bob"
                )
            model = "equidistant"
        is_fisheye = model in _FISHEYE_MODELS
        is_supported = is_fisheye or model in {*_PINHOLE_MODELS, ""}
        if not is_supported or any(self.d[4 if is_fisheye else 8 :]):
            raise DinoDepthError(
                f"distortion model {self.distortion_model!r} with {len(self.d)} coefficients is "
                "not supported; use plumb_bob, rational_polynomial or equidistant"
            )
        return replace(pinhole, distortion=tuple(self.d[:8]), is_fisheye=is_fisheye)

    def _crop_to_roi(self, camera: CameraModel, image_size_px: Size) -> CameraModel:
        (x, y, width, height), (full_width, full_height) = self.roi_px, camera.size_px
        if not (width and height) or (width, height) == camera.size_px:  # calibrated after cropping
            return camera
        if x + width > full_width or y + height > full_height or image_size_px[0] > width:
            raise DinoDepthError(
                f"the calibration's region, {width}x{height} at ({x}, {y}) of {full_width}x"
                f"{full_height}, does not fit the {image_size_px[0]}x{image_size_px[1]} image: "
                "correct the roi in camera_info"
            )
        center_px = camera.center_px[0] - x, camera.center_px[1] - y
        return replace(camera, size_px=(width, height), center_px=center_px)


def split_calibration_name(name: str) -> tuple[Path, str]:
    """Split `[file://]PATH[#camN]` into the path and the Kalibr camera name, or ""."""
    path, camera_name = re.findall(r"^(?:file://)?(.*?)(?:#(cam\d+))?$", name, re.DOTALL)[0]
    return expand_user_path(path), camera_name


def read_calibration(name: str, image_topic: str) -> Calibration:
    """From a Kalibr chain, select the camera after the `#` in `name`, or that of `image_topic`."""
    path, camera_name = split_calibration_name(name)
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError("it is over 1 MB")
        # OpenCV's first line is invalid YAML. BaseLoader constructs only str, list and dict.
        documents = yaml.load_all(data.replace(b"%YAML:", b"#"), yaml.BaseLoader)
        content: Any = next(filter(None, documents), {})
        if not isinstance(content, dict):
            raise ValueError("it is not a YAML mapping")
        chain = {key: value for key, value in content.items() if re.fullmatch(r"cam\d+", key)}
        if chain or camera_name:
            calibration = _parse_kalibr(_select_kalibr_camera(chain, camera_name, image_topic))
        else:
            calibration = _parse_matrices(content)
        uncropped = replace(calibration, roi_px=(0, 0, 0, 0))
        uncropped.create_camera_model(calibration.size_px, rectified=False)  # validates it
    except OSError as error:
        raise DinoDepthError(f"cannot read calibration_file {path}: {error.strerror}") from None
    except DinoDepthError as error:
        raise DinoDepthError(f"{path}: {error}") from None
    except (yaml.YAMLError, TypeError, ValueError, OverflowError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise DinoDepthError(f"{path} is not a calibration file: {cause}") from None
    return calibration


def _parse_matrices(content: dict[str, Any]) -> Calibration:
    """The one-letter keys are those of a CameraInfo from `ros2 topic echo`."""
    is_ros = "projection_matrix" in content
    roi = dict(content.get("roi", {}))
    x, y, width, height = (int(roi.get(k, 0)) for k in ("x_offset", "y_offset", "width", "height"))
    has_p, r_keys = is_ros or "p" in content, ("rectification_matrix", "r")
    r = _parse_numbers(content, *r_keys) if any(map(content.get, r_keys)) else []
    return Calibration(
        size_px=_parse_size(content),
        k=_parse_numbers(content, "camera_matrix", "k", count=9),
        distortion_model=_parse_string(content, "distortion_model") or "plumb_bob" * is_ros,
        d=_parse_numbers(content, "distortion_coefficients", "d", "dist_coeffs"),
        p=_parse_numbers(content, "projection_matrix", "p", count=12) if has_p else (0,) * 12,
        roi_px=(x, y, width, height),
        binning=(int(content.get("binning_x", 0)), int(content.get("binning_y", 0))),
        r=r if len(r) == 9 else (0,) * 9,
    )


def _parse_kalibr(camera: dict[str, Any]) -> Calibration:
    if (model := _parse_string(camera, "camera_model").lower()) != "pinhole":
        raise DinoDepthError(f"camera_model {model!r} is not supported; calibrate as pinhole")
    fx, fy, cx, cy = _parse_numbers(camera, "intrinsics", count=4)
    return Calibration(
        size_px=_parse_size(camera),
        k=(fx, 0, cx, 0, fy, cy, 0, 0, 1),
        distortion_model=_parse_string(camera, "distortion_model"),
        d=_parse_numbers(camera, "distortion_coeffs"),
    )


def _select_kalibr_camera(chain: dict[str, Any], name: str, image_topic: str) -> dict[str, Any]:
    topics = {key: _parse_string(dict(value), "rostopic") for key, value in chain.items()}
    base_topic = image_topic.removesuffix("/compressed").strip("/")
    by_topic = [key for key, topic in topics.items() if topic.strip("/") == base_topic]
    by_namespace = [key for key in chain if key in base_topic.split("/")]
    for keys in [[name]] if name else [by_topic, by_namespace, list(chain)]:
        if len(keys) == 1 and keys[0] in chain:
            return dict(chain[keys[0]])
    choices = ", ".join(f"#{key} ({topic})" for key, topic in topics.items())
    raise DinoDepthError(
        f"it has no camera for {name or image_topic}; add one to the file's name: {choices}"
    )


def _parse_size(content: dict[str, Any]) -> Size:
    if "resolution" in content:
        width, height = _parse_numbers(content, "resolution", count=2)
    else:
        (width,) = _parse_numbers(content, "image_width", "width", count=1)
        (height,) = _parse_numbers(content, "image_height", "height", count=1)
    if min(width, height) < 1:
        raise ValueError("its image size is zero")
    return int(width), int(height)


def _parse_string(content: dict[str, Any], key: str) -> str:
    if not isinstance(value := content.get(key, ""), str):
        raise ValueError(f"{key} is not a string")
    return value.strip()


def _parse_numbers(content: dict[str, Any], *keys: str, count: int = 0) -> list[float]:
    """Flatten the scalar, list, list of rows or `data` matrix under the first of `keys` present."""
    value = next((content[key] for key in keys if key in content), None)
    value = value.get("data") if isinstance(value, dict) else value
    if value is None:
        raise ValueError(f"it lacks {keys[0]}")
    rows = [row if isinstance(row, list) else [row] for row in value[:20]]
    try:
        numbers = [float(value)] if isinstance(value, str) else [float(x) for r in rows for x in r]
    except (TypeError, ValueError):
        raise ValueError(f"{keys[0]} has non-numeric values") from None
    if count and len(numbers) != count:
        raise ValueError(f"{keys[0]} has {len(numbers)} numbers, not {count}")
    return numbers


def read_mask(name: str) -> Array:
    """Return a mask that is True on bright or transparent pixels, and False on the robot's body."""
    path = expand_user_path(name)
    try:
        data = np.fromfile(path, np.uint8)
    except OSError as error:
        raise DinoDepthError(f"cannot read the mask {path}: {error.strerror}") from None
    image = cv2.imdecode(data, cv2.IMREAD_UNCHANGED) if len(data) else None
    if image is None:
        raise DinoDepthError(f"the mask {path} is not a readable image")
    color, alpha = np.split(np.atleast_3d(image), [3], axis=2)
    is_transparent = (alpha < alpha.max(initial=0) / 2).any(axis=2)
    valid_mask: Array = (color.max(axis=2) > color.max() / 2) | is_transparent
    if valid_mask.mean() < _MIN_MASK_VALID_FRACTION:
        raise DinoDepthError(f"the mask {path} hides all: make it white where the scene is")
    return valid_mask


def validate_mask(valid_mask: Array, image_size_px: Size) -> None:
    width, height = get_image_size(valid_mask)
    if abs(width / height * image_size_px[1] / image_size_px[0] - 1) > _MAX_MASK_ASPECT_RATIO_ERROR:
        raise DinoDepthError(
            f"the mask is {width}x{height} but the image is {image_size_px[0]}x{image_size_px[1]}: "
            "create it from one of this camera's images"
        )
