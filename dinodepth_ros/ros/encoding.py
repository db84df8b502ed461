"""The output topics, and their messages for rclpy or rosbags. Unsubscribed outputs are skipped."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.core.settings import WORLD_FRAME, Settings
from dinodepth_ros.core.types import MotionResult, Transform
from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.depth.result import DepthResult
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import to_quaternion
from dinodepth_ros.mapping.obstacles import ObstacleScan
from dinodepth_ros.mapping.surround_view import SurroundView
from dinodepth_ros.pipeline.diagnostics import DiagnosticStatus
from dinodepth_ros.ros import topics

DEPTH_TOPIC, DEPTH_INFO_TOPIC = "~/depth/image_rect", "~/depth/camera_info"
PREVIEW_TOPIC, COMPRESSED_PREVIEW_TOPIC = "~/depth/preview", "~/depth/preview/compressed"
SIGMA_TOPIC, POINTS_TOPIC, PANORAMA_TOPIC = "~/depth/sigma", "~/points", "~/panorama/range"
COLOR_TOPIC, COLOR_INFO_TOPIC = "~/color/image_rect", "~/color/camera_info"
OPTICAL_FLOW_TOPIC, SCENE_FLOW_TOPIC = "~/flow/optical", "~/flow/scene"
FLOW_INFO_TOPIC = "~/flow/camera_info"
OBSTACLES_TOPIC, SCAN_TOPIC, BLIND_TOPIC = "~/obstacles", "~/scan", "~/blind"
VISUAL_ODOM_TOPIC, TF_TOPIC, TF_STATIC_TOPIC = "~/visual_odom", "/tf", "/tf_static"
DIAGNOSTICS_TOPIC = "/diagnostics"

_FLOAT32 = 7  # PointField's code; by PCL's convention, also that of the packed color
_XYZ_DTYPE = np.dtype([(axis, "<f4") for axis in "xyz"])
_Messages = Iterator[tuple[str, Any]]  # with their topics
_TopicPredicate = Callable[[str], bool]


def _view_as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class MessageBuilder:
    def __init__(self, create_message: Callable[..., Any]) -> None:
        """`create_message(type_name, **fields)` receives every field, and `data` as uint8."""
        self._create_message = create_message

    def build_header(self, stamp_ns: int, frame: str) -> Any:
        sec, nanosec = divmod(stamp_ns, 10**9)
        stamp = self._create_message("builtin_interfaces/msg/Time", sec=sec, nanosec=nanosec)
        return self._create_message("std_msgs/msg/Header", stamp=stamp, frame_id=frame)

    def build_image(self, header: Any, pixels: Array, encoding: str) -> Any:
        return self._create_message(
            topics.IMAGE_TYPE,
            header=header,
            height=pixels.shape[0],
            width=pixels.shape[1],
            encoding=encoding,
            is_bigendian=0,
            step=pixels[0].nbytes,
            data=_view_as_bytes(pixels),
        )

    def build_jpeg_image(self, header: Any, rgb: Array) -> Any:
        bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
        data = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].ravel()
        name = "rgb8; jpeg compressed bgr8"  # image_transport's format string
        return self._create_message(
            topics.COMPRESSED_IMAGE_TYPE, header=header, format=name, data=data
        )

    def build_depth_image(self, header: Any, depth_m: Array, encoding: str) -> Any:
        if encoding == "16UC1":  # REP 118: invalid or out-of-range depth is 0
            is_valid = (depth_m > 0) & (depth_m < 65.535)
            depth_m = np.where(is_valid, depth_m * 1000 + 0.5, 0).astype("<u2")
        return self.build_image(header, depth_m, encoding)

    def build_camera_info(self, header: Any, camera_model: CameraModel) -> Any:
        roi = {"x_offset": 0, "y_offset": 0, "height": 0, "width": 0, "do_rectify": False}
        return self._create_message(
            topics.CAMERA_INFO_TYPE,
            header=header,
            height=camera_model.size_px[1],
            width=camera_model.size_px[0],
            distortion_model="equidistant" if camera_model.is_fisheye else "plumb_bob",
            d=np.array(
                camera_model.distortion or np.zeros(5 - camera_model.is_fisheye), dtype=float
            ),
            k=camera_model.matrix.ravel(),
            r=np.eye(3).ravel(),
            p=(camera_model.matrix @ np.eye(3, 4)).ravel(),
            binning_x=0,
            binning_y=0,
            roi=self._create_message("sensor_msgs/msg/RegionOfInterest", **roi),
        )

    def build_point_cloud(self, header: Any, points: Array) -> Any:
        create_field = partial(
            self._create_message, "sensor_msgs/msg/PointField", datatype=_FLOAT32, count=1
        )
        names = points.dtype.names or ()
        return self._create_message(
            topics.POINT_CLOUD_TYPE,
            header=header,
            height=1,
            width=len(points),
            fields=[create_field(name=name, offset=4 * i) for i, name in enumerate(names)],
            is_bigendian=False,
            point_step=points.itemsize,
            row_step=points.nbytes,
            data=_view_as_bytes(points),
            is_dense=True,
        )

    def build_laser_scan(
        self, header: Any, azimuths_rad: Array, range_m: Array, limits_m: tuple[float, float]
    ) -> Any:
        return self._create_message(
            topics.LASER_SCAN_TYPE,
            header=header,
            angle_min=float(azimuths_rad[0]),
            angle_max=float(azimuths_rad[-1]),
            angle_increment=float(azimuths_rad[-1] - azimuths_rad[0]) / (len(azimuths_rad) - 1),
            time_increment=0.0,
            scan_time=0.0,
            range_min=float(limits_m[0]),
            range_max=float(limits_m[1]),
            ranges=range_m,
            intensities=range_m[:0],
        )

    def build_bool(self, value: bool) -> Any:
        return self._create_message(topics.BOOL_TYPE, data=value)

    def build_odometry(
        self,
        header: Any,
        child_frame: str,
        pose: Pose,
        twist: Array,
        covariances: tuple[Array, Array],
    ) -> Any:
        position, orientation = self._build_pose_fields("Point", pose)
        linear, angular = (self._build_vector("Vector3", part) for part in (twist[:3], twist[3:]))
        return self._create_message(
            topics.ODOMETRY_TYPE,
            header=header,
            child_frame_id=child_frame,
            pose=self._build_geometry(
                "PoseWithCovariance",
                pose=self._build_geometry("Pose", position=position, orientation=orientation),
                covariance=covariances[0].ravel(),
            ),
            twist=self._build_geometry(
                "TwistWithCovariance",
                twist=self._build_geometry("Twist", linear=linear, angular=angular),
                covariance=covariances[1].ravel(),
            ),
        )

    def build_transform(self, header: Any, child_frame: str, pose: Pose) -> Any:
        translation, rotation = self._build_pose_fields("Vector3", pose)
        transform = self._build_geometry("Transform", translation=translation, rotation=rotation)
        stamped = self._build_geometry(
            "TransformStamped", header=header, child_frame_id=child_frame, transform=transform
        )
        return self._create_message(topics.TF_TYPE, transforms=[stamped])

    def build_transforms(self, stamp_ns: int, transforms: Iterable[Transform]) -> Any:
        stamped = []
        for item in transforms:
            header = self.build_header(stamp_ns, item.parent_frame)
            message = self.build_transform(header, item.child_frame, item.parent_from_child)
            stamped += message.transforms
        return self._create_message(topics.TF_TYPE, transforms=stamped)

    def build_diagnostics(self, stamp_ns: int, statuses: Mapping[str, DiagnosticStatus]) -> Any:
        messages = [
            self._create_message(
                "diagnostic_msgs/msg/DiagnosticStatus",
                level=int(status.level),
                name=name,
                message=status.message,
                hardware_id=status.hardware_id,
                values=[
                    self._create_message("diagnostic_msgs/msg/KeyValue", key=key, value=value)
                    for key, value in status.values.items()
                ],
            )
            for name, status in statuses.items()
        ]
        header = self.build_header(stamp_ns, "")
        return self._create_message(topics.DIAGNOSTICS_TYPE, header=header, status=messages)

    def _build_geometry(self, name: str, **fields: Any) -> Any:
        return self._create_message(f"geometry_msgs/msg/{name}", **fields)

    def _build_vector(self, name: str, values: Array) -> Any:
        return self._build_geometry(name, **dict(zip("xyzw", values.tolist(), strict=False)))

    def _build_pose_fields(self, translation_type: str, pose: Pose) -> tuple[Any, Any]:
        translation = self._build_vector(translation_type, pose[:3, 3])
        return translation, self._build_vector("Quaternion", to_quaternion(pose))


def get_camera_topic(topic: str, camera_name: str) -> str:
    """In a rig, each camera's topics are in the namespace `camera_name`."""
    return topic.replace("~", f"~/{camera_name}") if camera_name else topic


def get_output_types(settings: Settings, namespace: str = "/") -> dict[str, str]:
    fused = {  # published for each camera, and for a whole rig
        POINTS_TOPIC: topics.POINT_CLOUD_TYPE,
        SCAN_TOPIC: topics.LASER_SCAN_TYPE,
        BLIND_TOPIC: topics.BOOL_TYPE,
    }
    image_topics = DEPTH_TOPIC, SIGMA_TOPIC, PREVIEW_TOPIC, COLOR_TOPIC
    info_topics = DEPTH_INFO_TOPIC, COLOR_INFO_TOPIC, FLOW_INFO_TOPIC
    types = {
        **dict.fromkeys((*image_topics, OPTICAL_FLOW_TOPIC, SCENE_FLOW_TOPIC), topics.IMAGE_TYPE),
        **dict.fromkeys(info_topics, topics.CAMERA_INFO_TYPE),
        COMPRESSED_PREVIEW_TOPIC: topics.COMPRESSED_IMAGE_TYPE,
        OBSTACLES_TOPIC: topics.POINT_CLOUD_TYPE,
        **fused,
    }
    if settings.is_rig:
        names = topics.get_output_namespaces(settings.camera_names, namespace)
        types = {get_camera_topic(topic, name): types[topic] for name in names for topic in types}
        types |= {**fused, PANORAMA_TOPIC: topics.IMAGE_TYPE}
    types |= {VISUAL_ODOM_TOPIC: topics.ODOMETRY_TYPE, DIAGNOSTICS_TOPIC: topics.DIAGNOSTICS_TYPE}
    if settings.publish_tf:
        types[TF_TOPIC] = topics.TF_TYPE
    return types


def _encode_laser_scan(scan: ObstacleScan, header: Any, builder: MessageBuilder) -> Any:
    return builder.build_laser_scan(header, scan.azimuths_rad, scan.range_m, scan.range_limits_m)


def encode_surround_view(
    view: SurroundView, builder: MessageBuilder, has_subscribers: _TopicPredicate
) -> _Messages:
    header = builder.build_header(view.stamp_ns, view.center.parent_frame)
    if has_subscribers(SCAN_TOPIC) and (scan := view.build_scan()):
        yield SCAN_TOPIC, _encode_laser_scan(scan, header, builder)
    if has_subscribers(POINTS_TOPIC):
        yield POINTS_TOPIC, builder.build_point_cloud(header, view.build_cloud())
    if has_subscribers(PANORAMA_TOPIC):
        header = builder.build_header(view.stamp_ns, view.center.child_frame)
        yield PANORAMA_TOPIC, builder.build_image(header, view.build_panorama(), "32FC1")


def encode_obstacle_scan(
    scan: ObstacleScan, header: Any, builder: MessageBuilder, has_subscribers: _TopicPredicate
) -> _Messages:
    if has_subscribers(OBSTACLES_TOPIC):
        points = np.ascontiguousarray(scan.points_m, "<f4").view(_XYZ_DTYPE).ravel()
        yield OBSTACLES_TOPIC, builder.build_point_cloud(header, points)
    if has_subscribers(SCAN_TOPIC):
        yield SCAN_TOPIC, _encode_laser_scan(scan, header, builder)


def encode_motion_result(
    result: MotionResult,
    builder: MessageBuilder,
    settings: Settings,
    has_subscribers: _TopicPredicate,
) -> _Messages:
    header, pose = builder.build_header(result.stamp_ns, WORLD_FRAME), result.world_from_base
    if has_subscribers(VISUAL_ODOM_TOPIC):
        covariances = result.pose_covariance, result.twist_covariance
        message = builder.build_odometry(header, result.base_frame, pose, result.twist, covariances)
        yield VISUAL_ODOM_TOPIC, message
    if settings.publish_tf:
        yield TF_TOPIC, builder.build_transform(header, result.base_frame, pose)


def encode_depth_result(
    result: DepthResult,
    builder: MessageBuilder,
    settings: Settings,
    has_subscribers: _TopicPredicate,
) -> _Messages:
    header = builder.build_header(result.stamp_ns, result.frame.optical_frame)
    if (rectifier := result.frame.rectifier) is not None:
        if has_subscribers(DEPTH_INFO_TOPIC) and isinstance(result.metric_depth, MetricDepth):
            yield DEPTH_INFO_TOPIC, builder.build_camera_info(header, rectifier.pinhole_model)
        if has_subscribers(DEPTH_TOPIC) and (depth_m := result.depth_m) is not None:
            yield DEPTH_TOPIC, builder.build_depth_image(header, depth_m, settings.depth_encoding)
        if has_subscribers(SIGMA_TOPIC) and result.sigma is not None:
            yield SIGMA_TOPIC, builder.build_image(header, result.sigma, "32FC1")
        if has_subscribers(POINTS_TOPIC) and result.cloud is not None:
            yield POINTS_TOPIC, builder.build_point_cloud(header, result.cloud)
        if has_subscribers(COLOR_INFO_TOPIC):
            yield COLOR_INFO_TOPIC, builder.build_camera_info(header, rectifier.pinhole_model)
        if has_subscribers(COLOR_TOPIC):
            yield COLOR_TOPIC, builder.build_image(header, result.frame.rgb, "rgb8")
    if result.flow:
        if has_subscribers(FLOW_INFO_TOPIC):
            yield FLOW_INFO_TOPIC, builder.build_camera_info(header, result.flow.camera_model)
        if has_subscribers(OPTICAL_FLOW_TOPIC):
            yield OPTICAL_FLOW_TOPIC, builder.build_image(header, result.flow.fields[0], "32FC2")
        if has_subscribers(SCENE_FLOW_TOPIC):
            yield SCENE_FLOW_TOPIC, builder.build_image(header, result.flow.fields[1], "32FC3")
    if has_subscribers(PREVIEW_TOPIC):
        yield PREVIEW_TOPIC, builder.build_image(header, result.preview, "rgb8")
    if has_subscribers(COMPRESSED_PREVIEW_TOPIC):
        yield COMPRESSED_PREVIEW_TOPIC, builder.build_jpeg_image(header, result.preview)
