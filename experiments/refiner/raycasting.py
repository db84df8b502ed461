"""The ray caster's per-thread functions. The same source compiles for a CPU and for CUDA.

Each of `KERNELS` takes a thread index and these arrays:
    objects   (B, OBJECT_COUNT, OBJECT_SIZE)
    cameras   (B, VIEW_COUNT, CAMERA_SIZE)
    tiles     (B, VIEW_COUNT, rows, columns, 1 + OBJECT_COUNT) int32: a count, then object indices
    radiance  (B, VIEW_COUNT, 3, H, W)
    geometry  (B, GEOMETRY_SIZE, H / 2, W / 2), of the reference view
"""

import math

from . import layout
from .textures import compute_albedo, sample_noise
from .vectors import (
    HALF,
    ONE,
    ZERO,
    Array,
    Vector,
    add_scaled,
    apply_matrix,
    apply_transpose,
    compile_function,
    cross,
    divide_vectors,
    dot,
    f32,
    i32,
    load_vector,
    multiply_vectors,
    scale_vector,
)

SKY_DEPTH_M = f32(1e4)
MIN_DEPTH_M = f32(0.02)
PRIMARY_RAY, PRIOR_RAY, REFLECTED_RAY = range(3)
Hit = tuple[float, int, Vector, Vector]  # depth, object index or -1, local point, local normal


@compile_function
def get_center(row: Array, time: float) -> Vector:
    return add_scaled(load_vector(row, layout.CENTER), load_vector(row, layout.VELOCITY), time)


@compile_function
def is_present(row: Array, time: float) -> bool:
    start_time, end_time = row[layout.START_TIME], row[layout.END_TIME]
    is_present: bool = row[layout.SHAPE] >= ZERO and start_time <= time and time < end_time
    return is_present


@compile_function
def intersect_slab(origin: float, direction: float) -> tuple[float, float]:
    """Return the ray parameters of the entry into and the exit from [-1, 1]."""
    inverse = ONE / (direction if abs(direction) > f32(1e-9) else f32(1e-9))
    return -origin * inverse - abs(inverse), -origin * inverse + abs(inverse)


@compile_function
def intersect_box(origin: Vector, direction: Vector) -> tuple[float, Vector]:
    """Return the ray parameter, negative for a miss, and the normal, for the box [-1, 1]^3."""
    entry_x, exit_x = intersect_slab(origin[0], direction[0])
    entry_y, exit_y = intersect_slab(origin[1], direction[1])
    entry_z, exit_z = intersect_slab(origin[2], direction[2])
    if entry_x >= entry_y and entry_x >= entry_z:
        entry, normal = entry_x, (-direction[0], ZERO, ZERO)
    elif entry_y >= entry_z:
        entry, normal = entry_y, (ZERO, -direction[1], ZERO)
    else:
        entry, normal = entry_z, (ZERO, ZERO, -direction[2])
    return (entry if entry < min(exit_x, min(exit_y, exit_z)) else -ONE), normal


@compile_function
def intersect_quadric(origin: Vector, direction: Vector, y_weight: float) -> tuple[float, Vector]:
    """Like `intersect_box`, for the unit sphere (`y_weight` 1) or open cylinder (`y_weight` 0)."""
    start = origin[0], origin[1] * y_weight, origin[2]
    step = direction[0], direction[1] * y_weight, direction[2]
    squared_length = max(dot(step, step), f32(1e-12))
    middle = -dot(start, step) / squared_length
    closest = add_scaled(start, step, middle)
    margin = ONE - dot(closest, closest)
    if margin <= ZERO:
        return -ONE, closest
    entry = middle - math.sqrt(margin / squared_length)
    is_inside = abs(origin[1] + direction[1] * entry) <= ONE
    return (entry if is_inside else -ONE), add_scaled(start, step, entry)


@compile_function
def is_hole(row: Array, point: Vector) -> bool:
    seed, frequency = i32(row[layout.SEED]), f32(4) / row[layout.HALF_SIZE + 1]
    density = sample_noise(scale_vector(point, frequency), seed, ONE)
    density += f32(0.6) * sample_noise(scale_vector(point, frequency * f32(3.25)), seed, ONE)
    is_hole: bool = density < row[layout.POROSITY] - f32(0.6)
    return is_hole


@compile_function
def trace_ray(
    scene: Array, tile: Array, origin: Vector, direction: Vector, time: float, ray_type: int
) -> Hit:
    """Return the nearest hit among the objects of `tile`, or among all for a REFLECTED_RAY.

    A PRIOR_RAY ignores holes, and objects whose PRIOR_OPACITY is below 1.
    """
    hit = SKY_DEPTH_M, i32(-1), (ZERO, ZERO, ZERO), (ZERO, ZERO, ZERO)
    for slot in range(layout.OBJECT_COUNT if ray_type == REFLECTED_RAY else tile[0]):
        index = i32(slot if ray_type == REFLECTED_RAY else tile[1 + slot])
        row = scene[index]
        if not is_present(row, time) or (ray_type == PRIOR_RAY and row[layout.PRIOR_OPACITY] < ONE):
            continue
        half_size = load_vector(row, layout.HALF_SIZE)
        start = apply_matrix(row, layout.ROTATION, add_scaled(origin, get_center(row, time), -ONE))
        start = divide_vectors(start, half_size)
        step = divide_vectors(apply_matrix(row, layout.ROTATION, direction), half_size)
        shape = i32(row[layout.SHAPE])
        if shape == layout.BOX:
            depth, normal = intersect_box(start, step)
        else:
            y_weight = ONE if shape == layout.ELLIPSOID else ZERO
            depth, normal = intersect_quadric(start, step, y_weight)
        if depth <= MIN_DEPTH_M or depth >= hit[0]:
            continue
        point = multiply_vectors(add_scaled(start, step, depth), half_size)
        if ray_type == PRIMARY_RAY and row[layout.POROSITY] > ZERO and is_hole(row, point):
            continue
        hit = depth, index, point, divide_vectors(normal, half_size)
    return hit


@compile_function
def get_world_normal(scene: Array, hit: Hit) -> Vector:
    normal = apply_transpose(scene[hit[1]], layout.ROTATION, hit[3])
    return scale_vector(normal, ONE / math.sqrt(max(dot(normal, normal), f32(1e-30))))


@compile_function
def shade_hit(scene: Array, camera: Array, hit: Hit, direction: Vector, focal_px: float) -> Vector:
    """Return the diffuse RGB radiance of `hit`, or the sky's."""
    if hit[1] < 0:
        cloud = sample_noise(scale_vector(direction, f32(4)), 1, ONE)
        return scale_vector(load_vector(camera, layout.SKY_COLOR), ONE + f32(0.3) * cloud)
    row, normal = scene[hit[1]], get_world_normal(scene, hit)
    footprint_m = hit[0] / focal_px / math.sqrt(max(abs(dot(normal, direction)), f32(0.03)))
    shadow = sample_noise(scale_vector(hit[2], HALF), i32(row[layout.SEED]) + 99, ONE)
    diffuse = f32(0.55) + f32(0.45) * dot(normal, load_vector(camera, layout.LIGHT))
    irradiance = diffuse * (ONE + f32(0.35) * shadow) + f32(0.15)
    return scale_vector(compute_albedo(row, hit[2], footprint_m), irradiance)


@compile_function
def is_behind_plane(row: Array, offset: Vector, normal: Vector) -> bool:
    """Return whether the bounding box, centered at `offset`, lies behind a plane through 0."""
    half_size = load_vector(row, layout.HALF_SIZE)
    x, y, z = multiply_vectors(apply_matrix(row, layout.ROTATION, normal), half_size)
    return dot(normal, offset) + abs(x) + abs(y) + abs(z) < ZERO


@compile_function
def cull_tile(
    thread: int, objects: Array, cameras: Array, tiles: Array, radiance: Array, geometry: Array
) -> None:
    """List the objects whose bounding boxes may intersect one tile's frustum."""
    row_count, column_count = tiles.shape[2], tiles.shape[3]
    column, tile_row = thread % column_count, thread // column_count % row_count
    image = thread // (column_count * row_count)
    item, view = image // layout.VIEW_COUNT, image % layout.VIEW_COUNT
    camera, tile = cameras[item, view], tiles[item, view, tile_row, column]
    left, top = f32(column * layout.TILE_WIDTH - 1), f32(tile_row * layout.TILE_HEIGHT - 1)
    right, bottom = left + f32(layout.TILE_WIDTH + 1), top + f32(layout.TILE_HEIGHT + 1)
    top_left = apply_matrix(camera, layout.RAY_MATRIX, (left, top, ONE))
    top_right = apply_matrix(camera, layout.RAY_MATRIX, (right, top, ONE))
    bottom_right = apply_matrix(camera, layout.RAY_MATRIX, (right, bottom, ONE))
    bottom_left = apply_matrix(camera, layout.RAY_MATRIX, (left, bottom, ONE))
    time, position = camera[layout.TIME], load_vector(camera, layout.POSITION)
    count = 0
    for index in range(layout.OBJECT_COUNT):
        row = objects[item, index]
        offset = add_scaled(get_center(row, time), position, -ONE)
        if is_present(row, time) and not (
            is_behind_plane(row, offset, cross(top_left, top_right))
            or is_behind_plane(row, offset, cross(top_right, bottom_right))
            or is_behind_plane(row, offset, cross(bottom_right, bottom_left))
            or is_behind_plane(row, offset, cross(bottom_left, top_left))
        ):
            count += 1
            tile[count] = index
    tile[0] = count


@compile_function
def render_radiance(
    thread: int, objects: Array, cameras: Array, tiles: Array, radiance: Array, geometry: Array
) -> None:
    """Write one pixel's radiance: the mean of two rays, and one reflection."""
    height, width = radiance.shape[3], radiance.shape[4]
    u, v, image = thread % width, thread // width % height, thread // (width * height)
    item, view = image // layout.VIEW_COUNT, image % layout.VIEW_COUNT
    scene, camera = objects[item], cameras[item, view]
    tile = tiles[item, view, v // layout.TILE_HEIGHT, u // layout.TILE_WIDTH]
    time, origin = camera[layout.TIME], load_vector(camera, layout.POSITION)
    color = ZERO, ZERO, ZERO
    direction, focal_px, weight = color, camera[layout.FOCAL], HALF
    for ray in range(3):
        if ray < 2:
            offset = f32(ray) * HALF - f32(0.25)
            pixel = f32(u) + offset, f32(v) + offset, ONE
            direction = apply_matrix(camera, layout.RAY_MATRIX, pixel)
        ray_type = PRIMARY_RAY if ray < 2 else REFLECTED_RAY
        hit = trace_ray(scene, tile, origin, direction, time, ray_type)
        color = add_scaled(color, shade_hit(scene, camera, hit, direction, focal_px), weight)
        if ray == 1:
            if hit[1] < 0 or scene[hit[1], layout.GLOSS] <= ZERO:
                break
            normal, weight = get_world_normal(scene, hit), scene[hit[1], layout.GLOSS]
            color = scale_vector(color, ONE - weight)
            origin = add_scaled(origin, direction, hit[0])
            direction = add_scaled(direction, normal, f32(-2) * dot(normal, direction))
            focal_px *= f32(0.125)  # blurs the reflected texture
    radiance[item, view, 0, v, u] = color[0]
    radiance[item, view, 1, v, u] = color[1]
    radiance[item, view, 2, v, u] = color[2]


@compile_function
def render_geometry(
    thread: int, objects: Array, cameras: Array, tiles: Array, radiance: Array, geometry: Array
) -> None:
    """Write the depth, the prior's depth and the masks at the center of one 2x2 pixel cell."""
    height, width = geometry.shape[2], geometry.shape[3]
    u, v, item = thread % width, thread // width % height, thread // (width * height)
    scene, camera = objects[item], cameras[item, 0]
    tile = tiles[item, 0, 2 * v // layout.TILE_HEIGHT, 2 * u // layout.TILE_WIDTH]
    time, origin = camera[layout.TIME], load_vector(camera, layout.POSITION)
    direction = apply_matrix(camera, layout.RAY_MATRIX, (f32(2 * u) + HALF, f32(2 * v) + HALF, ONE))
    depth, index, _, _ = trace_ray(scene, tile, origin, direction, time, i32(PRIMARY_RAY))
    prior_depth, prior_index, _, _ = trace_ray(scene, tile, origin, direction, time, i32(PRIOR_RAY))
    is_unoccluded = depth < prior_depth
    if prior_index >= 0:
        prior_depth *= math.exp(scene[prior_index, layout.PRIOR_ERROR])
    is_thin, is_dynamic = ZERO, ZERO
    if index >= 0:
        row = scene[index]
        is_thin, is_dynamic = row[layout.IS_THIN], row[layout.IS_DYNAMIC]
        opacity = row[layout.PRIOR_OPACITY]
        if is_unoccluded and opacity < ONE:
            prior_depth = ONE / (opacity / depth + (ONE - opacity) / prior_depth)
    geometry[item, layout.DEPTH, v, u] = depth
    geometry[item, layout.PRIOR_DEPTH, v, u] = prior_depth
    geometry[item, layout.THIN_MASK, v, u] = is_thin
    geometry[item, layout.DYNAMIC_MASK, v, u] = is_dynamic


KERNELS = cull_tile, render_radiance, render_geometry
