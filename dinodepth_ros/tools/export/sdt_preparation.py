"""Caches what loading an SDT model needs: its hyperparameters, and the fast variant's tail."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

import torch
from safetensors.torch import save_model

from dinodepth_ros.models.architectures.depth_networks import SdtHyperparameters, SdtNet
from dinodepth_ros.models.architectures.sdt_loading import (
    SdtWeights,
    read_hyperparameters,
    require_acceptable_score,
)
from dinodepth_ros.models.artifact_paths import FAST_TAIL_FILE, get_hyperparameters_path
from dinodepth_ros.models.cache import get_or_create_file
from dinodepth_ros.models.model import Model, SdtSource
from dinodepth_ros.tools.export.sdt_distillation import distill_fast_tail
from dinodepth_ros.tools.export.sdt_search import (
    predict_disparities,
    score_disparities,
    search_hyperparameters,
)

MAX_PATCH_COUNT = 300  # for scoring and distillation, as the full head is slow

logger = logging.getLogger(__name__)


def prepare_sdt_model(model: Model) -> None:
    source = model.source
    assert isinstance(source, SdtSource)
    weights = SdtWeights(model, source)
    spec = replace(model.spec, patches=min(model.spec.patches, MAX_PATCH_COUNT))
    size_px = spec.compute_input_size((4, 3))

    def build_network(hyperparameters: SdtHyperparameters) -> SdtNet:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return weights.build_network(size_px, hyperparameters).to(device)

    def write_hyperparameters(path: Path) -> None:
        fixed = dict(source.fixed_hyperparameters)
        best, scores = search_hyperparameters(build_network, weights.head_width, size_px, fixed)
        logger.info("Selected %s, with score %.2f", best, scores[best])
        trials = {str(candidate): round(score, 3) for candidate, score in scores.items()}
        result = {"details": asdict(best), "score": scores[best], "tried": trials}
        path.write_text(json.dumps(result, indent=2))

    def write_fast_tail(path: Path) -> None:
        network = build_network(hyperparameters)
        network.head.tail = distill_fast_tail(network, size_px)
        score = score_disparities(predict_disparities(network, size_px))
        logger.info("The fast variant has score %.2f", score)
        require_acceptable_score(score, "the fast variant")
        save_model(network.head.tail.cpu(), str(path))

    get_or_create_file(get_hyperparameters_path(model, source), write_hyperparameters)
    hyperparameters = read_hyperparameters(model, source)
    if source.use_fast_tail:
        get_or_create_file(model.cache_directory / FAST_TAIL_FILE, write_fast_tail)
