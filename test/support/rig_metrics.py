"""Runs a rig's bag, and measures the consistency of its overlapping depths."""

import itertools

import numpy as np
from support.rig_harness import decode_points

from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.geometry.rectification import sample_bilinear
from dinodepth_ros.geometry.se3 import invert_pose
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.inputs import decode_camera_info
from dinodepth_ros.ros.decoding.poses import decode_transforms
from dinodepth_ros.tools.cli.main import main

RING_CAMERA_NAMES = [f"camera_0{number}" for number in (1, 5, 7, 9, 8, 6)]


def run_rig_bag(source, output, cameras, odom):
    images = [f"--image=/{camera}/image_raw" for camera in cameras]
    assert main(["run", str(source), str(output), *images, "--odom", odom]) == 0


def compute_cross_view_errors(source, output):
    """For each frame of each two neighbors, the median relative difference of their depths."""
    with BagReader(source) as bag:
        frames = (
            f
            for _, m in bag.read_messages(["/tf_static"])
            for f in decode_transforms(m, static=True)
        )
        extrinsics = {frame.child_frame: frame.parent_from_child for frame in frames}
    with BagReader(output) as bag:
        for first, second in itertools.pairwise([*RING_CAMERA_NAMES, RING_CAMERA_NAMES[0]]):
            names = f"{first}/points", f"{second}/depth/image_rect", f"{second}/depth/camera_info"
            streams = ([m for _, m in bag.read_messages([f"/dinodepth/{name}"])] for name in names)
            for cloud, image, info in zip(*streams, strict=True):
                pose = (
                    invert_pose(extrinsics[image.header.frame_id])
                    @ extrinsics[cloud.header.frame_id]
                )
                points_m = decode_points(cloud) @ pose[:3, :3].T + pose[:3, 3]
                camera_model = decode_camera_info(info).create_camera_model(
                    (info.width, info.height), rectified=True
                )
                pixels, in_image = camera_model.project_points(points_m)
                error = (
                    sample_bilinear(decode_depth(image), pixels[in_image].round())
                    / points_m[in_image, 2]
                    - 1
                )
                yield np.median(np.abs(error[np.isfinite(error)]))
