"""Domain adaptation: photometric loss, sparse landmarks, and distillation of the initial head."""

from torch.nn import functional

from dinodepth_ros.models.architectures.lite_head import LiteHead
from dinodepth_ros.training.batches import Batch
from dinodepth_ros.training.landmark_loss import LandmarkBatch
from dinodepth_ros.training.losses import compute_gradient_loss, compute_scale_regularizer
from dinodepth_ros.training.photometric_loss import MultiViewBatch, compute_reprojection_loss
from dinodepth_ros.training.recipes.base import LEARNING_RATE, LossTerms, ParameterGroups, Recipe
from dinodepth_ros.training.recipes.self_supervised import (
    DOWNSAMPLE_FACTORS,
    compute_depth_smoothness_loss,
)

PHOTOMETRIC_WEIGHT, LANDMARK_WEIGHT, TEACHER_WEIGHT, TEACHER_GRADIENT_WEIGHT = 2.0, 0.5, 0.25, 0.1
FINE_DOWNSAMPLE_FACTORS = (1, 2)
HUBER_LOG_DELTA = 0.2
# A leading vehicle triangulates too far, so depth beyond the teacher's incurs a hinge loss.
MAX_LOG_DEPTH_INCREASE = 0.35


class AdaptRecipe(Recipe):
    head: LiteHead

    def get_parameter_groups(self) -> ParameterGroups:
        """Fine-tune only the linear readouts, which limits catastrophic forgetting."""
        if not self.teacher:
            return super().get_parameter_groups()
        return [(LEARNING_RATE, [p for p in self.head.patch_readouts.parameters() if p.ndim > 1])]

    def forward(self, batch: Batch, _progress: float) -> LossTerms:
        views = MultiViewBatch.from_samples(batch.targets, batch.image.device)
        landmarks = LandmarkBatch.from_samples(batch.targets, batch.image.device)
        output = self.compute_output(batch)
        student = landmarks.to_metric_scale(output[:, 0])  # log inverse depth
        terms = {
            "scale regularizer": compute_scale_regularizer(output),
            "auxiliary": self.compute_auxiliary_loss(batch, output),
        }
        if (teacher_output := self.compute_teacher_output(batch)) is None:
            is_inlier, factors = landmarks.weight > 0, DOWNSAMPLE_FACTORS
            terms["smoothness"] = compute_depth_smoothness_loss(output, views)
        else:
            teacher = landmarks.to_metric_scale(teacher_output[:, 0])
            not_sky, factors = teacher_output[:, 1] < 0, FINE_DOWNSAMPLE_FACTORS
            is_inlier = landmarks.compute_log_error(teacher) > -MAX_LOG_DEPTH_INCREASE
            is_inlier &= ~landmarks.compute_edge_mask(teacher)
            loss = functional.smooth_l1_loss(
                student, teacher, reduction="none", beta=HUBER_LOG_DELTA
            )
            loss = TEACHER_WEIGHT * loss + (teacher - student - MAX_LOG_DEPTH_INCREASE).relu()
            gradient_loss = compute_gradient_loss(student - teacher, not_sky)
            terms["teacher"] = (loss * not_sky).mean() + TEACHER_GRADIENT_WEIGHT * gradient_loss
        warp = views.compute_warp(student)
        terms["photometric"] = PHOTOMETRIC_WEIGHT * compute_reprojection_loss(views, warp, factors)
        terms["landmarks"] = LANDMARK_WEIGHT * landmarks.compute_loss(student, is_inlier)
        return terms
