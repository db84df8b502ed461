"""Reads and writes the refiner's weights."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from .network import Refiner


def load_weights(model: Refiner, path: Path) -> None:
    """Load `path` into `model`, which may have more channels and layers than the file.

    A smaller tensor fills the leading channels and the others become 0, so that added inputs have
    no effect. Layers that the file lacks keep their initialization.
    """
    state = model.state_dict()
    for name, stored in load_file(path).items():
        target = state.get(name)
        if target is None or any(a > b for a, b in zip(stored.shape, target.shape, strict=True)):
            raise ValueError(f"{path}: {name} of shape {tuple(stored.shape)} does not fit Refiner")
        target.zero_()[tuple(slice(size) for size in stored.shape)] = stored.to(target.device)


def save_weights(model: Refiner, path: Path) -> None:
    """Replace `path` atomically with the weights in FP16. Raise if a value is not finite."""
    tensors = {}
    for name, value in model.state_dict().items():
        tensors[name] = (value.half() if value.is_floating_point() else value).cpu().contiguous()
        if not torch.isfinite(tensors[name]).all():
            raise FloatingPointError(f"{name} is not finite in FP16; {path} was not written")
    temporary_path = path.with_suffix(".tmp")
    save_file(tensors, temporary_path)
    temporary_path.replace(path)
