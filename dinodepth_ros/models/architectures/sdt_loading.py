"""Loads an SDT model, whose hyperparameters and fast tail `prepare_sdt_model` has cached."""

import json

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.models.architectures.depth_networks import SdtHyperparameters, SdtNet
from dinodepth_ros.models.architectures.sdt_head import (
    TAP_COUNT,
    SdtHead,
    build_fast_tail,
    infer_head_width,
    match_state_dict,
)
from dinodepth_ros.models.architectures.vit import VisionTransformer
from dinodepth_ros.models.architectures.weights import load_backbone_weights, read_checkpoint
from dinodepth_ros.models.artifact_paths import (
    FAST_TAIL_FILE,
    get_hyperparameters_path,
    needs_sdt_preparation,
)
from dinodepth_ros.models.model import Model, SdtSource

MAX_SCORE = 0.8  # the error relative to that of the best plane


class SdtWeights:
    """The validated backbone and head weights, for any input size and hyperparameters."""

    def __init__(self, model: Model, source: SdtSource) -> None:
        self._backbone, self._taps = load_backbone_weights(source.backbone), source.backbone.taps
        checkpoint = read_checkpoint(source.head_path)
        self._feature_width, *_, patch_px = self._backbone["embed.weight"].shape
        if patch_px != model.spec.patch_px or len(self._taps) != TAP_COUNT:
            raise DinoDepthError(f"{model.name} must have patch_px {patch_px} and {TAP_COUNT} taps")
        try:
            self.head_width = infer_head_width(checkpoint)
            head = SdtHead(self._feature_width, self.head_width, groups=1)
            self._head_state = match_state_dict(checkpoint, head)
        except DinoDepthError as error:
            raise DinoDepthError(f"{source.head_path} is incompatible: {error}") from None

    def build_network(self, size_px: Size, hyperparameters: SdtHyperparameters) -> SdtNet:
        backbone = VisionTransformer(
            self._backbone,
            taps=self._taps,
            size_px=size_px,
            imagenet_normalization=hyperparameters.imagenet,
        )
        head = SdtHead(self._feature_width, self.head_width, hyperparameters.groups)
        head.load_state_dict(self._head_state)
        return SdtNet(backbone, head, hyperparameters).eval().requires_grad_(False)


def load_sdt_network(model: Model, source: SdtSource, size_px: Size) -> SdtNet:
    if needs_sdt_preparation(model):
        raise DinoDepthError(f"{model.name} has no cached hyperparameters or fast tail: export it")
    weights = SdtWeights(model, source)
    network = weights.build_network(size_px, read_hyperparameters(model, source))
    if source.use_fast_tail:
        network.head.tail = build_fast_tail(weights.head_width)
        network.head.tail.load_state_dict(read_checkpoint(model.cache_directory / FAST_TAIL_FILE))
    return network


def read_hyperparameters(model: Model, source: SdtSource) -> SdtHyperparameters:
    """Return the cached search result, if its score is acceptable."""
    result = json.loads(get_hyperparameters_path(model, source).read_bytes())
    require_acceptable_score(result["score"], source.head_path)
    return SdtHyperparameters(**result["details"])


def require_acceptable_score(score: float, subject: object) -> None:
    if not score < MAX_SCORE:
        raise DinoDepthError(
            f"{subject} is rejected: on rendered images with ground truth, its error is at best "
            f"{score:.2f} times a plane's, and must be below {MAX_SCORE}. It may belong to "
            "another backbone or other taps, or its keys may not be numbered in execution order"
        )
