"""Simulated lidars, depth cameras, focal stacks and projectors, with realistic errors."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from dinodepth_ros.datasets.bags.writer import BagWriter, create_rosbags_message
from dinodepth_ros.datasets.labeling.gray_code import Projector, generate_patterns
from dinodepth_ros.datasets.simulation import scene_builder
from dinodepth_ros.datasets.simulation.renderer import intersect_primitive, render_scene
from dinodepth_ros.datasets.simulation.scenes import generate_room, generate_street
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_vector, from_xyz_rpy, invert_pose
from dinodepth_ros.ros.encoding import MessageBuilder

MESSAGE_BUILDER = MessageBuilder(create_rosbags_message)
START_NS, LIDAR_PERIOD_S = 1_700_000_000 * 10**9, 0.1
CAMERA_FRAME = "color_optical"
PROJECTOR = Projector(
    CameraModel((512, 384), (520, 520), (255, 260)),
    invert_pose(from_vector(np.array([0.18, 0.05, 0.02, -0.05, -0.15, 0.02]))),
)


def create_pinhole_model(width, height, focal_per_width=0.8):
    return CameraModel(
        (width, height), (focal_per_width * width,) * 2, (width / 2 - 2, height / 2 + 1)
    )


def create_header(time_s, frame_id):
    return MESSAGE_BUILDER.build_header(START_NS + round(time_s * 1e9), frame_id)


def create_odometry_message(time_s, pose):
    header, zeros = create_header(time_s, "odom"), np.zeros((6, 6))
    return MESSAGE_BUILDER.build_odometry(header, "base_link", pose, zeros[0], (zeros, zeros))


def write_bag(path, messages):
    with BagWriter(path) as writer:
        for topic, message in messages:
            writer.publish(topic, message)
    return path


@dataclass(frozen=True)
class LabelScore:
    errors: np.ndarray  # relative, of each label
    coverage_mask: np.ndarray  # of each observable pixel: whether it has an inlier label

    @classmethod
    def from_depth(cls, depth_m, truth_m, observable_mask=None, tolerance_px=0):
        errors = np.abs(depth_m / truth_m - 1)
        is_inlier = cv2.dilate(np.uint8(errors < 0.05), np.ones((2 * tolerance_px + 1,) * 2)) > 0
        return cls(errors[depth_m > 0], is_inlier[observable_mask].ravel())

    @classmethod
    def from_scores(cls, scores):
        errors = np.concatenate([score.errors for score in scores])
        return cls(errors, np.concatenate([score.coverage_mask for score in scores]))

    @property
    def inlier_fraction(self):
        return float(np.mean(self.errors < 0.05))

    @property
    def coverage(self):
        return float(self.coverage_mask.mean())

    def __str__(self):
        return (
            f"within 5%: {self.inlier_fraction:.2%}, median {np.median(self.errors):.2%}, "
            f"mean {self.errors.mean():.2%}, coverage {self.coverage:.0%}"
        )


@dataclass(frozen=True)
class SensorPlatform:
    """A car in a street or a small robot in a hall, with a sinusoidal yaw."""

    seed: int
    outdoors: bool = False
    camera_model: CameraModel = create_pinhole_model(320, 240)  # noqa: RUF009
    time_scale: float = 1.0

    @cached_property
    def scene(self):
        rng = np.random.default_rng([9, self.seed])
        return generate_street(rng) if self.outdoors else generate_room(rng, 11, 6, lane_m=1.0)

    @property
    def base_from_camera(self):
        xyz_rpy = [1.2, 0.1, 1.4, 0, 0.03, 0] if self.outdoors else [0.2, 0, 0.5, 0, 0.05, 0]
        return from_xyz_rpy(xyz_rpy) @ BODY_FROM_OPTICAL

    @property
    def base_from_lidar(self):
        return from_xyz_rpy(
            [0.4, 0, 1.9, 0, 0.02, 0.3] if self.outdoors else [0, 0.1, 0.7, 0, 0, 2]
        )

    @property
    def base_from_depth(self):
        return self.base_from_camera @ from_vector(np.array([0.06, -0.03, 0, 0.01, -0.02, 0.01]))

    def compute_pose(self, time_s):
        time_s *= self.time_scale
        speed, yaw_amplitude = (10, 0.1) if self.outdoors else (1, 0.3)
        return from_xyz_rpy([1 + speed * time_s, 0, 0, 0, 0, yaw_amplitude * np.sin(2.5 * time_s)])

    def render_frame(self, time_s):
        return render_scene(
            self.scene, self.camera_model, self.compute_pose(time_s) @ self.base_from_camera
        )

    def generate_messages(self, times_s, *, odometry=True):
        """Yield TF, odometry with a scale error of 1%, and images at `times_s`."""
        header = create_header(0, "base_link")
        for frame_id, pose in (
            (CAMERA_FRAME, self.base_from_camera),
            ("lidar", self.base_from_lidar),
            ("depth", self.base_from_depth),
        ):
            yield "/tf_static", MESSAGE_BUILDER.build_transform(header, frame_id, pose)
        for time_s in np.arange(-0.2, max(times_s) + 0.3, 0.02) if odometry else ():
            pose = self.compute_pose(time_s)
            pose[:3, 3] *= 1.01
            yield "/odom", create_odometry_message(time_s, pose)
        for time_s in times_s:
            header, rgb = create_header(time_s, CAMERA_FRAME), self.render_frame(time_s)[0]
            yield "/rgb/camera_info", MESSAGE_BUILDER.build_camera_info(header, self.camera_model)
            yield "/rgb/image_raw", MESSAGE_BUILDER.build_image(header, rgb, "rgb8")

    def compute_visibility_mask(self, points_m, time_s):
        """Return the pixels whose true depth is within 2% of one of the world `points_m`."""
        pose = invert_pose(self.compute_pose(time_s) @ self.base_from_camera)
        points_m, truth_m = points_m @ pose[:3, :3].T + pose[:3, 3], self.render_frame(time_s)[1]
        pixels, in_image = self.camera_model.project_points(points_m)
        max_px = np.array(self.camera_model.size_px) - 1
        x, y = np.minimum(np.rint(pixels[in_image]), max_px).astype(int).T
        is_visible = np.abs(points_m[in_image, 2] / truth_m[y, x] - 1) < 0.02
        mask = np.zeros(truth_m.shape, bool)
        mask[y[is_visible], x[is_visible]] = True
        return mask

    def simulate_lidar_scan(self, time_s, rings=32, fog=0.0, exhaust=0.0):
        """Return (N, 3) points, their delays, and the true returns in the world frame.

        `fog` and `exhaust` are fractions of all beams, and of those that hit a plume ahead.
        """
        rng, columns = np.random.default_rng([self.seed, rings]), 900
        delay_s = np.arange(columns) * LIDAR_PERIOD_S / columns
        azimuth, elevation = np.meshgrid(
            -2 * np.pi * delay_s / LIDAR_PERIOD_S, np.radians(np.linspace(-20, 12, rings))
        )
        beams = np.stack(
            [
                np.cos(azimuth) * np.cos(elevation),
                np.sin(azimuth) * np.cos(elevation),
                np.sin(elevation),
            ],
            2,
        )
        poses = np.array([self.compute_pose(time_s + d) @ self.base_from_lidar for d in delay_s])
        directions = np.einsum("cij,rcj->rci", poses[:, :3, :3], beams)
        origins_m = np.broadcast_to(poses[:, :3, 3], beams.shape)
        is_ahead = directions[..., 0] > 0.3  # the other beams are outside the camera's view
        beams, directions, origins_m = beams[is_ahead], directions[is_ahead], origins_m[is_ahead]
        true_m = _cast_rays(self.scene, origins_m, directions)
        true_m[true_m > 75] = np.nan
        range_m = true_m + rng.normal(0, 0.015, len(true_m))
        # Mixed returns: a beam that hits two close surfaces measures a range between them.
        step_m = np.nan_to_num(np.roll(true_m, 1) - true_m)
        fraction = rng.random(len(step_m))
        range_m += step_m * fraction * (np.abs(step_m) < 1) * rng.integers(2, size=len(step_m))
        is_plume = np.linalg.norm(directions - [0.98, 0.05, -0.15], axis=1) < 0.12
        plume_m = rng.normal(4 if self.outdoors else 1.5, 0.25, len(true_m))
        for fraction, outlier_m in (
            (fog, 0.5 + rng.exponential(2, len(true_m))),
            (exhaust * is_plume, plume_m),
        ):
            is_outlier = (rng.random(len(true_m)) < fraction) & ~(outlier_m > true_m)
            range_m[is_outlier], true_m[is_outlier] = outlier_m[is_outlier], np.nan
        returns_m = (origins_m + directions * true_m[:, None])[np.isfinite(true_m)]
        return (
            beams * range_m[:, None],
            np.broadcast_to(delay_s, is_ahead.shape)[is_ahead],
            returns_m,
        )

    def simulate_depth_image(self, time_s, camera_model):
        """Return depth with disparity noise, flying pixels and holes, and the true world points."""
        rng = np.random.default_rng(self.seed)
        pose = self.compute_pose(time_s) @ self.base_from_depth
        true_m = render_scene(self.scene, camera_model, pose)[1]
        mixed = cv2.GaussianBlur(1 / true_m, (3, 3), 0.6)
        correlated_noise = cv2.GaussianBlur(rng.normal(0, 0.007, mixed.shape), (0, 0), 1)
        depth_m = 1 / np.maximum(mixed + correlated_noise + rng.normal(0, 0.001, mixed.shape), 1e-3)
        holes = cv2.GaussianBlur(rng.normal(size=mixed.shape), (0, 0), 3) > 0.19
        speckle = rng.random(mixed.shape) < 0.002
        depth_m[speckle] = rng.uniform(0.3, 8, speckle.sum())
        depth_m[holes | (depth_m > 8) | (depth_m < 0.3)] = np.nan
        supersampled = camera_model.resize_to(
            (3 * camera_model.size_px[0], 3 * camera_model.size_px[1])
        )
        rays = supersampled.unproject_pixels(supersampled.get_pixel_coordinates())
        supersampled_m = render_scene(self.scene, supersampled, pose)[1].reshape(-1, 1)
        is_measured = np.isfinite(depth_m).repeat(3, 0).repeat(3, 1).ravel() & np.isfinite(
            supersampled_m[:, 0]
        )
        points_m = (rays / rays[:, 2:])[is_measured] * supersampled_m[is_measured]
        return depth_m.astype(np.float32), points_m @ pose[:3, :3].T + pose[:3, 3]


def _cast_rays(scene, origins_m, directions):
    range_m = np.full(len(directions), np.inf)
    origins_m, directions = (np.ascontiguousarray(v.T, "f4") for v in (origins_m, directions))
    for solid in scene.solids:
        unit_from_world = (
            invert_pose(solid.world_from_solid)[:3] / solid.half_size_m[:, None]
        ).astype("f4")
        start = unit_from_world[:, :3] @ origins_m + unit_from_world[:, 3:]
        range_m = np.minimum(
            range_m, intersect_primitive(solid.shape, start, unit_from_world[:, :3] @ directions)
        )
    return range_m


def create_cloud_message(time_s, points_m, delay_s=None, frame_id="lidar"):
    columns = [*points_m.T] + ([] if delay_s is None else [delay_s])
    names = ["x", "y", "z", "time"][: len(columns)]
    records = np.rec.fromarrays(columns, dtype=[(name, "<f4") for name in names])
    return MESSAGE_BUILDER.build_point_cloud(create_header(time_s, frame_id), records)


def create_tabletop_scene(seed):
    """Return objects on a table in front of a wall, and a camera pose 0.4 to 1.5 m from them."""
    builder = scene_builder.SceneBuilder(np.random.default_rng([10, seed]))
    builder.add_solid((0, 0, -0.1), (4, 4, 0.1), builder.choose_texture("rough", "tiles"), 0.4)
    builder.add_solid(
        (0.6, 0, 0), (0.1, 4, 2), builder.choose_texture("print", "tiles", "rough"), 0.6
    )
    builder.add_clutter(0.8, 1.2, 0, 12)
    pose = from_xyz_rpy([-0.8, 0, 0.45, 0, 0.45, 0]) @ BODY_FROM_OPTICAL
    return builder.build_scene(np.array([-1, 0.5, 1.5])), pose


def _add_sensor_noise(irradiance, rng):
    """Add shot noise, read noise and flicker."""
    irradiance = irradiance * rng.normal(1, 0.01)
    noise = rng.standard_normal(irradiance.shape, dtype=np.float32) * np.sqrt(
        1 + np.abs(irradiance) / 60
    )
    return np.clip(irradiance + noise + 0.5, 0, 255).astype(np.uint8)


def render_focal_stack(seed, camera_model, diopters, blur_px_per_diopter=7.0):
    """Return images through a circular aperture, with breathing and shake, and true depth."""
    (scene, pose), rng = create_tabletop_scene(seed), np.random.default_rng(seed)
    rgb, truth_m = render_scene(scene, camera_model, pose)
    # Unlike a filter, integration over the aperture blurs depth discontinuities correctly.
    radius_m, count = blur_px_per_diopter / camera_model.focal_px[0], 48
    angles = np.arange(count) * 2.39996  # the golden angle
    radii_m = radius_m * np.sqrt((np.arange(count) + 0.5) / count)
    offsets_m = np.column_stack([radii_m * np.cos(angles), radii_m * np.sin(angles)])
    views = [
        render_scene(scene, camera_model, pose @ from_xyz_rpy([*o, 0, 0, 0, 0]))[0]
        for o in offsets_m
    ]
    stack, center_px = [], np.array(camera_model.center_px)
    for index, diopter in enumerate(diopters):
        zoom = 1 + 0.012 * (diopter - diopters[0])
        shake_px = rng.normal(0, 0.4, 2) * (index > 0)
        total = np.zeros(rgb.shape, np.float32)
        for view, offset_m in zip(views, offsets_m, strict=True):
            shift_px = (
                zoom * offset_m * camera_model.focal_px * diopter
                + (1 - zoom) * center_px
                + shake_px
            )
            warp = np.column_stack([zoom * np.eye(2), shift_px])
            total += cv2.warpAffine(
                view, warp, camera_model.size_px, borderMode=cv2.BORDER_REPLICATE
            )
        stack.append(_add_sensor_noise(total / count, rng))
    return stack, truth_m


def compute_focusable_mask(seed, camera_model, diopters):
    """Return the pixels that lie within the focus range and whose texture exceeds the noise."""
    scene, pose = create_tabletop_scene(seed)
    rgb, truth_m = render_scene(scene, camera_model, pose)
    gray = rgb.mean(axis=2)
    texture_energy = cv2.blur((gray - cv2.blur(gray, (5, 5))) ** 2, (7, 7))
    return (
        (texture_energy > 1 + gray / 60)
        & (1 / truth_m > diopters[1])
        & (1 / truth_m < diopters[-2])
    )


def render_gray_code_captures(seed, camera_model, projector=PROJECTOR, ambient=0.25):
    """Return captures with shadows, defocus and scatter, true depth, and the illuminated mask."""
    (scene, pose), rng = create_tabletop_scene(seed), np.random.default_rng(seed)
    supersampled = camera_model.resize_to(
        (2 * camera_model.size_px[0], 2 * camera_model.size_px[1])
    )
    rgb, supersampled_m = render_scene(scene, supersampled, pose)
    rays = supersampled.unproject_pixels(supersampled.get_pixel_coordinates())
    points_m = rays / rays[:, 2:] * np.minimum(supersampled_m, 99).reshape(-1, 1)
    projector_from_camera = projector.projector_from_camera
    points_m = points_m @ projector_from_camera[:3, :3].T + projector_from_camera[:3, 3]
    pixels, is_illuminated = projector.camera_model.project_points(points_m)
    world_from_projector = pose @ invert_pose(projector_from_camera)
    range_m = np.linalg.norm(points_m, axis=1)
    directions = points_m / range_m[:, None] @ world_from_projector[:3, :3].T
    is_illuminated &= (
        _cast_rays(scene, world_from_projector[None, :3, 3], directions) > 0.995 * range_m
    )
    x, y = (np.ascontiguousarray(v, "f4").reshape(supersampled_m.shape) for v in pixels.T)
    gain = (
        (is_illuminated * np.minimum(0.7 / range_m**2, 1))
        .reshape(supersampled_m.shape)
        .astype("f4")
    )
    albedo, stack = downsample_image(rgb.astype("f4"), camera_model), []
    for pattern in generate_patterns(projector.camera_model.size_px):
        projected = cv2.GaussianBlur(pattern.astype("f4") / 255, (0, 0), 0.8) + 0.02
        direct = downsample_image(cv2.remap(projected, x, y, cv2.INTER_LINEAR) * gain, camera_model)
        irradiance = (
            ambient + cv2.GaussianBlur(direct, (0, 0), 0.5) + 0.15 * cv2.blur(direct, (41, 41))
        )
        stack.append(_add_sensor_noise(albedo * irradiance[..., None], rng))
    illuminated_mask = (
        downsample_image(is_illuminated.reshape(supersampled_m.shape).astype("f4"), camera_model)
        > 0.5
    )
    return stack, render_scene(scene, camera_model, pose)[1], illuminated_mask


def downsample_image(image, camera_model):
    return cv2.resize(image, camera_model.size_px, interpolation=cv2.INTER_AREA)


def distort_image(camera_model, image):
    """Apply the distortion of `camera_model` to its pinhole `image`."""
    rays = camera_model.unproject_pixels(camera_model.get_pixel_coordinates())
    pixels = camera_model.to_pinhole().project_points(rays)[0].astype("f4")
    grid = pixels.reshape(*image.shape[:2], 2)
    return cv2.remap(image, grid, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def format_calibration_yaml(camera_model):
    return (
        f"image_width: {camera_model.size_px[0]}\nimage_height: {camera_model.size_px[1]}\n"
        f"camera_matrix: {camera_model.matrix.ravel().tolist()}\ndistortion_model: plumb_bob\n"
        f"distortion_coefficients: {list(camera_model.distortion or [0] * 5)}\n"
    )
