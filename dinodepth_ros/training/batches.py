"""Batch sampling. A step's batch depends only on its index, so that resuming is deterministic.

The frozen backbone costs far more than the head, so its features are cached and reused: data
echoing (Choi et al., 2019).
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dinodepth_ros.datasets.samples import LabeledImage, SequenceSample
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.models.spec import ModelSpec
from dinodepth_ros.training import augmentation
from dinodepth_ros.training.distributed import DistributedContext
from dinodepth_ros.training.features import FeatureExtractor

ASPECT_RATIOS = ((4, 3), (4, 3), (4, 3), (16, 9), (16, 9), (10, 3), (10, 3), (1, 1))
MAX_CACHED_PATCHES = 650_000  # 3 GB
STEPS_PER_BATCH = 6


@dataclass(frozen=True)
class Batch:
    image: Tensor  # (B, H, W, 3) uint8
    features: list[Tensor]
    targets: Any
    index: int  # in the order of first use
    cache: dict[str, Any] = field(default_factory=dict)  # values that training does not change


class BatchSampler(Dataset[tuple[Array, Any]]):
    """Maps a seed to (B, H, W, 3) input images and the recipe's targets."""


@dataclass
class LabeledBatchSampler(BatchSampler):
    """The targets are depth, sky and ground labels."""

    datasets: Sequence[Sequence[LabeledImage]]
    model_spec: ModelSpec
    batch_size: int

    def __getitem__(self, seed: int) -> tuple[Array, list[Array]]:
        views = self._sample_views(seed, np.random.default_rng(seed))
        images, *labels = map(np.stack, zip(*views, strict=True))
        return images, labels

    def _sample_views(self, seed: int, rng: np.random.Generator) -> Iterator[augmentation.View]:
        size_px = self.model_spec.compute_input_size(ASPECT_RATIOS[seed % len(ASPECT_RATIOS)])
        for dataset in self._sample_datasets(self.batch_size, rng):
            sample = dataset[int(rng.integers(len(dataset)))]
            yield augmentation.sample_random_view(sample, size_px, rng)

    def _sample_datasets(
        self, count: int, rng: np.random.Generator
    ) -> list[Sequence[LabeledImage]]:
        weights = np.minimum(list(map(len, self.datasets)), 800) ** 0.75  # oversamples small ones
        indices = rng.choice(len(weights), count, p=weights / weights.sum())
        return [self.datasets[index] for index in indices.tolist()]


class MetricBatchSampler(LabeledBatchSampler):
    """Preserves each sample's intrinsics, and appends rays to the targets.

    An image has only one scale label, so sampling is without replacement. Flips alternate by epoch.
    """

    def _sample_views(self, seed: int, rng: np.random.Generator) -> Iterator[augmentation.View]:
        (dataset,), size_px = self._sample_datasets(1, rng), None
        for position in range(seed * self.batch_size, (seed + 1) * self.batch_size):
            epoch, offset = divmod(position, len(dataset))
            index = int(np.random.default_rng(epoch).permutation(len(dataset))[offset])
            sample, flip = dataset[index], (index + epoch) % 2 == 1
            size_px = size_px or self.model_spec.compute_input_size(sample.camera_model.size_px)
            yield augmentation.sample_metric_view(sample, size_px, rng, flip=flip)


class SequenceBatchSampler(BatchSampler):
    """The targets are samples of equal size, randomly flipped, but without the input's jitter."""

    def __init__(self, samples: Sequence[SequenceSample], batch_size: int, *, stereo: bool) -> None:
        """With `stereo`, each sample is followed by the same pair with its cameras swapped."""
        self._stereo, self._count = stereo, max(batch_size // (1 + stereo), 1)
        self._sizes_px = [sample.target_image.camera_model.size_px for sample in samples]
        self._buckets: dict[Size, list[SequenceSample]] = defaultdict(list)
        for size_px, sample in zip(self._sizes_px, samples, strict=True):
            self._buckets[size_px].append(sample)

    def __getitem__(self, seed: int) -> tuple[Array, list[SequenceSample]]:
        rng, samples = np.random.default_rng(seed), []
        bucket = self._buckets[self._sizes_px[rng.integers(len(self._sizes_px))]]
        for index in rng.choice(len(bucket), self._count, replace=len(bucket) < self._count):
            sample = bucket[index].flip_horizontally() if rng.random() < 0.5 else bucket[index]
            if self._stereo:
                target, source = sample.target_image, sample.neighbors[0]
                samples += [SequenceSample(target, source), SequenceSample(source, target)]
            else:
                samples.append(sample)
        images = np.stack([sample.target_image.rgb for sample in samples])
        for image in images:
            if rng.random() < augmentation.COLOR_JITTER_PROBABILITY:
                image[:] = augmentation.apply_color_jitter(image, rng)
        return images, samples


def generate_batches(
    sampler: BatchSampler,
    extractor: FeatureExtractor,
    context: DistributedContext,
    patches_per_batch: int,
    first_step: int,
) -> Iterator[Batch]:
    """Yield one batch per step. Half simulate INT8, so that one head serves every backend."""
    cache_size = MAX_CACHED_PATCHES // patches_per_batch + 1
    if worker_count := context.loader_worker_count:
        cv2.setNumThreads(0)  # OpenCV's thread pool is not fork-safe
    seeds = range(context.rank, 2**31, context.world_size)  # by batch index
    new_seeds = seeds[-(-first_step // STEPS_PER_BATCH) :]
    loader = iter(
        DataLoader(sampler, None, sampler=new_seeds, num_workers=worker_count, collate_fn=tuple)
    )
    cache: dict[int, Batch] = {}
    for step in itertools.count(first_step):
        index, echo_index = divmod(step, STEPS_PER_BATCH)
        cache.pop(index - cache_size, None)
        if echo_index:
            index -= int(np.random.default_rng(step).integers(min(index + 1, cache_size)))
        if index not in cache:
            images, targets = sampler[seeds[index]] if echo_index else next(loader)
            image = torch.from_numpy(images).to(extractor.device)
            quantized = bool(np.random.default_rng([0, index]).integers(2))
            cache[index] = Batch(image, extractor(image, quantized=quantized), targets, index)
        yield cache[index]
