"""Writes a trained recipe's model directory, and runs such directories in torch, unexported."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.inference.two_view.network import load_two_view_networks
from dinodepth_ros.models.architectures.depth_networks import decode_head_output, to_unit_range
from dinodepth_ros.models.architectures.loading import load_head
from dinodepth_ros.models.manifest import HEAD_FILE, TWO_VIEW_WEIGHTS_FILE, write_trained_manifest
from dinodepth_ros.models.model import BackboneSource, Model, TrainedHeadSource
from dinodepth_ros.models.spec import IMAGE_INPUT, INVERSE_DEPTH, MAP_OUTPUTS, METRIC_DEPTH
from dinodepth_ros.training.evaluation.comparison import CandidateModel
from dinodepth_ros.training.features import FeatureExtractor
from dinodepth_ros.training.recipes.base import Recipe
from dinodepth_ros.training.resolved_config import ResolvedTrainingConfig

logger = logging.getLogger(__name__)


def save_model(recipe: Recipe, config: ResolvedTrainingConfig, directory: Path) -> None:
    directory.mkdir()
    head = {key: value.half().cpu().contiguous() for key, value in recipe.head.state_dict().items()}
    (directory / HEAD_FILE).write_bytes(save(head))
    arrays: dict[str, Any] = {k: v.cpu().numpy() for k, v in recipe.stacks.state_dict().items()}
    if two_view_path := directory / TWO_VIEW_WEIGHTS_FILE if arrays else None:
        np.savez(two_view_path, **arrays)
    output = METRIC_DEPTH if recipe.IS_METRIC else INVERSE_DEPTH
    spec = replace(config.model_spec, output=output, pairs=two_view_path)
    write_trained_manifest(
        directory, config.backbone, spec, config.head_type, config.disabled_parts
    )


def load_two_view_weights(recipe: Recipe, path: Path) -> None:
    """Initialize those two-view networks of `recipe` that `path` contains."""
    if unused := sorted(load_two_view_networks(path).keys() - recipe.TWO_VIEW_NETWORKS.keys()):
        logger.warning("The new model omits these networks of --start: %s", ", ".join(unused))
    with np.load(path) as arrays:
        weights = {name: torch.from_numpy(value) for name, value in arrays.items()}
    recipe.stacks.load_state_dict(weights, strict=False)


def load_candidate_models(models: Sequence[Model], device: torch.device) -> list[CandidateModel]:
    """Models with the same backbone share its features of the latest image."""
    extractors: dict[BackboneSource, FeatureExtractor] = {}
    cache: dict[BackboneSource, tuple[torch.Tensor, list[torch.Tensor]]] = {}  # image, features

    def load_candidate(model: Model) -> CandidateModel:
        assert isinstance(model.source, TrainedHeadSource)
        if (backbone := model.source.backbone) not in extractors:
            extractors[backbone] = FeatureExtractor(backbone, device, model.source.head_type)
        extractor = extractors[backbone]
        head = load_head(model.source, extractor.encoder).to(device).requires_grad_(False)

        def predict_maps(inputs: Mapping[str, Array]) -> dict[str, Array]:
            image = torch.from_numpy(inputs[IMAGE_INPUT]).to(device)
            if backbone not in cache or not torch.equal(cache[backbone][0], image):
                cache[backbone] = image, [feature.float() for feature in extractor(image)]
            maps = decode_head_output(head(cache[backbone][1], to_unit_range(image)))
            return {name: x.cpu().numpy() for name, x in zip(MAP_OUTPUTS, maps, strict=True)}

        networks = load_two_view_networks(model.spec.pairs)
        return CandidateModel(model.name, model.spec, predict_maps, networks)

    return list(map(load_candidate, models))
