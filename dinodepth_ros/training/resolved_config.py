"""Validates a training configuration and resolves its defaults."""

from dataclasses import dataclass, replace
from typing import Any

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import expand_user_path
from dinodepth_ros.datasets.training_data import is_labeled_dataset
from dinodepth_ros.models.model import EIGEN, LITE, PLANES, BackboneSource, Model, TrainedHeadSource
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.models.spec import ModelSpec
from dinodepth_ros.training.config import (
    ADAPT,
    IMAGENET_ENCODERS,
    MONOCULAR,
    SUPERVISED,
    UNTRAINED,
    TrainingConfig,
)


@dataclass(frozen=True, kw_only=True)
class ResolvedTrainingConfig(TrainingConfig):
    recipe: str
    head_type: str
    batch_size: int
    initial_model: Model | None  # None for an untrained head
    initial_weights: TrainedHeadSource | None
    backbone: BackboneSource
    model_spec: ModelSpec


def resolve_config(config: TrainingConfig) -> ResolvedTrainingConfig:
    model = source = None
    backbone = BackboneSource(taps=tuple(config.block_count * i // 4 - 1 for i in (1, 2, 3, 4)))
    if config.initial_model_name != UNTRAINED:
        model = open_model(config.initial_model_name)
        if not isinstance(model.source, TrainedHeadSource):
            raise DinoDepthError(
                f"--start takes none, lite or a directory that train wrote, not {model.name}"
            )
        source, backbone = model.source, model.source.backbone
    head_type = _resolve_head_type(config, source)
    recipe = _resolve_recipe(config, head_type)
    spec = model.spec if model else ModelSpec()
    resolved: dict[str, Any] = {
        "output_directory": expand_user_path(config.output_directory).absolute(),
        "recipe": recipe,
        "head_type": head_type,
        "batch_size": config.batch_size or (8 if recipe == SUPERVISED and head_type == LITE else 4),
    }
    if source and source.head_type != LITE:
        resolved["disabled_parts"] = source.disabled_parts
    return ResolvedTrainingConfig(
        **vars(config) | resolved,
        initial_model=model,
        initial_weights=source,
        backbone=IMAGENET_ENCODERS[config.encoder_name] if config.encoder_name else backbone,
        model_spec=replace(spec, patches=config.patch_count or spec.patches),
    )


def _resolve_head_type(config: TrainingConfig, source: TrainedHeadSource | None) -> str:
    head_type = config.head_type or (source.head_type if source else LITE)
    if config.disabled_parts and head_type != PLANES:
        raise DinoDepthError(f"--without requires --head {PLANES}")
    if source and source.head_type != LITE:
        has_other_parts = tuple(config.disabled_parts) not in ((), source.disabled_parts)
        if head_type != source.head_type or has_other_parts:
            raise DinoDepthError(
                f"{config.initial_model_name} has a different head: omit --head and --without"
            )
    if head_type == LITE and config.encoder_name:
        raise DinoDepthError(f"--encoder requires --head {PLANES} or --head {EIGEN}")
    if head_type == PLANES and not (source or config.encoder_name):
        raise DinoDepthError(
            f"on DINOv2, {PLANES} requires a trained {LITE} head: train one and pass it to --start"
        )
    if head_type != LITE and config.recipe not in (None, SUPERVISED):
        raise DinoDepthError(f"--head {head_type} requires --recipe {SUPERVISED}")
    return head_type


def _resolve_recipe(config: TrainingConfig, head_type: str) -> str:
    for path in filter(None, (*config.data_paths, config.validation_path)):
        if not path.exists():
            raise DinoDepthError(f"{path} does not exist")
    has_labels = config.rendered_image_count or any(map(is_labeled_dataset, config.data_paths))
    recipe = config.recipe or (SUPERVISED if has_labels or head_type != LITE else ADAPT)
    if has_labels and recipe != SUPERVISED:
        raise DinoDepthError(f"{recipe} trains on bags; stills and --rendered need {SUPERVISED}")
    if not config.auto_mask and recipe != MONOCULAR:
        raise DinoDepthError(f"--no-mask is for {MONOCULAR} alone")
    if not (config.data_paths or config.rendered_image_count):
        raise DinoDepthError("no training data: pass bags, stills or --rendered")
    return recipe
