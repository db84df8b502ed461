"""The process group of a training run: a single process, or those that torchrun starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import distributed

COLLECTIVE_TIMEOUT = timedelta(hours=3)  # for the slowest machine to read the bags

Value = TypeVar("Value")


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    loader_worker_count: int = 0  # DataLoader workers of this rank

    @property
    def is_rank_zero(self) -> bool:
        """Only rank 0 reads and writes checkpoints and results."""
        return self.rank == 0

    def broadcast_value(self, value: Value) -> Value:
        objects = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects, device=torch.device("cpu"))
        return objects[0]


@contextmanager
def open_distributed_context() -> Iterator[DistributedContext]:
    device, worker_count = torch.device("cpu"), 0
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.getenv("LOCAL_RANK", "0"))))
        core_count = len(os.sched_getaffinity(0)) // int(os.getenv("LOCAL_WORLD_SIZE", "1"))
        worker_count = min(max(core_count - 2, 0), 14)
    if not distributed.is_torchelastic_launched():
        yield DistributedContext(device, loader_worker_count=worker_count)
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    try:
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        yield DistributedContext(device, rank, world_size, worker_count)
    finally:
        distributed.destroy_process_group()
