"""Loads backbone and head checkpoints as torch tensors."""

from pathlib import Path

from torch import Tensor

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.models.architectures.resnet import is_resnet
from dinodepth_ros.models.architectures.vit import convert_vit_checkpoint
from dinodepth_ros.models.checkpoints import BACKBONE_FILE, read_tensors
from dinodepth_ros.models.hub import fetch_file, find_cached_file
from dinodepth_ros.models.model import BackboneSource

# Meta's repositories hold the same weights, for users who have accepted the license there.
GATED_UPSTREAM_REPOSITORIES: dict[str | Path, str] = {
    "timm/vit_small_patch16_dinov3.lvd1689m": "facebook/dinov3-vits16-pretrain-lvd1689m",
    "timm/vit_large_patch16_dinov3.lvd1689m": "facebook/dinov3-vitl16-pretrain-lvd1689m",
}


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    return read_tensors(path, framework="torch")


def load_backbone_weights(
    backbone: BackboneSource, *, allow_resnet: bool = False
) -> dict[str, Tensor]:
    """Return a ViT's weights in the canonical layout, or a ResNet's unchanged."""
    weights = read_checkpoint(_fetch_backbone_file(backbone))
    if allow_resnet and is_resnet(weights):
        return weights
    weights = convert_vit_checkpoint(weights)
    taps = list(backbone.taps)
    is_ascending = taps == sorted(set(taps))
    if not (taps and is_ascending and all(f"blocks.{index}.gain1" in weights for index in taps)):
        raise DinoDepthError(f"taps {taps} must be ascending block indices of {backbone.name}")
    return weights


def _fetch_backbone_file(backbone: BackboneSource) -> Path:
    upstream = GATED_UPSTREAM_REPOSITORIES.get(backbone.name)
    if upstream and (path := find_cached_file(upstream, BACKBONE_FILE)):
        return path
    try:
        return fetch_file(backbone.name, BACKBONE_FILE, backbone.revision)
    except DinoDepthError as error:
        if not upstream:
            raise
        first_error = str(error)
    try:
        return fetch_file(upstream, BACKBONE_FILE)
    except DinoDepthError as error:
        has_same_reason = str(error).partition(": ")[2] == first_error.partition(": ")[2]
        raise DinoDepthError(
            first_error if has_same_reason else f"{first_error}; and {error}"
        ) from None
