"""Loads training, validation and evaluation samples from bags and labeled datasets."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.bag_labels import to_labeled_image
from dinodepth_ros.datasets.bags.discovery import find_bags
from dinodepth_ros.datasets.bags.topic_selection import (
    select_camera_overrides,
    select_stereo_topics,
)
from dinodepth_ros.datasets.depth_labels import preprocess_labels
from dinodepth_ros.datasets.holdout import (
    MAX_VALIDATION_SAMPLES,
    HoldoutIntervals,
    compute_holdout_ranges,
    subsample_sequence,
)
from dinodepth_ros.datasets.labeled_directory import CAMERA_TABLE_FILE, read_labeled_images
from dinodepth_ros.datasets.public.common import Split
from dinodepth_ros.datasets.public.loader import open_public_dataset
from dinodepth_ros.datasets.sample_extraction import extract_samples
from dinodepth_ros.datasets.samples import LabeledImage, LazyImageDataset, SequenceSample
from dinodepth_ros.datasets.simulation.random_views import IMAGES_PER_SCENE, render_random_views
from dinodepth_ros.datasets.stereo_samples import extract_stereo_samples
from dinodepth_ros.inference.two_view.posed_image import PosedImage
from dinodepth_ros.models.spec import ModelSpec

MAX_TOTAL_SAMPLES, MIN_BAG_SAMPLES = 2000, 12  # a sample takes about 1 MB

logger = logging.getLogger(__name__)


@dataclass
class TrainingData:
    labeled_datasets: list[Sequence[LabeledImage]] = field(default_factory=list)  # one per source
    sequence_samples: list[SequenceSample] = field(default_factory=list)  # unlabeled
    validation_samples: list[SequenceSample] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.sequence_samples) + sum(map(len, self.labeled_datasets))


def open_labeled_dataset(path: Path, split: Split) -> Sequence[LabeledImage] | None:
    """Return None if `path` is neither a labeled directory nor a public dataset."""
    if (path / CAMERA_TABLE_FILE).is_file():
        return read_labeled_images(path)
    return open_public_dataset(path, split)


def is_labeled_dataset(path: Path) -> bool:
    """False for KITTI's drives, which are also bags."""
    return find_bags(path) == [path] and open_labeled_dataset(path, "train") is not None


def load_evaluation_samples(
    path: Path, overrides: Mapping[str, Any], max_samples: int
) -> list[SequenceSample]:
    if (dataset := open_labeled_dataset(path, "test")) is not None:
        return [_to_sequence_sample(image) for image in subsample_sequence(dataset, max_samples)]
    bags = subsample_sequence(find_bags(path), max_samples)

    def load_bag(bag: Path) -> TrainingData:
        limit = max_samples // len(bags)
        samples = extract_samples(bag, overrides, use_ground_truth=True, max_samples=limit)
        return TrainingData(sequence_samples=samples)

    return prefer_ground_truth_samples(_merge_sources(bags, load_bag).sequence_samples)


def prefer_ground_truth_samples(samples: list[SequenceSample]) -> list[SequenceSample]:
    """Metrics against ground truth and against landmarks cannot be averaged: keep one type."""
    return [sample for sample in samples if sample.ground_truth_m is not None] or samples


def load_labeled_data(
    paths: Sequence[Path], overrides: Mapping[str, Any], *, hold_out: bool
) -> TrainingData:
    datasets = {path: open_labeled_dataset(path, "train") for path in paths}
    bags = [bag for path, dataset in datasets.items() if not dataset for bag in find_bags(path)]

    def load_source(path: Path) -> TrainingData:
        if dataset := datasets.get(path):
            return _split_dataset(dataset, hold_out=hold_out)
        limit = max(MAX_TOTAL_SAMPLES // max(len(bags), 2), 2 * MIN_BAG_SAMPLES)
        samples = extract_samples(path, overrides, use_ground_truth=True, max_samples=limit)
        holdout = HoldoutIntervals.from_samples(samples if hold_out else [])
        training = [s for s in samples if not holdout.contains_stamp(s.target_image.stamp_ns)]
        images = LazyImageDataset(preprocess_labels, list(map(to_labeled_image, training)))
        validation = holdout.select_validation_samples(samples)
        return TrainingData(
            labeled_datasets=[images] if images else [],
            validation_samples=subsample_sequence(validation, MAX_VALIDATION_SAMPLES),
        )

    return _merge_sources([*filter(datasets.get, datasets), *bags], load_source)


def load_unlabeled_data(
    paths: Sequence[Path],
    overrides: Mapping[str, Any],
    spec: ModelSpec,
    *,
    stereo: bool,
    hold_out: bool,
) -> TrainingData:
    """Load training samples without ground truth, even if a bag has it.

    With `stereo`, a single-camera bag contributes temporal pairs.
    """
    bags = [bag for path in paths for bag in find_bags(path)]
    limit = max(MAX_TOTAL_SAMPLES // len(bags), 2 * MIN_BAG_SAMPLES)
    stereo_topics = {bag: select_stereo_topics(bag, overrides) if stereo else [] for bag in bags}
    if stereo and not any(stereo_topics.values()):
        raise DinoDepthError("stereo needs two cameras, and no bag has them")
    extract_monocular = partial(extract_samples, get_input_size=spec.compute_input_size)

    def load_bag(bag: Path) -> TrainingData:
        if topics := stereo_topics[bag]:
            samples = extract_stereo_samples(
                bag, topics, overrides, max_samples=limit, get_input_size=spec.compute_input_size
            )
        else:
            samples = extract_monocular(bag, overrides, use_ground_truth=False, max_samples=limit)
        if len(samples) < MIN_BAG_SAMPLES:
            raise DinoDepthError(
                f"{bag} has {len(samples)} frames from different places, and training needs "
                f"{MIN_BAG_SAMPLES}: drive farther, past textured surfaces; rotation does not count"
            )
        holdout, validation = HoldoutIntervals.from_samples(samples if hold_out else []), samples
        if topics and hold_out:
            first_camera = select_camera_overrides(overrides, topics, 0)
            try:
                validation = extract_monocular(bag, first_camera, use_ground_truth=True)
            except DinoDepthError as error:  # a stereo bag may lack ground truth and odometry
                logger.warning("No validation samples: %s", error)
                validation = []
        return TrainingData(
            sequence_samples=holdout.select_training_samples(samples),
            validation_samples=holdout.select_validation_samples(validation),
        )

    return _merge_sources(bags, load_bag)


def render_training_images(count: int) -> list[LabeledImage]:
    with get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        scenes = pool.map(_render_scene, range(-(-count // IMAGES_PER_SCENE)), chunksize=1)
    return [image for scene in scenes for image in scene][:count]


def _render_scene(seed: int) -> list[LabeledImage]:
    return [
        LabeledImage(image, np.asarray(depth_m, np.float16), camera, ground_plane)
        for image, depth_m, camera, ground_plane in render_random_views(seed)
    ]


def _merge_sources(
    paths: Sequence[Path], load_source: Callable[[Path], TrainingData]
) -> TrainingData:
    """Skip unusable `paths` with a warning. Raise if none is usable."""
    data, errors = TrainingData(), []
    for path in paths:
        try:
            source_data = load_source(path)
        except DinoDepthError as error:
            errors.append(str(error))
            continue
        data.labeled_datasets += source_data.labeled_datasets
        data.sequence_samples += source_data.sequence_samples
        data.validation_samples += source_data.validation_samples
    if paths and not data:
        raise DinoDepthError("; ".join(errors) or "no frame is left to train on: give --validate")
    for message in errors:
        logger.warning("%s; skipping it", message)
    return data


def _split_dataset(dataset: Sequence[LabeledImage], *, hold_out: bool) -> TrainingData:
    held_out = list(chain(*compute_holdout_ranges(len(dataset)))) if hold_out else []
    training = LazyImageDataset(dataset.__getitem__, sorted({*range(len(dataset))} - {*held_out}))
    validation = subsample_sequence(held_out, MAX_VALIDATION_SAMPLES)
    return TrainingData(
        labeled_datasets=[LazyImageDataset(preprocess_labels, training)],
        validation_samples=[_to_sequence_sample(dataset[index]) for index in validation],
    )


def _to_sequence_sample(labeled: LabeledImage) -> SequenceSample:
    image = PosedImage(labeled.image, labeled.camera_model, np.ones((1, 1)))
    return SequenceSample(image, ground_truth_m=labeled.depth_m)
