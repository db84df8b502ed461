"""Supervised training of the lite, eigen and planes heads, on dense or sparse depth labels."""

from collections.abc import Collection

import torch
from torch import Tensor

from dinodepth_ros.models.architectures.depth_networks import to_unit_range
from dinodepth_ros.models.architectures.planes_head import EncodedFeatures, PlanesHead
from dinodepth_ros.models.model import STAGE_3D
from dinodepth_ros.training import losses
from dinodepth_ros.training.batches import Batch
from dinodepth_ros.training.distribution_regression import DistributionRegression
from dinodepth_ros.training.features import create_autocast_context
from dinodepth_ros.training.recipes.base import (
    LossTerms,
    ParameterGroups,
    Recipe,
    get_or_compute,
    run_head,
)

FIRST_STAGE_FRACTION = 0.5
DECODER_LEARNING_RATE = 3e-3
POINT_WEIGHT, NORMAL_WEIGHT = 0.5, 0.5


class SupervisedRecipe(Recipe):
    def forward(self, batch: Batch, _progress: float) -> LossTerms:
        output = self.compute_output(batch)
        return {"labels": losses.compute_supervised_loss(output, *_get_label_tensors(batch))}


class EigenRecipe(Recipe):
    """Trains the coarse network first, and then the fine one as well (after Eigen et al., 2014)."""

    IS_METRIC = True

    def forward(self, batch: Batch, progress: float) -> LossTerms:
        output = run_head(self.head, batch, refine=progress >= FIRST_STAGE_FRACTION)
        return losses.compute_metric_losses(output, *_get_label_tensors(batch)[:3])


class PlanesRecipe(Recipe):
    """Trains with image-space losses first, and then with point cloud losses as well."""

    IS_METRIC = True
    head: PlanesHead
    fitted: Tensor  # the number of batches in the regression `fit`

    def __init__(self, head: PlanesHead, disabled_parts: Collection[str]) -> None:
        super().__init__(head, is_trained=False)
        self._has_3d_stage = STAGE_3D not in disabled_parts
        self.fit = head.distribution and DistributionRegression(head.distribution)
        self.register_buffer("fitted", torch.tensor(0))

    def get_parameter_groups(self) -> ParameterGroups:
        decoder = [p for name, p in self.head.named_parameters() if not name.startswith("lite.")]
        return [(DECODER_LEARNING_RATE, decoder)]

    def compute_output(self, batch: Batch) -> Tensor:
        with create_autocast_context(batch.image.device):
            return self.head.decode_features(self._get_encoded_features(batch))

    def forward(self, batch: Batch, progress: float) -> LossTerms:
        depth_m, sky, ground, rays = _get_label_tensors(batch)
        if self.fit and batch.index >= self.fitted:
            self._fit_distribution(batch, depth_m, sky)
        output = self.compute_output(batch)
        terms = losses.compute_metric_losses(output, depth_m, sky, ground)
        if self.fit:  # the regression determines the scale
            terms["scale"] = terms["scale"].detach()
        if self._has_3d_stage and progress >= FIRST_STAGE_FRACTION:
            predicted, true = (
                torch.cat([rays * z_m[..., None], z_m[..., None]], 3)
                for z_m in (losses.align_depth_scale(output[:, 0], depth_m), depth_m)
            )
            terms["points"] = POINT_WEIGHT * losses.compute_point_loss(predicted, true)
            normal_loss = losses.compute_virtual_normal_loss(predicted, true, int(progress * 2**31))
            terms["normals"] = NORMAL_WEIGHT * normal_loss
            terms["collinearity"] = losses.compute_collinearity_loss(output[:, 0], depth_m)
        return terms

    @torch.no_grad()
    def _fit_distribution(self, batch: Batch, depth_m: Tensor, sky: Tensor) -> None:
        """Unlabeled pixels take the head's scale-aligned prediction."""
        assert self.fit
        assert self.head.distribution
        output, is_labeled = self.compute_output(batch), depth_m > 0
        dense_m = depth_m.where(is_labeled, losses.align_depth_scale(output[:, 0], depth_m))
        not_sky = (output[:, 1] < 0) & (sky != 1)
        valid = (is_labeled | not_sky) & is_labeled.any((1, 2), keepdim=True)
        self.fit.accumulate_batch(self._get_encoded_features(batch).scene, dense_m.log(), valid)
        self.fit.solve_weights(self.head.distribution)
        self.fitted.fill_(batch.index + 1)

    def _get_encoded_features(self, batch: Batch) -> EncodedFeatures:
        def encode_batch() -> list[Tensor]:
            features = [feature.float() for feature in batch.features]
            with torch.no_grad(), create_autocast_context(batch.image.device):
                maps, scene, skips = self.head.encode_features(features, to_unit_range(batch.image))
            return [tensor.half() for tensor in (maps, scene, *skips)]

        maps, scene, *skips = map(Tensor.float, get_or_compute(batch, "encoded", encode_batch))
        return EncodedFeatures(maps, scene, skips)


def _get_label_tensors(batch: Batch) -> list[Tensor]:
    return [torch.from_numpy(label).to(batch.image.device) for label in batch.targets]
