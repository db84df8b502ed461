"""The stereo and monocular recipes, which learn metric depth by view synthesis."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from dinodepth_ros.inference.two_view.network import POSE_NETWORK
from dinodepth_ros.inference.two_view.optical_flow import ClassicalFlow, compute_classical_flow
from dinodepth_ros.inference.two_view.posed_image import PosedImage
from dinodepth_ros.models.architectures.lite_head import LiteHead
from dinodepth_ros.odometry import pose_cnn
from dinodepth_ros.training.batches import Batch
from dinodepth_ros.training.photometric_loss import (
    MultiViewBatch,
    compute_reprojection_loss,
    compute_smoothness_loss,
    group_views,
    sample_maps,
    to_tensor,
)
from dinodepth_ros.training.recipes.base import LossTerms, NetworkChannels, Recipe, get_or_compute

DOWNSAMPLE_FACTORS: tuple[int, ...] = (2, 4, 8)  # coarse scales widen the basin of convergence
SMOOTHNESS_WEIGHT, LEFT_RIGHT_WEIGHT, VELOCITY_WEIGHT, RANGE_WEIGHT = 0.03, 0.05, 0.1, 0.05
MASK_WARMUP_FRACTION = 0.1  # of training, in which depth and pose are too inaccurate to auto-mask
# A depth that starts too small warps worse than the identity, and stays auto-masked.
INITIAL_LOG_DEPTH_MARGIN = 0.4


class SelfSupervisedRecipe(Recipe):
    IS_METRIC = True
    head: LiteHead

    @torch.no_grad()
    def initialize_from_batch(self, batch: Batch) -> None:
        """Grid-search the output's scale, because the loss has a gradient only near its optimum."""
        views = MultiViewBatch.from_samples(batch.targets, batch.image.device)
        log_inverse_depth = self.compute_output(batch)[:, 0]
        baseline_m = float(views.source_from_target[..., :3, 3].norm(dim=-1).mean())

        def compute_error(offset: float) -> float:
            warp = views.compute_warp(log_inverse_depth + offset)
            return float(compute_reprojection_loss(views, warp, (8,), auto_mask=False))

        # With this offset, the median depth equals the baseline.
        unit_offset = -math.log(baseline_m) - float(log_inverse_depth.median())
        offset = min((unit_offset - 1.5 - 0.15 * i for i in range(24)), key=compute_error)
        assert self.head.output.bias is not None
        self.head.output.bias[0] += offset - INITIAL_LOG_DEPTH_MARGIN

    def compute_photometric_loss(
        self, views: MultiViewBatch, warp: Tensor, progress: float
    ) -> Tensor:
        auto_mask = self.auto_mask and progress >= MASK_WARMUP_FRACTION
        return compute_reprojection_loss(views, warp, DOWNSAMPLE_FACTORS, auto_mask=auto_mask)


class StereoRecipe(SelfSupervisedRecipe):
    """Photometric loss and left-right consistency (Godard et al., 2017), without rectification."""

    def forward(self, batch: Batch, progress: float) -> LossTerms:
        views = MultiViewBatch.from_samples(batch.targets, batch.image.device)
        output = self.compute_output(batch)
        points = views.transform_to_sources(output[:, 0].exp(), views.source_from_target)
        warp = views.project_points(points)
        # The two cameras of a pair are adjacent in the batch.
        other = sample_maps(output[torch.arange(len(output)) ^ 1, :1], warp[:, 0].detach())[:, 0]
        residual = output[:, 0] - points[:, 0, ..., 2].clamp(min=0.1).log() - other
        in_image = warp[:, 0].abs().amax(-1) < 1
        return {
            "photometric": self.compute_photometric_loss(views, warp, progress),
            "left-right": LEFT_RIGHT_WEIGHT * (residual.abs().clamp(max=0.3) * in_image).mean(),
            "smoothness": compute_depth_smoothness_loss(output, views),
            "auxiliary": self.compute_auxiliary_loss(batch, output),
        }


class MonocularRecipe(SelfSupervisedRecipe):
    """Depth and a pose CNN (Zhou et al., 2017), with a velocity loss (Guizilini et al., 2020)."""

    TWO_VIEW_NETWORKS: ClassVar[NetworkChannels] = {
        POSE_NETWORK: (pose_cnn.INPUT_CHANNELS, pose_cnn.OUTPUT_CHANNELS)
    }

    @torch.no_grad()
    def initialize_from_batch(self, batch: Batch) -> None:
        super().initialize_from_batch(batch)
        _, range_residual = self._run_pose_cnn(batch, self.compute_output(batch))
        bias: Any = self.stacks[POSE_NETWORK][-1].bias  # type: ignore[index]
        bias[2] += range_residual.mean() / pose_cnn.LOG_INVERSE_RANGE_SCALE

    def forward(self, batch: Batch, progress: float) -> LossTerms:
        views = MultiViewBatch.from_samples(batch.targets, batch.image.device)
        inverse_depth, poses, terms = self.predict_depth_and_motion(batch, views, progress)
        warp = views.project_points(views.transform_to_sources(inverse_depth, poses))
        return terms | {"photometric": self.compute_photometric_loss(views, warp, progress)}

    def predict_depth_and_motion(
        self, batch: Batch, views: MultiViewBatch, progress: float
    ) -> tuple[Tensor, Tensor, LossTerms]:
        """Return inverse depth, source_from_target as (B, S, 3, 4), and the losses on them.

        Each translation is rescaled to the odometry's length, which makes the depth metric.
        """
        output = self.compute_output(batch)
        cnn_output, range_residual = self._run_pose_cnn(batch, output)
        features, *rays = _get_pose_inputs(batch)
        with batch.image.device:
            rotation, translation_m = pose_cnn.fit_relative_pose(torch, features, cnn_output, *rays)
        baseline_m = views.source_from_target[..., :3, 3].norm(dim=-1).view(-1, 1)
        ratio = translation_m.norm(dim=-1, keepdim=True) / baseline_m + 1e-4
        poses = torch.cat([rotation, (translation_m / ratio)[..., None]], 2)
        if self.teacher and progress < MASK_WARMUP_FRACTION:
            output = output.detach()  # inaccurate poses would degrade a trained head
        inverse_depth = output[:, 0].exp()
        terms = {
            "velocity": VELOCITY_WEIGHT * ratio.log().abs().mean(),
            "ranges": RANGE_WEIGHT * range_residual.abs().mean(),
            "smoothness": compute_depth_smoothness_loss(output, views),
            "auxiliary": self.compute_auxiliary_loss(batch, output),
        }
        return inverse_depth, poses.view(len(output), -1, 3, 4), terms

    def _run_pose_cnn(self, batch: Batch, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the CNN's output, and per cell the head's log inverse range minus the CNN's."""
        features, rays, _ = _get_pose_inputs(batch)
        cnn_output = self.stacks[POSE_NETWORK](features)
        target = functional.adaptive_avg_pool2d(output[:, 0].detach(), cnn_output.shape[1:3])
        target = target.flatten(1).repeat_interleave(len(features) // len(output), 0)
        predicted = pose_cnn.decode_log_inverse_range(torch, cnn_output, rays)[..., 0]
        return cnn_output, target + rays[..., 2].log() - predicted


def compute_depth_smoothness_loss(output: Tensor, views: MultiViewBatch) -> Tensor:
    return SMOOTHNESS_WEIGHT * compute_smoothness_loss(output[:, :1], views.target)


def compute_pair_flows(batch: Batch) -> list[tuple[PosedImage, PosedImage, ClassicalFlow]]:
    """Return (target, source, flow) tuples. Caching them would take twice the features' memory."""
    return [
        (target, source, compute_classical_flow(target, source))
        for target, *sources in group_views(batch.targets)
        for source in sources
    ]


def _get_pose_inputs(batch: Batch) -> list[Tensor]:
    def compute_inputs() -> list[Tensor]:
        inputs = [pose_cnn.compute_pose_features(*pair) for pair in compute_pair_flows(batch)]
        return [to_tensor(arrays, batch.image.device) for arrays in zip(*inputs, strict=True)]

    return get_or_compute(batch, POSE_NETWORK, compute_inputs)
