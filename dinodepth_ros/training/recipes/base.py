"""The base class of all recipes, and the trainable form of the two-view networks."""

import copy
from collections.abc import Callable, Mapping
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dinodepth_ros.depth.postprocessing import colorize_depth
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.rectification import get_image_size
from dinodepth_ros.inference.two_view.network import DILATIONS, HIDDEN_CHANNELS
from dinodepth_ros.models.architectures.depth_networks import to_unit_range
from dinodepth_ros.training.batches import Batch
from dinodepth_ros.training.features import create_autocast_context

LEARNING_RATE, FINE_TUNING_LEARNING_RATE, TWO_VIEW_LEARNING_RATE = 1e-3, 5e-4, 2e-3
DEFAULT_TEACHER_OUTPUT = (0, -6, -6, 1)  # no sky, no ground, and a relative error of about 22%

LossTerms = dict[str, Tensor]
ParameterGroups = list[tuple[float, list[nn.Parameter]]]  # each with its peak learning rate
NetworkChannels = Mapping[str, tuple[int, int]]  # input and output channels, by network name
Value = TypeVar("Value")


class TorchDilatedConvNet(nn.ModuleList):
    """The torch equivalent of the NumPy `DilatedConvNet`."""

    def __init__(self, input_channels: int, output_channels: int) -> None:
        widths = [input_channels, *[HIDDEN_CHANNELS] * (len(DILATIONS) - 1), output_channels]
        super().__init__(
            nn.Conv2d(widths[index], widths[index + 1], 3, padding=dilation, dilation=dilation)
            for index, dilation in enumerate(DILATIONS)
        )
        for parameter in self[-1].parameters():  # a zero output reproduces the classical method
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:  # channels last
        input_layer, *hidden_layers, output_layer = self
        hidden = input_layer(features.permute(0, 3, 1, 2)).relu()
        for layer in hidden_layers:
            hidden = hidden + layer(hidden).relu()
        output: Tensor = output_layer(hidden).permute(0, 2, 3, 1)
        return output


class Recipe(nn.Module):
    """`forward(batch, progress)` returns weighted losses. `progress` runs from 0 to 1.

    The names of submodules and buffers are checkpoint keys.
    """

    IS_METRIC: ClassVar = False
    TWO_VIEW_NETWORKS: ClassVar[NetworkChannels] = {}

    def __init__(self, head: nn.Module, *, is_trained: bool, auto_mask: bool = True) -> None:
        super().__init__()
        self.head, self.auto_mask = head, auto_mask
        self.teacher = copy.deepcopy(head) if is_trained else None
        self.stacks = nn.ModuleDict(
            {name: TorchDilatedConvNet(*counts) for name, counts in self.TWO_VIEW_NETWORKS.items()}
        )

    def initialize_from_batch(self, batch: Batch) -> None:
        """Run any data-dependent initialization, before the first step."""

    def get_parameter_groups(self) -> ParameterGroups:
        rate = FINE_TUNING_LEARNING_RATE if self.teacher else LEARNING_RATE
        groups = [(TWO_VIEW_LEARNING_RATE, list(net.parameters())) for net in self.stacks.values()]
        return [(rate, list(self.head.parameters())), *groups]

    def compute_output(self, batch: Batch) -> Tensor:  # -> (B, 4, H/2, W/2)
        return run_head(self.head, batch)

    def compute_teacher_output(self, batch: Batch) -> Tensor | None:
        if (teacher := self.teacher) is None:
            return None
        return get_or_compute(batch, "teacher", lambda: run_head(teacher, batch).half()).float()

    def compute_auxiliary_loss(self, batch: Batch, output: Tensor) -> Tensor:
        """Distill the sky, ground and error maps, which self-supervision does not constrain."""
        if (target := self.compute_teacher_output(batch)) is None:
            target = output.new_tensor(DEFAULT_TEACHER_OUTPUT)[:, None, None].expand_as(output)
        cross_entropy, entropy = (
            functional.binary_cross_entropy_with_logits(maps[:, 1:3], target[:, 1:3].sigmoid())
            for maps in (output, target)
        )
        loss = 0.5 * (cross_entropy - entropy) + 0.02 * (output[:, 3] - target[:, 3]).abs().mean()
        return loss * (1 if self.teacher else 0.1)

    @torch.no_grad()
    def render_preview(self, batch: Batch) -> Array:
        """Return the batch's first image beside its colorized depth."""
        rgb, output = batch.image[0].cpu().numpy(), self.compute_output(batch)[0].cpu()
        inverse_depth, sky = output[0].exp().numpy(), output[1].sigmoid().numpy()
        return np.hstack([rgb, colorize_depth(inverse_depth, sky, get_image_size(rgb))])


def run_head(head: nn.Module, batch: Batch, **options: bool) -> Tensor:
    features = [feature.float() for feature in batch.features]
    with create_autocast_context(batch.image.device):
        output: Tensor = head(features, to_unit_range(batch.image), **options)
    return output.float()


def get_or_compute(batch: Batch, key: str, compute_value: Callable[[], Value]) -> Value:
    if key not in batch.cache:
        batch.cache[key] = compute_value()
    value: Value = batch.cache[key]
    return value
