"""Trains the pose net on simulated feature tracks."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from dinodepth_ros.datasets.simulation.tracks import generate_tracks
from dinodepth_ros.odometry.pose_net import LAYER_SHAPES, STAGE_COUNT, forward

BATCH_SIZE = 32
LEARNING_RATE, WARMUP_STEPS = 4e-3, 50
TRACK_COUNTS = (40, 80, 80, 120, 120, 250)
MAX_STATIC_PX, MIN_DYNAMIC_PX = 0.3, 1.0  # tracks in between are unlabeled


def train_pose_net(step_count: int) -> tuple[dict[str, Tensor], list[float]]:
    """Return the weights, and each step's loss."""
    torch.manual_seed(0)
    rng, weights, losses = np.random.default_rng([3, 0]), {}, []
    for stage in range(STAGE_COUNT):
        for name, (fan_in, fan_out) in LAYER_SHAPES.items():
            gain = 0.1 if name == "out" else 1.0
            weights[f"{stage}.{name}.weight"] = gain * torch.randn(fan_in, fan_out) / fan_in**0.5
            weights[f"{stage}.{name}.bias"] = torch.zeros(fan_out)
    parameters = [weight.requires_grad_() for weight in weights.values()]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.01, fused=True)
    for step in trange(step_count, desc="Training", mininterval=1):
        warmup = min(1, (step + 1) / WARMUP_STEPS)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * warmup * (1 - step / step_count)
        track_count = TRACK_COUNTS[step % len(TRACK_COUNTS)]
        samples = [vars(generate_tracks(rng, track_count)) for _ in range(BATCH_SIZE)]
        batch = {
            name: torch.tensor(np.array([sample[name] for sample in samples]), dtype=torch.float32)
            for name in samples[0]
        }
        loss = _compute_loss(weights, batch)
        optimizer.zero_grad()
        loss.backward()
        if torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            optimizer.step()
        losses.append(loss.item())
    return {name: weight.detach() for name, weight in weights.items()}, losses


def _compute_loss(weights: dict[str, Tensor], batch: dict[str, Tensor]) -> Tensor:
    """Sum the log rotation and translation errors, in pixels, and the tracks' cross-entropy."""
    true_pose, displacement_px = batch["after_from_before"], batch["stray_px"]
    is_dynamic = displacement_px > MIN_DYNAMIC_PX
    is_labeled = is_dynamic | (displacement_px < MAX_STATIC_PX)
    stages = forward(torch, weights, batch["before"], batch["after"], batch["inverse_range"])
    total = torch.zeros(())
    for rotation, translation, logit in stages:
        errors = rotation - true_pose[:, :3, :3], translation - true_pose[:, None, :3, 3]
        errors_px = (error.norm(dim=(1, 2)) / batch["pixel_rad"] for error in errors)
        pose_loss = sum((error_px + 0.3).log().mean() for error_px in errors_px)
        class_loss = functional.binary_cross_entropy_with_logits(
            logit, is_dynamic.float(), is_labeled.float()
        )
        total = 0.4 * total + pose_loss / 2 + 3 * class_loss  # later stages have more weight
    return total
