"""Message type names, and the naming conventions of camera topics."""

from collections.abc import Sequence

IMAGE_TYPE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE_TYPE = "sensor_msgs/msg/CompressedImage"
IMAGE_TYPES = (IMAGE_TYPE, COMPRESSED_IMAGE_TYPE)
CAMERA_INFO_TYPE = "sensor_msgs/msg/CameraInfo"
POINT_CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
LASER_SCAN_TYPE = "sensor_msgs/msg/LaserScan"
BOOL_TYPE = "std_msgs/msg/Bool"
RANGE_TYPES = (LASER_SCAN_TYPE, POINT_CLOUD_TYPE, "sensor_msgs/msg/Range")
ODOMETRY_TYPE = "nav_msgs/msg/Odometry"
TF_TYPE = "tf2_msgs/msg/TFMessage"
DIAGNOSTICS_TYPE = "diagnostic_msgs/msg/DiagnosticArray"

NODE_NAME = "dinodepth"


def get_image_types(image_topic: str) -> tuple[str, ...]:
    """Return both image types, the more likely one first."""
    return IMAGE_TYPES[::-1] if image_topic.endswith("/compressed") else IMAGE_TYPES


def get_camera_info_topic(image_topic: str) -> str:
    namespace, slash, _ = image_topic.removesuffix("/compressed").rpartition("/")
    return f"{namespace}{slash}camera_info"


def get_output_namespaces(camera_names: Sequence[str], namespace: str) -> list[str]:
    """Strip the node's `namespace` from each camera's, unless that would create duplicates."""
    names = [camera.removeprefix(f"{namespace.strip('/')}/") for camera in camera_names]
    return names if len(set(names)) == len(names) else list(camera_names)


def is_rectified_topic(image_topic: str) -> bool:
    """Match names such as image_proc's `image_rect_color`, and `image_undistorted`."""
    tokens = image_topic.removesuffix("/compressed").rpartition("/")[2].lower().split("_")
    return any(token.startswith(("rect", "undist")) for token in tokens)
