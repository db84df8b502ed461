"""A ray caster for textured boxes, cylinders and ellipsoids, with exact depth."""

import itertools
from dataclasses import dataclass, replace
from typing import Literal

import cv2
import numpy as np

from dinodepth_ros.datasets.simulation.textures import TextureAtlas
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import CameraModel, get_unit_depth_rays
from dinodepth_ros.geometry.se3 import invert_pose

PrimitiveType = Literal["box", "cylinder", "ball"]
CUBE_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
NEAR_PLANE_M = 1e-3


@dataclass(frozen=True)
class Solid:
    shape: PrimitiveType  # a cylinder's axis is its own z
    world_from_solid: Pose
    half_size_m: Array  # (3,)
    texture_index: int
    texture_size_m: float


@dataclass(frozen=True)
class Scene:
    solids: list[Solid]  # the first is the ground
    atlas: TextureAtlas
    light_position_m: Array  # (3,) of the point light
    ambient: float
    sky_rgb: Array  # (2, 3) at the horizon and the zenith
    ground_reflectance: float = 0.0  # at a grazing angle


def render_scene(scene: Scene, camera: CameraModel, world_from_camera: Pose) -> tuple[Array, Array]:
    """Return the RGB image and its depth in meters (range for a fisheye); +Inf in the sky."""
    width, height = camera.size_px
    if camera.is_fisheye:
        rays = get_unit_depth_rays(camera).transpose(2, 0, 1).copy()
    else:
        rays = np.ones((3, height, width), dtype=np.float32)
        rays[0] = (np.arange(width) - camera.center_px[0]) / camera.focal_px[0]
        rays[1] = (np.arange(height)[:, None] - camera.center_px[1]) / camera.focal_px[1]
    depth_m = np.full((height, width), np.inf, dtype=np.float32)
    solid_ids = np.full((height, width), -1, dtype=np.int16)
    visible = []
    for index, solid in enumerate(scene.solids):
        solid_from_camera = invert_pose(solid.world_from_solid) @ world_from_camera
        if box := _compute_bounding_box(solid, solid_from_camera, camera):
            unit_from_camera = (solid_from_camera[:3] / solid.half_size_m[:, None]).astype("f4")
            directions = np.tensordot(unit_from_camera[:, :3], rays[:, box[0], box[1]], 1)
            hit_m = intersect_primitive(solid.shape, unit_from_camera[:, 3, None, None], directions)
            is_closer = hit_m < depth_m[box]
            depth_m[box][is_closer], solid_ids[box][is_closer] = hit_m[is_closer], index
            visible.append((index, solid_from_camera.astype("f4"), box))

    surface = np.zeros((4, height, width), dtype=np.float32)  # u, v, footprint, brightness
    for index, solid_from_camera, box in visible:
        if (mask := solid_ids[box] == index).any():
            points_m = rays[:, box[0], box[1]][:, mask] * depth_m[box][mask]
            surface[:, box[0], box[1]][:, mask] = _shade_points(
                scene, scene.solids[index], solid_from_camera, points_m, camera.focal_px[0]
            )
    texture = np.array([solid.texture_index for solid in scene.solids], dtype=np.float32)[solid_ids]
    rgb = scene.atlas.sample_texture(texture, *surface[:3]) * surface[3, ..., None]
    is_sky = solid_ids < 0
    elevation = np.clip(world_from_camera[2, :3] @ rays[:, is_sky] * 2, 0, 1)[:, None]
    rgb[is_sky] = scene.sky_rgb[0] + elevation * (scene.sky_rgb[1] - scene.sky_rgb[0])
    if scene.ground_reflectance:
        cosine = np.tensordot(-world_from_camera[2, :3], rays, 1) / np.linalg.norm(rays, axis=0)
        fresnel = 0.15 + 0.85 * (1 - cosine) ** 3
        reflectance = (solid_ids == 0) * scene.ground_reflectance * fresnel
        rgb += reflectance[..., None] * (_render_reflection(scene, camera, world_from_camera) - rgb)
    return np.clip(rgb, 0, 255).astype(np.uint8), depth_m


def _render_reflection(scene: Scene, camera: CameraModel, world_from_camera: Pose) -> Array:
    """Render the ground's mirror image, blurred by its reduced resolution."""
    reduced = camera.resize_to((camera.size_px[0] // 3, camera.size_px[1] // 3))
    without_ground = replace(scene, solids=scene.solids[1:], ground_reflectance=0.0)
    mirrored, _ = render_scene(without_ground, reduced, np.diag([1, 1, -1, 1]) @ world_from_camera)
    return cv2.resize(cv2.blur(mirrored, (1, 3)), camera.size_px)


def _compute_bounding_box(
    solid: Solid, solid_from_camera: Pose, camera: CameraModel
) -> tuple[slice, slice] | None:
    rotation, translation = solid_from_camera[:3, :3], solid_from_camera[:3, 3]
    corners = (CUBE_CORNERS * solid.half_size_m - translation) @ rotation
    if camera.is_fisheye:  # use the bounding sphere
        center, radius_m = corners.mean(axis=0), np.linalg.norm(solid.half_size_m)
        tangent_m = np.sqrt(max(center @ center - 1.1 * radius_m**2, 0)) or -np.inf
        in_cone = get_unit_depth_rays(camera)[::2, ::2] @ center > tangent_m
        x, y, w, h = cv2.boundingRect(in_cone.view("u1"))
        return np.s_[max(2 * y - 2, 0) : 2 * (y + h + 1), max(2 * x - 2, 0) : 2 * (x + w + 1)]
    is_in_front = corners[:, 2] > NEAR_PLANE_M
    if not is_in_front.any():
        return None
    if not is_in_front.all():  # clip against the near plane
        near, far = corners[~is_in_front, None], corners[is_in_front]
        fraction = (NEAR_PLANE_M - near[..., 2:]) / (far - near)[..., 2:]
        corners = np.vstack([far, (near + (far - near) * fraction).reshape(-1, 3)])
    pixels = camera.project_points(corners)[0]
    left, top = np.clip(pixels.min(0), 0, camera.size_px).astype(int)
    right, bottom = np.clip(pixels.max(0) + 2, 0, camera.size_px).astype(int)
    return (slice(top, bottom), slice(left, right)) if left < right and top < bottom else None


def intersect_primitive(shape: PrimitiveType, origin: Array, directions: Array) -> Array:
    """Return each ray's parameter where it enters the unit `shape`, or +Inf.

    Round axes use ray-sphere intersection; the others use slabs (Kay and Kajiya, 1986).
    """
    round_axis_count = {"box": 0, "cylinder": 2, "ball": 3}[shape]
    t_enter = np.zeros(directions.shape[1:], dtype=np.float32)
    t_exit = np.full_like(t_enter, np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        if round_axis_count:
            o, d = origin[:round_axis_count], directions[:round_axis_count]
            a, b = (d * d).sum(0) + 1e-20, (o * d).sum(0)
            closest = o - d * b / a
            half_chord = np.sqrt((1 - (closest * closest).sum(0)) / a)  # NaN on a miss
            t_enter, t_exit = -b / a - half_chord, -b / a + half_chord
        for o, d in zip(origin[round_axis_count:], directions[round_axis_count:], strict=True):
            first, second = (-1 - o) / d, (1 - o) / d
            t_enter = np.maximum(t_enter, np.minimum(first, second))
            t_exit = np.minimum(t_exit, np.maximum(first, second))
        return np.where((t_enter > 0) & (t_enter <= t_exit), t_enter, np.float32(np.inf))


def _shade_points(
    scene: Scene, solid: Solid, solid_from_camera: Pose, camera_points_m: Array, focal_px: float
) -> Array:
    """Return (4, N) texture u, v, pixel footprint and Lambertian brightness of (3, N) points."""
    offsets_m = solid_from_camera[:3, :3] @ camera_points_m
    points_m = solid_from_camera[:3, 3:] + offsets_m
    half_m = solid.half_size_m.astype(np.float32)[:, None]
    unit = points_m / half_m
    x, y, z = np.abs(unit)
    on_top = z >= np.maximum(x, y)
    on_x = ~on_top & (x >= y)
    normals = np.sign(unit) * np.stack([on_x, ~on_top & ~on_x, on_top])
    if solid.shape != "box":
        gradient = unit / half_m
        gradient[2] *= solid.shape == "ball"
        is_cap = (z > 0.999) & (solid.shape == "cylinder")
        normals = np.where(is_cap, normals, gradient / (np.linalg.norm(gradient, axis=0) + 1e-9))
    u = np.where(on_x, points_m[1], points_m[0])
    v = np.where(on_top, points_m[1], -points_m[2])

    range_m = np.linalg.norm(offsets_m, axis=0)
    cos_incidence = np.abs((normals * offsets_m).sum(0)) / range_m
    footprint_m = range_m / focal_px / np.maximum(cos_incidence, 0.02) ** 0.75
    light_m = (invert_pose(solid.world_from_solid) @ [*scene.light_position_m, 1])[:3, None]
    to_light = light_m.astype(np.float32) - points_m
    diffuse = np.maximum((normals * to_light).sum(0) / np.linalg.norm(to_light, axis=0), 0)
    brightness = scene.ambient + (1.25 - scene.ambient) * diffuse
    tile_m = solid.texture_size_m
    return np.stack([u / tile_m, v / tile_m, footprint_m / tile_m, brightness])
