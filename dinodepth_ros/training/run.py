"""A training run: loads the data, trains, writes the model directory and evaluates the model."""

import math
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from dinodepth_ros.core.files import create_output, require_unused_path
from dinodepth_ros.core.process import configure_process
from dinodepth_ros.datasets import training_data
from dinodepth_ros.datasets.bags import topic_selection
from dinodepth_ros.datasets.bags.discovery import find_bags
from dinodepth_ros.datasets.holdout import MAX_VALIDATION_SAMPLES, subsample_sequence
from dinodepth_ros.datasets.samples import SequenceSample
from dinodepth_ros.models.manifest import read_model_directory
from dinodepth_ros.models.model import LITE, PLANES
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.training import batches
from dinodepth_ros.training.config import STEREO, SUPERVISED, UNTRAINED, TrainingConfig
from dinodepth_ros.training.distributed import DistributedContext, open_distributed_context
from dinodepth_ros.training.evaluation.comparison import compare_models
from dinodepth_ros.training.evaluation.metrics import EvaluationProtocol
from dinodepth_ros.training.evaluation.summary import format_comparison
from dinodepth_ros.training.features import FeatureExtractor
from dinodepth_ros.training.model_io import load_candidate_models, load_two_view_weights, save_model
from dinodepth_ros.training.recipes.factory import create_recipe
from dinodepth_ros.training.resolved_config import ResolvedTrainingConfig, resolve_config
from dinodepth_ros.training.run_directory import RunDirectory, open_run_directory
from dinodepth_ros.training.trainer import TrainingDuration, run_training_loop

EVALUATION_FILE = "evaluation.txt"
STEPS_PER_IMAGE, DEFAULT_STEP_RANGE = 4, (300, 3000)


def train_model(requested_config: TrainingConfig) -> None:
    config = resolve_config(requested_config)
    configure_process()
    with open_distributed_context() as context:
        if context.is_rank_zero:
            require_unused_path(config.output_directory)
            options = _serialize_options(config, context)
            with open_run_directory(config.output_directory, options) as run_directory:
                _train_on_rank(config, context, run_directory)
        else:
            _train_on_rank(config, context, None)


def _serialize_options(
    config: ResolvedTrainingConfig, context: DistributedContext
) -> dict[str, str]:
    """Return what must match for a run to resume. The keys are part of the checkpoint format."""
    bags = (bag for path in config.data_paths for bag in find_bags(path))
    options = {
        "recipe": config.recipe,
        "steps": config.max_steps,
        "minutes": config.max_minutes,
        "batch": config.batch_size,
        "blocks": config.block_count,
        "patches": config.patch_count,
        "rendered": config.rendered_image_count,
        "auto_mask": config.auto_mask,
        "head": config.head_type,
        "encoder": config.encoder_name,
        "without": config.disabled_parts,
        "data": ", ".join(bag.resolve().name for bag in bags),
        "start": config.initial_model.fingerprint if config.initial_model else UNTRAINED,
        "validate": bool(config.validation_path),
        "settings": dict(sorted(config.setting_overrides.items())),
        "processes": context.world_size,
    }
    return {name: str(value) for name, value in options.items()}


def _train_on_rank(
    config: ResolvedTrainingConfig, context: DistributedContext, run_directory: RunDirectory | None
) -> None:
    # The checkpoint is loaded first, so that mismatched options fail fast.
    checkpoint = context.broadcast_value(run_directory.load_checkpoint() if run_directory else None)
    extractor = FeatureExtractor(config.backbone, context.device, config.head_type)
    validation_samples = _load_validation_samples(config) if run_directory else []
    data, sampler = _load_training_data(config)
    if run_directory:
        start = f"starting from {config.initial_model_name}, on {context.device}"
        print(f"{config.recipe}: {len(data)} images, {start}")
    # The memory of a cached batch, in patches of the lite head.
    encoder, patch_count = extractor.encoder, config.batch_size * config.model_spec.patches
    patch_count *= 1 if encoder.is_vit else math.ceil(encoder.feature_widths[0] / 64)
    patch_count *= 2 if config.head_type == PLANES else 1
    generate_batches = partial(batches.generate_batches, sampler, extractor, context, patch_count)
    torch.manual_seed(0)
    recipe = create_recipe(config, encoder)
    if config.model_spec.pairs:
        load_two_view_weights(recipe, config.model_spec.pairs)
    default_steps = int(np.clip(STEPS_PER_IMAGE * len(data), *DEFAULT_STEP_RANGE))
    max_steps = config.max_steps or (math.inf if config.max_minutes else default_steps)
    duration = TrainingDuration(max_steps, config.max_minutes or math.inf)
    losses = run_training_loop(
        recipe, generate_batches, duration, context, run_directory, checkpoint
    )
    if not run_directory:
        return
    window = min(100, len(losses) // 10 + 1)
    initial_loss, final_loss = np.nanmean(losses[:window]), np.nanmean(losses[-window:])
    print(f"Loss {initial_loss:.3f} -> {final_loss:.3f} in {len(losses)} steps")
    validation_samples = validation_samples or subsample_sequence(
        training_data.prefer_ground_truth_samples(data.validation_samples), MAX_VALIDATION_SAMPLES
    )
    with create_output(config.output_directory) as directory:
        save_model(recipe, config, directory)
        summary = _evaluate_model(config, directory, validation_samples, context.device)
        (directory / EVALUATION_FILE).write_text(f"{summary}\n")
        events = run_directory.tensorboard_directory
        shutil.copytree(events, directory / events.name)
    run_directory.remove_files()
    print(f"Wrote {config.output_directory}; use it with model:={config.output_directory}")
    print(summary)


def _evaluate_model(
    config: ResolvedTrainingConfig,
    directory: Path,
    samples: list[SequenceSample],
    device: torch.device,
) -> str:
    """Compare the model in `directory` with the initial model, or else with lite."""
    if not samples:
        return "The new model was not evaluated: too few frames to hold out; pass --validate"
    baseline = config.initial_model or open_model("lite")
    model = read_model_directory(config.output_directory.name, directory)
    model = replace(model, name=f"{model.name} (new)") if model.name == baseline.name else model
    candidates = load_candidate_models([baseline, model], device)
    comparison = compare_models(candidates, samples, EvaluationProtocol())
    return format_comparison(comparison, str(config.validation_path or "Held-out data"))


def _load_validation_samples(config: ResolvedTrainingConfig) -> list[SequenceSample]:
    if not (path := config.validation_path):
        return []
    overrides = config.setting_overrides
    if topics := topic_selection.get_explicit_image_topics(overrides):
        # The validation data may contain only the first camera.
        overrides = topic_selection.select_camera_overrides(overrides, topics, 0)
    return training_data.load_evaluation_samples(path, overrides, MAX_VALIDATION_SAMPLES)


def _load_training_data(
    config: ResolvedTrainingConfig,
) -> tuple[training_data.TrainingData, batches.BatchSampler]:
    paths, overrides, spec = config.data_paths, config.setting_overrides, config.model_spec
    hold_out, stereo = not config.validation_path, config.recipe == STEREO
    if config.recipe != SUPERVISED:
        data = training_data.load_unlabeled_data(
            paths, overrides, spec, stereo=stereo, hold_out=hold_out
        )
        samples = data.sequence_samples
        return data, batches.SequenceBatchSampler(samples, config.batch_size, stereo=stereo)
    data = training_data.load_labeled_data(paths, overrides, hold_out=hold_out)
    if count := config.rendered_image_count:
        data.labeled_datasets.append(training_data.render_training_images(count))
    is_lite = config.head_type == LITE
    sampler_type = batches.LabeledBatchSampler if is_lite else batches.MetricBatchSampler
    return data, sampler_type(data.labeled_datasets, spec, config.batch_size)
