"""Formats a model comparison: metric tables, and a test of each model against the baseline."""

from collections.abc import Iterator

import numpy as np

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.training.evaluation.comparison import (
    ALIGNED,
    ALIGNMENT_MODES,
    OVERESTIMATE_RATIO,
    ModelComparison,
)
from dinodepth_ros.training.evaluation.metrics import DepthMetrics

MIN_RELATIVE_CHANGE = 0.02  # of AbsRel
MIN_FRAME_COUNT = 5
MAX_NEAR_ERROR_INCREASE, MAX_OVERESTIMATED_FRACTION = 0.01, 0.02
_HEADINGS = "AbsRel", "RMSE (m)", "Within 1.25", "Hist. IoU", "Near, too far", "Flatness (%)"
_ABS_REL, _NEAR_ERROR = map(DepthMetrics._fields.index, ("abs_rel", "near_too_far"))


def format_comparison(result: ModelComparison, title: str) -> str:
    if not result.frame_count:
        return f"{title}: not evaluated; no frame has ground truth or landmarks within the limits"
    reference = "ground truth" if result.has_ground_truth else "held-out landmarks"
    lines = [f"{title}: {result.frame_count} frames, against {reference}", *_format_tables(result)]
    for name, translations_m in result.translations_m.items():
        predicted_m, true_m = np.sum(translations_m, axis=0)
        lines += [f"The pose CNN of {name} gives {predicted_m / true_m:.1%} of the true distance."]
    lines += [summarize_candidate(result, name) for name in result.model_names[1:]]
    return "\n".join(lines)


def summarize_candidate(result: ModelComparison, name: str) -> str:
    baseline, regressions = result.model_names[0], []
    old, new = _get_paired_metrics(result, ALIGNED, name)
    detail = f"aligned AbsRel {old[:, _ABS_REL].mean():.3f} -> {new[:, _ABS_REL].mean():.3f}"
    change = _classify_change(old, new)
    for mode in ALIGNMENT_MODES:  # only the first that both models have
        if len((pair := _get_paired_metrics(result, mode, name))[0]):
            before, after = (metrics[:, _NEAR_ERROR].mean() for metrics in pair)
            if after > before + MAX_NEAR_ERROR_INCREASE:
                regressions += [f"{after:.1%} of the near points are too far, up from {before:.1%}"]
            if change < 0 < _classify_change(*pair):
                change, detail = 0, f"{detail}, but its metric error is greater"
            break
    fraction = np.mean(result.overestimated_fractions[name])
    if not result.has_ground_truth and fraction > MAX_OVERESTIMATED_FRACTION:
        regressions += [f"{fraction:.0%} of near pixels are over {OVERESTIMATE_RATIO} times as far"]
    if regressions:
        causes = "; ".join(regressions)
        return f"{name} is WORSE AT NEAR OBSTACLES than {baseline}: {causes} ({detail})."
    if len(old) < MIN_FRAME_COUNT:
        return f"There are too few frames to tell if {name} is better than {baseline}: {detail}."
    return f"{name} is {('better', 'NO BETTER', 'WORSE')[change + 1]} than {baseline}: {detail}."


def _get_paired_metrics(result: ModelComparison, mode: str, name: str) -> tuple[Array, Array]:
    old, new = (result.metrics.get((mode, label), {}) for label in (result.model_names[0], name))
    frames = sorted(old.keys() & new.keys())
    return np.array([old[frame] for frame in frames]), np.array([new[frame] for frame in frames])


def _classify_change(old: Array, new: Array) -> int:
    """Return the sign of AbsRel's change; 0 within MIN_RELATIVE_CHANGE or two standard errors."""
    change = new[:, _ABS_REL] - old[:, _ABS_REL]
    standard_error = change.std() / len(change) ** 0.5
    threshold = max(MIN_RELATIVE_CHANGE * old[:, _ABS_REL].mean(), 2 * standard_error)
    return int(np.sign(change.mean())) * bool(abs(change.mean()) > threshold)


def _format_tables(result: ModelComparison) -> Iterator[str]:
    headings = (*_HEADINGS, "Frames")
    width = max(len(text) + 2 for key in result.metrics for text in key)
    for mode in ALIGNMENT_MODES:
        rows = {key[1]: frames for key, frames in result.metrics.items() if key[0] == mode}
        if rows:
            yield mode.ljust(width) + "".join(f"  {heading}" for heading in headings)
        for label, frames in rows.items():
            columns = [column[~np.isnan(column)] for column in np.array(list(frames.values())).T]
            cells = [*(f"{x.mean():.3f}" if len(x) else "-" for x in columns), str(len(frames))]
            padded = (cell.rjust(len(h) + 2) for cell, h in zip(cells, headings, strict=True))
            yield f"  {label}".ljust(width) + "".join(padded)
