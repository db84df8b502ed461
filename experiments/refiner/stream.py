"""Batches of rendered sequences, in which the refiner's own output becomes its next memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import layout
from .memory import fill_memory, warp_memory
from .network import Inputs, Outputs
from .noise import LATENT_SIZE, Noise
from .priors import corrupt_memory, simulate_prior
from .renderer import Renderer
from .sensor import simulate_sensor
from .vectors import Array

MIN_DEPTH_M, MAX_DEPTH_M = 0.05, 120.0
PROPAGATED_FRACTION = 0.1  # of the frames with a memory: it also replaces the prior


class Targets(NamedTuple):
    """Each tensor is (B, 1, H / 2, W / 2)."""

    log_depth: Tensor
    is_sky: Tensor
    is_thin: Tensor
    is_dynamic: Tensor


class ScenePool:
    """A ring buffer of scenes on the device. `capacity` is a multiple of the chunk size."""

    def __init__(self, chunk: dict[str, Array], capacity: int, device: torch.device) -> None:
        self.tensors = {
            key: torch.zeros(capacity, *array.shape[1:], device=device)
            for key, array in chunk.items()
        }
        self.device, self.capacity, self.added_count = device, capacity, 0
        self.add_chunk(chunk)

    def add_chunk(self, chunk: dict[str, Array]) -> None:
        start = self.added_count % self.capacity
        for key, array in chunk.items():
            self.tensors[key][start : start + len(array)].copy_(torch.from_numpy(array))
        self.added_count += len(chunk["length"])

    def sample_scenes(self, count: int, generator: torch.Generator | None) -> dict[str, Tensor]:
        size = min(self.added_count, self.capacity)
        index = torch.randint(size, (count,), device=self.device, generator=generator)
        return {key: tensor[index] for key, tensor in self.tensors.items()}


class SequenceStream:
    """Advances one sequence per batch item, and starts another when it ends.

    All state is updated in place, so `build_batch` and `store_outputs` can be part of a CUDA graph.
    """

    def __init__(
        self,
        pool: ScenePool,
        shape: tuple[int, int, int],  # batch size, height, width
        generator: torch.Generator | None = None,
    ) -> None:
        batch_size, height, width = shape
        self._pool, self._generator, device = pool, generator, pool.device
        self._renderer = Renderer(batch_size, height, width, device)
        self._scenes = pool.sample_scenes(batch_size, generator)
        self._items = torch.arange(batch_size, device=device)
        self._frame_index = torch.full_like(self._items, layout.FRAME_COUNT)
        self._latent = torch.zeros(batch_size, LATENT_SIZE, device=device)
        self._previous = torch.zeros(batch_size, 2, height // 2, width // 2, device=device)
        self._frame = {
            key: self._scenes[key][:, 0].clone()
            for key in ("intrinsics", "source_from_reference", "current_from_previous")
        }
        self._frame["cameras"] = self._renderer.cameras

    def render_next_frame(self) -> None:
        noise = Noise(self._latent, self._generator)
        has_ended = self._frame_index + 1 >= self._scenes["length"]
        self._frame_index.add_(1).mul_(~has_ended)
        replacements = self._pool.sample_scenes(len(self._items), self._generator)
        pairs = [(self._scenes[key], tensor) for key, tensor in replacements.items()]
        for state, replacement in [*pairs, (self._latent, noise.sample_normal(LATENT_SIZE))]:
            state.copy_(
                torch.where(has_ended.view(-1, *[1] * (state.ndim - 1)), replacement, state)
            )
        for key, tensor in self._frame.items():
            tensor.copy_(self._scenes[key][self._items, self._frame_index])
        objects = self._renderer.objects.copy_(self._scenes["objects"])
        objects[:, :, layout.PRIOR_ERROR].mul_(1 + 0.3 * noise.sample_normal(layout.OBJECT_COUNT))
        self._renderer.render_batch()

    def build_batch(self) -> tuple[Inputs, Targets]:
        noise, intrinsics = Noise(self._latent, self._generator), self._frame["intrinsics"]
        images = simulate_sensor(self._renderer.radiance.nan_to_num(0, 0, 0), noise)
        geometry = self._renderer.geometry.nan_to_num(MAX_DEPTH_M)
        depth, prior_depth = geometry[:, :2].clamp(MIN_DEPTH_M, MAX_DEPTH_M).split(1, 1)
        log_prior = simulate_prior(prior_depth, depth, images[:, 0], noise)

        memory = warp_memory(self._previous, self._frame["current_from_previous"], intrinsics[:, 0])
        memory = corrupt_memory(memory * (self._frame_index > 0).view(-1, 1, 1, 1), noise)
        is_propagated = memory[:, 2:].mean((2, 3), keepdim=True) > 0.7
        is_propagated = is_propagated & (noise.sample_uniform(1, 1, 1) < PROPAGATED_FRACTION)
        log_prior = torch.where(is_propagated, fill_memory(memory), log_prior)

        inputs = Inputs(images, log_prior, intrinsics, self._frame["source_from_reference"], memory)
        is_thin, is_dynamic = (geometry[:, layout.THIN_MASK :] > 0).split(1, 1)
        return inputs, Targets(depth.log(), depth >= MAX_DEPTH_M, is_thin, is_dynamic)

    def store_outputs(self, outputs: Outputs) -> None:
        log_depth = outputs.log_depth.detach().clamp(
            math.log(MIN_DEPTH_M), math.log(2 * MAX_DEPTH_M)
        )
        log_sigma = outputs.log_sigma.detach().clamp(-7, 1)
        self._previous.copy_(torch.cat([log_depth, log_sigma], 1).nan_to_num(0))
