"""Scores an output bag with the shared directory's independent scorer."""

import runpy
from types import SimpleNamespace

import cv2
import numpy as np


def score_camera(shared_directory, source, output, camera):
    """Score one camera of a rig."""
    metrics = runpy.run_path(shared_directory / "score.py")["depth_figures"]
    return metrics(source, output, camera, f"/dinodepth/{camera}/depth/image_rect")


def score_bag(shared_directory, source, output):
    score = SimpleNamespace(**runpy.run_path(shared_directory / "score.py"))
    metrics = score.depth_figures(source, output, "camera", "/dinodepth/depth/image_rect")
    metrics |= score.motion_figures(source, output, "/dinodepth/visual_odom")
    return metrics | _compute_sigma_coverage(score, source, output)


def _compute_sigma_coverage(score, source, output):
    """The mean fraction of a frame's true errors that lie within the published sigma."""
    truths = dict(score.messages(source, "/truth/camera/depth/compressedDepth"))
    cameras = dict(score.messages(source, "/camera/camera_info"))
    names = "image_rect", "sigma", "camera_info"
    streams = (score.messages(output, f"/dinodepth/depth/{name}") for name in names)
    fractions = []
    for (stamp, depth), (_, sigma), (_, info) in zip(*streams, strict=True):
        if stamp in truths:
            truth = cv2.imdecode(truths[stamp].data[12:], cv2.IMREAD_UNCHANGED) / 1000
            (true, published), (_, expected) = (
                score.sample(truth, cameras[stamp], score.metres(m), info) for m in (depth, sigma)
            )
            known = np.isfinite(published)
            fractions.append(np.mean((np.abs(published / true - 1) < expected)[known]))
    return {"within_sigma": np.mean(fractions)} if fractions else {}
