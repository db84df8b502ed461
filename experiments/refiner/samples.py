"""Packs frames of a `dinodepth run` output, with the input bag's ground truth, for scoring."""

import importlib.util
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt

from .vectors import Array

BASELINE_RATIOS = 0.04, 0.10  # of the median depth, one per source
MAX_AGE_NS, MAX_ROTATION_RAD = 2 * 10**9, 0.3
MAX_SAMPLE_COUNT = 16
HISTORY_LENGTH = 3  # frames that precede a scored frame, to build its memory


def import_scorer(path: Path) -> Any:
    """Return the scoring script at `path` as a module: it reads bags and defines thin pixels."""
    spec = importlib.util.spec_from_file_location("score", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError(f"--scorer {path} is not a Python file")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def select_sources(stamp: int, poses: dict[int, Array], median_depth_m: float) -> list[int]:
    """Return one earlier stamp per baseline ratio, or `stamp` itself if there is none."""
    candidates = {}
    for other, pose in poses.items():
        if 0 < stamp - other < MAX_AGE_NS:
            relative = np.linalg.inv(pose) @ poses[stamp]
            angle = np.linalg.norm(cv2.Rodrigues(relative[:3, :3])[0])
            penalty = (angle / MAX_ROTATION_RAD) ** 2 + 0.3 * (stamp - other) / 1e9
            candidates[other] = np.linalg.norm(relative[:3, 3]) / median_depth_m + 1e-4, penalty
    sources: list[int] = []
    for ratio in BASELINE_RATIOS:
        costs = [
            (abs(np.log(baseline / ratio)) + penalty + 9 * (other in sources), other)
            for other, (baseline, penalty) in candidates.items()
        ]
        sources.append(min(costs)[1] if costs else stamp)
    return sources


def pack_frame(
    stamp: int, depth: Array, poses: dict[int, Array], colors: dict[int, Any]
) -> dict[str, Array]:
    """Return the network's inputs for one frame, and its pose."""
    sources = select_sources(stamp, poses, float(np.median(depth[np.isfinite(depth)])))
    nearest = distance_transform_edt(np.isnan(depth), return_distances=False, return_indices=True)
    relative = [
        np.linalg.inv(poses[o]) @ poses[stamp] if o != stamp else np.eye(4) for o in sources
    ]
    frame = {
        "log_prior": np.log(depth[tuple(nearest)].clip(0.1, 110)).astype(np.float16),
        "source_from_reference": np.array(relative),
        "world_from_camera": poses[stamp],
    }
    for view, other in enumerate([stamp, *sources]):
        image = colors[other].data.reshape(*depth.shape, 3)
        bgr = image[..., ::-1] if colors[other].encoding == "rgb8" else image
        frame[f"image{view}"] = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 97])[1]
    return frame


def pack_truth(scorer: Any, message: Any, camera: Any, depth: Array, info: Any) -> dict[str, Array]:
    """Return, per ground-truth pixel in the published image, its index and both depths."""
    encoded: Any = cv2.imdecode(message.data[12:], cv2.IMREAD_UNCHANGED)
    truth = encoded / 1000
    true, index = scorer.sample(truth, camera, np.arange(depth.size).reshape(depth.shape), info)
    is_inside = np.isfinite(index)
    index = index[is_inside].astype(np.int32)
    return {
        "true": true[is_inside].astype(np.float32),
        "pixel_index": index,
        "published": depth.ravel()[index],
        "is_thin": scorer.find_thin_pixels(truth, camera.k[0])[is_inside],
    }


def pack_samples(input_bag: Path, output_bag: Path, samples_path: Path, scorer_path: Path) -> None:
    """Write frames under "STAMP.name", and each sample's stamps under "sequence.INDEX"."""
    scorer = import_scorer(scorer_path)
    transform = next(scorer.messages(input_bag, "/tf_static"))[1].transforms[0].transform
    base_from_camera = scorer.matrix(transform.translation, transform.rotation)
    colors = dict(scorer.messages(output_bag, "/dinodepth/color/image_rect"))
    poses = {
        stamp: scorer.matrix(m.pose.pose.position, m.pose.pose.orientation) @ base_from_camera
        for stamp, m in scorer.messages(output_bag, "/dinodepth/visual_odom")
        if stamp in colors
    }
    depths = {
        stamp: scorer.metres(m)
        for stamp, m in scorer.messages(output_bag, "/dinodepth/depth/image_rect")
        if stamp in poses and np.isfinite(scorer.metres(m)).mean() > 0.2
    }
    truths = dict(scorer.messages(input_bag, "/truth/camera/depth/compressedDepth"))
    camera = next(scorer.messages(input_bag, "/camera/camera_info"))[1]
    info = next(scorer.messages(output_bag, "/dinodepth/depth/camera_info"))[1]
    stamps = sorted(depths)
    scored = [index for index, stamp in enumerate(stamps) if stamp in truths]
    if not scored:
        raise ValueError(f"no depth image of {output_bag} has ground truth in {input_bag}")
    scored = scored[:: -(-len(scored) // MAX_SAMPLE_COUNT)]
    arrays: dict[str, Any] = {"intrinsics": info.p[[0, 5, 2, 6]], "count": len(scored)}
    for sample_index, index in enumerate(scored):
        sequence = stamps[max(index - HISTORY_LENGTH, 0) : index + 1]
        arrays[f"sequence.{sample_index}"] = np.array(sequence)
        for stamp in sequence:
            frame = pack_frame(stamp, depths[stamp], poses, colors)
            if stamp == stamps[index]:
                frame |= pack_truth(scorer, truths[stamp], camera, depths[stamp], info)
            arrays |= {f"{stamp}.{name}": array for name, array in frame.items()}
    np.savez(samples_path, **arrays)
