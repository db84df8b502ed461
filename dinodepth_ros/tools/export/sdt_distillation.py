"""Distills the tail of an SDT head into a small one, with an L1 and a gradient matching loss."""

import logging

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.models.architectures.depth_networks import SdtNet
from dinodepth_ros.models.architectures.sdt_head import build_fast_tail
from dinodepth_ros.tools.export.sdt_search import SCORING_IMAGE_COUNT, render_scoring_image

TRAINING_IMAGE_COUNT, STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 32, 800, 4, 3e-3

logger = logging.getLogger(__name__)


def distill_fast_tail(network: SdtNet, size_px: Size) -> nn.Sequential:
    features, targets = _compute_training_data(network, size_px)
    mean, std = targets.mean(), targets.std()
    targets = (targets - mean) / std
    logger.info("Distilling the fast tail")
    torch.manual_seed(0)
    tail = build_fast_tail(features.shape[1]).to(features.device)
    optimizer = torch.optim.Adam(tail.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, total_steps=STEP_COUNT
    )
    for indices in torch.randint(TRAINING_IMAGE_COUNT, (STEP_COUNT, BATCH_SIZE)):
        error = tail(features[indices]) - targets[indices]
        gradient_loss = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
        optimizer.zero_grad()
        torch.autograd.backward(error.abs().mean() + 2 * gradient_loss)
        optimizer.step()
        scheduler.step()
    # Fold the normalization of the targets into the last layer.
    last = [layer for layer in tail.requires_grad_(False) if isinstance(layer, nn.Conv2d)][-1]
    assert last.bias is not None
    last.weight.mul_(std)
    last.bias.mul_(std).add_(mean)
    return tail


def _compute_training_data(network: SdtNet, size_px: Size) -> tuple[Tensor, Tensor]:
    """Return the trunk's features, and the full tail's output at half resolution."""
    features, targets = [], []
    for index in range(TRAINING_IMAGE_COUNT):
        if index % 8 == 0:
            logger.info("Running the SDT head on image %d of %d", index + 1, TRAINING_IMAGE_COUNT)
        image = torch.from_numpy(render_scoring_image(SCORING_IMAGE_COUNT + index, size_px))
        taps = network.extract_features(image.to(network.head.fusion.device))
        features.append(network.head.forward_trunk(taps, network.backbone.rows))
        targets.append(functional.avg_pool2d(network.head.tail(features[-1]), 2))
    return torch.cat(features), torch.cat(targets)
