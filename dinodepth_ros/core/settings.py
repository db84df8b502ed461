"""Declares and validates the settings, for both ROS parameters and `--set`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.tokens import split_tokens
from dinodepth_ros.core.types import normalize_frame_id
from dinodepth_ros.geometry.arrays import Pose
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy

NO_ODOMETRY = NO_MASK = "none"
MAX_CAMERAS = 8
CAMERA_PLACEHOLDER = "{camera}"
WORLD_FRAME = "visual_odom"  # of the published visual odometry
_PARSERS: dict[type, Any] = {
    str: str,
    int: int,
    float: float,
    tuple: split_tokens,
    bool: lambda text: {"true": True, "false": False}[text.lower()],
}


def _setting(default: Any, help_text: str, **metadata: Any) -> Any:
    """`metadata` may have a `range` or `choices`, and `live` if it can change at run time."""
    return field(default=default, metadata={"help": help_text, **metadata})


@dataclass(frozen=True)
class Settings:
    image_topics: tuple[str, ...] = _setting(
        ("/camera/image_raw",), "Each camera's Image or CompressedImage topic"
    )
    odom_topic: str = _setting("/odom", "The nav_msgs/Odometry topic, or none")
    odom_frame: str = _setting("odom", "The odometry's TF frame, used while its topic is inactive")
    time_offset: float = _setting(
        0.0, "Added to each image's stamp (s)", range=(-(2.0**31), 2.0**31), live=True
    )
    model: str = _setting("lite", "A model's alias, hub name or directory, or an .onnx file")
    backend: str = _setting(
        "auto", "The inference backend", choices=("auto", "tensorrt", "cuda", "cpu")
    )
    pose_net: str = _setting("shipped", "The pose network", choices=("shipped", "model"))
    base_frame: str = _setting("", "The robot's frame; empty means the odometry's child frame")
    mount: str = _setting(
        "", "x y z roll pitch yaw of the camera in base_frame (m, rad), overriding TF", live=True
    )
    camera_height: float = _setting(
        0.0,
        "The first camera's height above the ground (m), for scale without motion; 0 is off",
        range=(0.0, 100.0),
        live=True,
    )
    range_topic: str = _setting(
        "", "A LaserScan, PointCloud2 or Range topic, for scale without motion"
    )
    calibration_file: str = _setting("", "A ROS, OpenCV or Kalibr YAML, overriding camera_info")
    mask_files: tuple[str, ...] = _setting(
        (), "For each camera, an image that is black on the robot's body, or none"
    )
    min_range: float = _setting(0.1, "Nearer depth is -Inf (m)", range=(0.0, 1000.0), live=True)
    max_range: float = _setting(80.0, "Farther depth is +Inf (m)", range=(0.1, 1000.0), live=True)
    min_obstacle_height: float = _setting(
        0.05, "Lower objects are ground (m)", range=(0.01, 10.0), live=True
    )
    max_obstacle_height: float = _setting(
        1.5, "Higher objects are not obstacles (m)", range=(0.02, 100.0), live=True
    )
    depth_pixels: int = _setting(
        640 * 480,
        "Larger images are downscaled to this many pixels",
        range=(160 * 120, 3840 * 2160),
    )
    depth_encoding: str = _setting(
        "32FC1", "Meters or millimeters", choices=("32FC1", "16UC1"), live=True
    )
    carry_forward: bool = _setting(False, "Propagate depth to the frames between inferences")
    publish_tf: bool = _setting(False, "Broadcast visual_odom to base_frame on /tf")

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if (choices := item.metadata.get("choices")) and value not in choices:
                raise DinoDepthError(f"{item.name} is {value!r}; use one of {', '.join(choices)}")
            if (bounds := item.metadata.get("range")) and not bounds[0] <= value <= bounds[1]:
                raise DinoDepthError(f"{item.name} is {value}; use {bounds[0]} to {bounds[1]}")
        if self.min_range >= self.max_range:
            raise DinoDepthError("min_range must be less than max_range")
        if self.min_obstacle_height >= self.max_obstacle_height:
            raise DinoDepthError("min_obstacle_height must be less than max_obstacle_height")
        self._validate_cameras()
        if not self.odom_topic:
            raise DinoDepthError("odom_topic is empty; name a topic, or none")
        inputs = [*self.image_topics, self.odom_topic, self.range_topic]
        if len({topic.lstrip("/") for topic in inputs}) < len(inputs):
            raise DinoDepthError("image_topics, odom_topic and range_topic must all differ")
        self.parse_extrinsics()

    def _validate_cameras(self) -> None:
        count, names = len(self.image_topics), self.camera_names
        if not 1 <= count <= MAX_CAMERAS:
            raise DinoDepthError(f"image_topics names {count} topics; use 1 to {MAX_CAMERAS}")
        if len(self.mask_files) not in (0, count):
            raise DinoDepthError(
                f"there are {len(self.mask_files)} mask_files for {count} image_topics: give one "
                f"for each, or {NO_MASK} for a camera without a mask"
            )
        if self.is_rig and (not all(names) or len(set(names)) < count):
            raise DinoDepthError(
                "each of image_topics needs a namespace of its own, as in /front/image_raw and "
                "/rear/image_raw, for its camera_info and its outputs"
            )
        if self.is_rig and self.mount:
            raise DinoDepthError("mount is for one camera: publish those of a rig in TF")

    @property
    def is_rig(self) -> bool:
        return len(self.image_topics) > 1

    @property
    def camera_names(self) -> list[str]:
        """The image topics' namespaces."""
        topics = (topic.removesuffix("/compressed") for topic in self.image_topics)
        return [topic.rpartition("/")[0].strip("/") for topic in topics]

    def select_camera(self, index: int) -> "Settings":
        """Return single-camera settings for `image_topics[index]`."""
        name = self.camera_names[index].replace("/", "_")
        return replace(
            self,
            image_topics=self.image_topics[index : index + 1],
            mask_files=self.mask_files[index : index + 1],
            calibration_file=self.calibration_file.replace(CAMERA_PLACEHOLDER, name),
            camera_height=0.0 if index else self.camera_height,
        )

    @property
    def has_motion_independent_scale(self) -> bool:
        return bool(self.camera_height or self.range_topic or self.is_rig)

    @property
    def has_scale_source(self) -> bool:
        has_odometry = self.odom_topic != NO_ODOMETRY
        return has_odometry or self.has_motion_independent_scale or self.pose_net == "model"

    @property
    def uses_pose_network_scale(self) -> bool:
        """A learned scale applies only to the trajectory, and only without another source."""
        is_only_source = self.odom_topic == NO_ODOMETRY and not self.has_motion_independent_scale
        return is_only_source and self.pose_net == "model"

    def is_odom_frame(self, frame: str) -> bool:
        """Match `odom_frame`, with or without a robot's prefix."""
        name = normalize_frame_id(self.odom_frame)
        return frame == name or (frame.endswith((f"/{name}", f"_{name}")) and frame != WORLD_FRAME)

    def parse_extrinsics(self) -> Pose | None:
        """Return the pose of the camera's optical frame, or None if `mount` is empty."""
        if not self.mount:
            return None
        try:
            values = [float(token) for token in split_tokens(self.mount)]
        except ValueError:
            values = []
        if len(values) != 6 or not all(map(math.isfinite, values)):
            raise DinoDepthError(f"mount is {self.mount!r}; use six numbers: x y z roll pitch yaw")
        if max(map(abs, values[3:])) > 2 * math.pi:
            raise DinoDepthError(f"mount is {self.mount!r}; its angles must be in radians")
        base_from_camera: Pose = from_xyz_rpy(values) @ BODY_FROM_OPTICAL
        return base_from_camera


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Build settings from ROS parameter values or command-line text."""
    defaults = {item.name: item.default for item in fields(Settings)}
    parsed: dict[str, Any] = {}
    for name, value in values.items():
        if name not in defaults:
            raise DinoDepthError(f"there is no setting {name!r}; there are: {', '.join(defaults)}")
        if name == "mask_files":  # a path may contain spaces
            paths = value.strip("[] ").split(",") if isinstance(value, str) else map(str, value)
            parsed[name] = tuple(filter(None, (path.strip(" '\"") for path in paths)))
            continue
        value_type = type(defaults[name])
        text = str(value) if isinstance(value, str | int | float) else " ".join(map(str, value))
        try:
            parsed[name] = _PARSERS[value_type](text.strip())
        except (KeyError, ValueError):
            raise DinoDepthError(f"{name} is {text!r}, not a valid {value_type.__name__}") from None
    return Settings(**parsed)
