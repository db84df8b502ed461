"""The training loop of all recipes."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.training.batches import Batch
from dinodepth_ros.training.distributed import DistributedContext
from dinodepth_ros.training.recipes.base import Recipe
from dinodepth_ros.training.run_directory import RunDirectory

WARMUP_FRACTION = 0.03
CHECKPOINT_INTERVAL_S = 30  # or a tenth of the run, if that is shorter
PREVIEW_INTERVAL_STEPS = 100
MAX_SKIPPED_STEPS = 20  # consecutive steps with a non-finite gradient


@dataclass(frozen=True)
class TrainingDuration:
    max_steps: float
    max_minutes: float

    def compute_progress(self, step: int, elapsed_s: float) -> float:
        return min(max(step / self.max_steps, elapsed_s / (60 * self.max_minutes)), 1)


def run_training_loop(
    recipe: Recipe,
    generate_batches: Callable[[int], Iterator[Batch]],
    duration: TrainingDuration,
    context: DistributedContext,
    run_directory: RunDirectory | None,
    checkpoint: Mapping[str, Any] | None,
) -> list[float]:
    """Train with AdamW, linear warmup and polynomial decay. Return each step's loss.

    `generate_batches` takes the first step's index. Only rank 0 has a `run_directory`.
    """
    recipe.to(context.device).requires_grad_(False)
    peak_rates, groups = zip(*recipe.get_parameter_groups(), strict=True)
    for parameter in chain(*groups):
        parameter.requires_grad_()
    optimizer = torch.optim.AdamW([{"params": g} for g in groups], weight_decay=0.05, fused=True)
    losses, start_s, progress = [], time.monotonic(), 0.0
    if checkpoint:
        recipe.load_state_dict(checkpoint["weights"])
        optimizer.load_state_dict(checkpoint["optimiser"])
        losses, start_s = checkpoint["losses"], start_s - checkpoint["elapsed_s"]
        progress = duration.compute_progress(len(losses), checkpoint["elapsed_s"])
    batches = generate_batches(len(losses))
    if not checkpoint:
        recipe.initialize_from_batch(batch := next(batches))
        batches = chain([batch], batches)
    module: nn.Module = recipe
    if context.world_size > 1:
        module = nn.parallel.DistributedDataParallel(recipe, find_unused_parameters=True)

    checkpoint_s, checkpoint_progress, skipped_step_count = time.monotonic(), progress, 0
    progress_bar = tqdm(
        desc=f"Resuming at step {len(losses)}" if checkpoint else "Training",
        total=1000,
        initial=int(1000 * progress),
        smoothing=0.02,
        bar_format="{l_bar}{bar}| {elapsed}, {remaining} remaining{postfix}",
        mininterval=2,
        disable=not context.is_rank_zero,
    )
    writer = run_directory and SummaryWriter(
        run_directory.tensorboard_directory, purge_step=len(losses)
    )
    with progress_bar, writer or nullcontext():
        while (progress := context.broadcast_value(progress)) < 1:
            rate_factor = min(1, 0.05 + progress / WARMUP_FRACTION) * (1 - progress) ** 0.9
            for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak_rate * rate_factor
            step, terms = len(losses), module(batch := next(batches), progress)
            optimizer.zero_grad()
            (loss := torch.stack(list(terms.values())).sum()).backward()
            norms = [nn.utils.clip_grad_norm_(group, 1.0) for group in groups]
            if all(norm.isfinite() for norm in norms):
                optimizer.step()
                skipped_step_count = 0
            elif (skipped_step_count := skipped_step_count + 1) > MAX_SKIPPED_STEPS:
                raise DinoDepthError(f"training diverged: non-finite gradient at step {step}")
            losses.append(loss.item())

            now_s = time.monotonic()
            progress = duration.compute_progress(len(losses), now_s - start_s)
            progress_bar.set_postfix_str(f"step {step + 1}, loss {losses[-1]:.3f}", refresh=False)
            progress_bar.update(int(1000 * progress) - progress_bar.n)
            if not (run_directory and writer):
                continue
            for name, value in {"total": loss, **terms}.items():
                writer.add_scalar(f"loss/{name}", value.item(), step)
            if step % PREVIEW_INTERVAL_STEPS == 0 or progress == 1:
                writer.add_image("depth", recipe.render_preview(batch), step, dataformats="HWC")
            is_due = progress >= min(checkpoint_progress + 0.1, 1)
            if is_due or now_s - checkpoint_s > CHECKPOINT_INTERVAL_S:
                writer.flush()
                state = {"weights": recipe.state_dict(), "optimiser": optimizer.state_dict()}
                run_directory.save_checkpoint(
                    {**state, "losses": losses, "elapsed_s": now_s - start_s}
                )
                checkpoint_s, checkpoint_progress = now_s, progress
    return losses
