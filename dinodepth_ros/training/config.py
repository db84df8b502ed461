"""The options of a training run. The command line imports this module, so it avoids torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinodepth_ros.models.model import BackboneSource

RECIPES = "adapt", "supervised", "stereo", "monocular", "multiframe", "dynamic"
ADAPT, SUPERVISED, STEREO, MONOCULAR, MULTIFRAME, DYNAMIC = RECIPES
UNTRAINED = "none"
IMAGENET_ENCODERS = {
    name: BackboneSource(f"timm/{name}.a1_in1k", revision, ())
    for name, revision in (
        ("resnet18", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
        ("resnet50", "767268603ca0cb0bfe326fa87277f19c419566ef"),
    )
}


@dataclass(frozen=True)
class TrainingConfig:
    """`dinodepth train --help` describes the fields. None selects the default."""

    data_paths: Sequence[Path]
    output_directory: Path
    recipe: str | None
    initial_model_name: str
    head_type: str | None
    encoder_name: str | None
    disabled_parts: Sequence[str]
    block_count: int
    patch_count: int | None
    max_steps: int | None
    max_minutes: float | None
    batch_size: int | None
    rendered_image_count: int
    auto_mask: bool
    validation_path: Path | None
    setting_overrides: Mapping[str, Any]  # for reading bags
