"""Scores the refiner on the output of `dinodepth run`, over the pixels that it published."""

import argparse
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from .memory import fill_memory, warp_memory
from .network import Inputs, Refiner
from .samples import pack_samples
from .vectors import Array
from .weights import load_weights

Samples = Mapping[str, Array]
COLUMNS = "abs_rel", "median", "near_too_far", "thin_recall", "within_sigma", "ratio", "flicker"


def load_inputs(samples: Samples, stamp: int, scale: float, device: torch.device) -> Inputs:
    """Return a frame's inputs without memory, resized by `scale` to multiples of 32."""
    images: list[Any] = [
        cv2.imdecode(samples[f"{stamp}.image{view}"], cv2.IMREAD_COLOR) for view in range(3)
    ]
    size = np.array(images[0].shape[1::-1])
    width, height = (32 * max(round(length * scale / 32), 1) for length in size.tolist())
    center = np.array([0, 0, 0.5, 0.5])
    intrinsics = (samples["intrinsics"] + center) * np.tile([width, height] / size, 2) - center
    images = [cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA) for image in images]
    log_prior = samples[f"{stamp}.log_prior"].astype(np.float32)
    arrays = (
        np.stack(images)[..., ::-1].transpose(0, 3, 1, 2) / 255,
        cv2.resize(log_prior, (width // 2, height // 2), interpolation=cv2.INTER_AREA)[None],
        np.tile(intrinsics, (3, 1)),
        samples[f"{stamp}.source_from_reference"],
        np.zeros((3, height // 2, width // 2)),
    )
    return Inputs(*(torch.tensor(x[None], dtype=torch.float32, device=device) for x in arrays))


@torch.inference_mode()
def refine_sequence(
    model: Refiner, samples: Samples, stamps: list[int], scale: float
) -> dict[str, tuple[Tensor, float]]:
    """Return, per variant, the last frame's (1, 2, h, w) log depth and log sigma, and its flicker.

    Flicker is the median difference in log depth from the warped result of the previous frame.
    """
    device = model.fine_offsets.device

    def refine_frame(inputs: Inputs) -> Tensor:
        return torch.cat(model(*inputs)[:2], 1)

    results: dict[str, Tensor] = {}
    warped: dict[str, Tensor] = {}
    for index, stamp in enumerate(stamps):
        inputs = load_inputs(samples, stamp, scale, device)
        if index:
            poses = [samples[f"{other}.world_from_camera"] for other in (stamp, stamps[index - 1])]
            pose = torch.tensor(np.linalg.inv(poses[0]) @ poses[1]).to(inputs.memory)[None]
            warped = {k: warp_memory(x, pose, inputs.intrinsics[:, 0]) for k, x in results.items()}
        with_memory = inputs._replace(memory=warped.get("memory", inputs.memory))
        results = {"published": inputs.log_prior.repeat(1, 2, 1, 1)}
        if index >= len(stamps) - 2:
            results["refined"] = refine_frame(inputs)
        results["memory"] = refine_frame(with_memory)
    identity = torch.eye(4, device=device).expand(1, 2, 4, 4)
    results["no_parallax"] = refine_frame(inputs._replace(source_from_reference=identity))
    propagated = fill_memory(with_memory.memory) if warped else inputs.log_prior
    results["propagated"] = refine_frame(with_memory._replace(log_prior=propagated))
    flicker = {
        name: float((results[name][:, 0] - memory[:, 0])[memory[:, 2] > 0].abs().median())
        for name, memory in warped.items()
    }
    return {name: (result, flicker.get(name, np.nan)) for name, result in results.items()}


def compute_metrics(depth: Array, sigma: Array, true: Array, is_thin: Array) -> dict[str, Array]:
    """Return one frame's values per metric. `depth` is not finite where nothing was published."""
    is_valid, ratio = np.isfinite(depth), depth / true
    error = np.abs(ratio - 1)
    is_near = is_valid & (true <= np.quantile(true, 0.25))
    frame_values = {
        "abs_rel": error[is_valid].mean(),
        "median": np.median(error[is_valid]),
        "ratio": np.median(ratio[is_valid]),
        "near_too_far": (ratio[is_near] > 1.25).sum() / max(int(is_near.sum()), 1),
        "within_sigma": np.where(np.isnan(sigma), np.nan, error <= sigma)[is_valid].mean(),
    }
    metrics = {name: np.array([value]) for name, value in frame_values.items()}
    return metrics | {"thin_recall": error[is_thin] < 0.25}


def score_samples(model: Refiner, samples: Samples, scale: float) -> dict[str, dict[str, float]]:
    """Return each variant's metrics: means over frames, or over all thin pixels."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample_index in range(int(samples["count"])):
        stamps = samples[f"sequence.{sample_index}"].tolist()
        true, published, pixel_index, is_thin, log_prior = (
            samples[f"{stamps[-1]}.{name}"]
            for name in ("true", "published", "pixel_index", "is_thin", "log_prior")
        )
        if np.isfinite(published).sum() < 100:
            continue
        for variant, (result, flicker) in refine_sequence(model, samples, stamps, scale).items():
            depth, sigma = (
                np.exp(cv2.resize(plane, log_prior.shape[::-1])).ravel()[pixel_index]
                for plane in result[0].cpu().numpy()
            )
            if variant == "published":
                depth, sigma = published, np.full_like(sigma, np.nan)
            depth = np.where(np.isfinite(published), depth, np.nan)
            metrics = compute_metrics(depth, sigma, true, is_thin) | {
                "flicker": np.array([flicker])
            }
            for name, array in metrics.items():
                values[variant][name] += array[np.isfinite(array)].tolist()
    return {
        variant: {name: float(np.mean(x)) if x else np.nan for name, x in columns.items()}
        for variant, columns in values.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    pack = commands.add_parser("pack", help="select up to 16 frames that have ground truth")
    for name in "input_bag", "output_bag", "samples":
        pack.add_argument(name, type=Path)
    pack.add_argument("--scorer", type=Path, required=True, help="the data set's score.py")
    score = commands.add_parser("score", help="print the errors before and after refinement")
    score.add_argument("weights", type=Path)
    score.add_argument("samples", type=Path, nargs="+")
    score.add_argument("--scale", type=float, default=1.0, help="of the images")
    arguments = parser.parse_args()
    if arguments.command == "pack":
        pack_samples(arguments.input_bag, arguments.output_bag, arguments.samples, arguments.scorer)
        return
    model = Refiner().eval().to("cuda" if torch.cuda.is_available() else "cpu")
    load_weights(model, arguments.weights)
    print(f"{'samples':16}{'variant':12}", *(f"{name:>12}" for name in COLUMNS))
    for path in arguments.samples:
        with np.load(path) as samples:
            for variant, row in score_samples(model, samples, arguments.scale).items():
                cells = (f"{row[name]:12.4f}" for name in COLUMNS)
                print(f"{path.stem:16}{variant:12}", *cells, flush=True)


if __name__ == "__main__":
    main()
