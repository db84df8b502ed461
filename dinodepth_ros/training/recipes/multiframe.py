"""A cost volume over the previous frame, with a single-frame teacher (Watson et al., 2021)."""

import math
from typing import ClassVar

import numpy as np
import torch
from torch.nn import functional

from dinodepth_ros.inference.two_view import matcher
from dinodepth_ros.inference.two_view.network import MATCHER_NETWORK
from dinodepth_ros.training.batches import Batch
from dinodepth_ros.training.landmark_loss import LandmarkBatch
from dinodepth_ros.training.losses import compute_scale_regularizer
from dinodepth_ros.training.photometric_loss import (
    MultiViewBatch,
    compute_reprojection_loss,
    resize_maps,
    to_tensor,
)
from dinodepth_ros.training.recipes.base import LossTerms, NetworkChannels, Recipe
from dinodepth_ros.training.recipes.self_supervised import (
    DOWNSAMPLE_FACTORS,
    compute_depth_smoothness_loss,
)

CONSISTENCY_WEIGHT = 0.1
PRIOR_LOG_SIGMA = 0.12  # simulates the head's greater error on images that it was not trained on


class MultiframeRecipe(Recipe):
    """The poses and each image's scale come from the pipeline, as they do in the node."""

    TWO_VIEW_NETWORKS: ClassVar[NetworkChannels] = {
        MATCHER_NETWORK: (matcher.INPUT_CHANNELS, matcher.OUTPUT_CHANNELS)
    }

    def forward(self, batch: Batch, progress: float) -> LossTerms:
        samples, device, output = batch.targets, batch.image.device, self.compute_output(batch)
        views, size = MultiViewBatch.from_samples(samples, device), output.shape[2:]
        single_frame = LandmarkBatch.from_samples(samples, device).to_metric_scale(output[:, 0])
        teacher, rng = single_frame.detach(), np.random.default_rng(int(progress * 1e9))
        noise = to_tensor(rng.normal(0, PRIOR_LOG_SIGMA, (len(samples), 1, 4, 8)), device)
        prior = teacher + resize_maps(noise, size)[:, 0]
        volumes = [
            matcher.build_cost_volume(sample.target_image, sample.neighbors[0], inverse_depth)
            for sample, inverse_depth in zip(samples, prior.exp().cpu().numpy(), strict=True)
        ]
        costs = to_tensor(volumes, device)
        update = matcher.compute_log_correction(torch, costs, self.stacks[MATCHER_NETWORK](costs))
        student = prior + resize_maps(update[:, None], size)[:, 0]

        # A best match over a factor of 2 from the prior indicates a dynamic or textureless region.
        best_index = costs[..., : matcher.HYPOTHESIS_COUNT].argmin(-1)
        best_offset = costs.new_tensor(matcher.LOG_INVERSE_DEPTH_OFFSETS)[best_index]
        outlier = functional.interpolate((best_offset.abs() > math.log(2))[:, None].float(), size)
        teacher_warp, student_warp = map(views.compute_warp, (single_frame, student))
        disagreement = (student - teacher).abs() * (0.5 + outlier[:, 0])
        return {
            "photometric": compute_reprojection_loss(views, teacher_warp, DOWNSAMPLE_FACTORS),
            "matching": compute_reprojection_loss(views, student_warp, (2,), weight=1 - outlier),
            "consistency": CONSISTENCY_WEIGHT * disagreement.mean(),
            "smoothness": compute_depth_smoothness_loss(output, views),
            "scale regularizer": compute_scale_regularizer(output),
            "auxiliary": self.compute_auxiliary_loss(batch, output),
        }
