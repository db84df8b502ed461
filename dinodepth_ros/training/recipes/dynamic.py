"""Joint depth, ego-motion, optical and scene flow: a reduced DRAFT (Guizilini et al., 2022)."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from dinodepth_ros.inference.two_view import optical_flow
from dinodepth_ros.inference.two_view.network import FLOW_NETWORK
from dinodepth_ros.training.batches import Batch
from dinodepth_ros.training.photometric_loss import (
    MultiViewBatch,
    compute_reprojection_loss,
    compute_smoothness_loss,
    resize_maps,
    to_tensor,
)
from dinodepth_ros.training.recipes.base import LossTerms, NetworkChannels
from dinodepth_ros.training.recipes.self_supervised import MonocularRecipe, compute_pair_flows

MOTION_WARMUP_FRACTION = 0.25  # of training, in which an untrained head gives no motion mask
MAX_DYNAMIC_FRACTION = 0.35  # of an image; a larger mask more likely indicates wrong depth
MASK_WEIGHT, RIGIDITY_WEIGHT, FLOW_SMOOTHNESS_WEIGHT, GROUND_CONTACT_WEIGHT = 0.05, 0.5, 0.003, 0.5


class DynamicRecipe(MonocularRecipe):
    TWO_VIEW_NETWORKS: ClassVar[NetworkChannels] = {
        **MonocularRecipe.TWO_VIEW_NETWORKS,
        FLOW_NETWORK: (optical_flow.INPUT_CHANNELS, optical_flow.OUTPUT_CHANNELS),
    }

    def forward(self, batch: Batch, progress: float) -> LossTerms:
        views = MultiViewBatch.from_samples(batch.targets, batch.image.device)
        inverse_depth, poses, terms = self.predict_depth_and_motion(batch, views, progress)
        inputs = _compute_flow_inputs(batch, inverse_depth.detach(), poses.detach())
        coordinates, dynamic_probability, scene_flow = optical_flow.decode_flow_outputs(
            torch, inputs, self.stacks[FLOW_NETWORK](inputs.features)
        )

        def upsample_cells(cells: Tensor) -> Tensor:  # (B S, h, w, C) -> (B, S, H/2, W/2, C)
            maps = resize_maps(cells.permute(0, 3, 1, 2), inverse_depth.shape[1:])
            return torch.unflatten(maps.permute(0, 2, 3, 1), 0, poses.shape[:2])

        def compute_cell_smoothness(cells: Tensor) -> Tensor:
            images = views.target.repeat_interleave(poses.shape[1], 0)
            return compute_smoothness_loss(cells.permute(0, 3, 1, 2), images)

        # Dynamic pixels are warped by their scene flow, and give the depth no gradient.
        use_mask = bool(self.teacher or progress > MOTION_WARMUP_FRACTION)
        mask = (dynamic_probability.detach() > 0.5).float() * use_mask
        mask = upsample_cells(mask).amax(1, keepdim=True)
        mask = mask * (mask.mean((2, 3), keepdim=True) < MAX_DYNAMIC_FRACTION)
        static_points = views.transform_to_sources(inverse_depth, poses)
        points = static_points.lerp(static_points.detach() + upsample_cells(scene_flow), mask)
        flow_points = upsample_cells(functional.pad(coordinates, (0, 1), value=1.0))
        warp, flow_warp = map(views.project_points, (points, flow_points))

        rigid = inputs.static_points[..., :2] / inputs.static_points[..., 2:].clamp(min=0.1)
        residual_flow_px = (coordinates - rigid) / inputs.pixel_size
        # A dynamic object takes the depth of the ground below it: penalize a greater one.
        ground_gap = inverse_depth.log().diff(dim=1).relu() * mask[:, 0, :-1, :, 0]
        labels = inputs.dynamic_mask
        mask_loss = functional.binary_cross_entropy(dynamic_probability, labels, 1 + 3 * labels)
        rigidity_loss = compute_cell_smoothness(scene_flow * labels)
        return {
            "photometric": self.compute_photometric_loss(views, warp, progress),
            "optical flow": compute_reprojection_loss(views, flow_warp, (2,), auto_mask=False),
            "flow smoothness": FLOW_SMOOTHNESS_WEIGHT * compute_cell_smoothness(residual_flow_px),
            "motion mask": MASK_WEIGHT * mask_loss,
            "mask smoothness": MASK_WEIGHT * compute_cell_smoothness(dynamic_probability),
            "rigidity": RIGIDITY_WEIGHT * rigidity_loss,
            "ground contact": GROUND_CONTACT_WEIGHT * ground_gap.mean(),
            **terms,
        }


def _compute_flow_inputs(
    batch: Batch, inverse_depth: Tensor, poses: Tensor
) -> optical_flow.FlowInputs:
    depths = inverse_depth.repeat_interleave(poses.shape[1], 0).cpu().numpy()
    pairs = zip(compute_pair_flows(batch), depths, poses.flatten(0, 1).cpu().numpy(), strict=True)
    inputs = [vars(optical_flow.compute_flow_inputs(*pair, z, pose)) for pair, z, pose in pairs]
    return optical_flow.FlowInputs(
        *(to_tensor([fields[name] for fields in inputs], poses.device) for name in inputs[0])
    )
