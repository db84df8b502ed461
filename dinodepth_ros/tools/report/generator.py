"""Plays a bag, and collects the report's data."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import create_output
from dinodepth_ros.core.profiling import record_stage_times
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.tools.report.advice import generate_advice
from dinodepth_ros.tools.report.collector import ReportCollector
from dinodepth_ros.tools.report.page import is_report_file, render_page
from dinodepth_ros.tools.run.runner import UnusableBagError, play_bag

MAX_WARNINGS = 20


def write_report(
    source: Path, target: Path, overrides: Mapping[str, Any], *, overwrite: bool = False
) -> dict[str, Any]:
    """Return the page's content. `target` is written atomically."""
    if overwrite and target.exists() and not is_report_file(target):
        raise DinoDepthError(f"--overwrite replaces only an earlier report, and {target} is none")
    with create_output(target, overwrite=overwrite) as temporary_path:
        content = collect_report_data(source, overrides)
        temporary_path.write_text(render_page(content), encoding="utf-8")
    return content


def collect_report_data(source: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    collectors, failure = [], ""

    @contextmanager
    def open_collector(bag: BagReader, settings: Settings) -> Iterator[ReportCollector]:
        nonlocal failure
        collectors.append(collector := ReportCollector(bag, settings, totals_s))
        try:
            yield collector
        except UnusableBagError as error:  # the report explains it
            failure = str(error)
        collector.flush_results()

    with _capture_warnings() as warnings, record_stage_times() as totals_s:
        play_bag(source, overrides, open_collector, diagnostics_period_ns=0)
    (collector,) = collectors
    cameras, defaults = collector.camera_logs, asdict(Settings())
    directory = str(source).removesuffix(source.name)  # private: the report may be shared
    return {
        "bag": source.resolve().name,
        "settings": {
            name: value
            for name, value in asdict(collector.settings).items()
            if value != defaults[name] or name in ("image_topics", "odom_topic", "model")
        },
        "backend": collector.backend,
        "duration_s": collector.duration_s,
        "frames": sum(camera.frame_count for camera in cameras),
        "metric_frames": sum(camera.metric_frame_count for camera in cameras),
        "advice": [asdict(advice) for advice in generate_advice(collector, failure)],
        "warnings": [text.removeprefix(directory) for text in warnings],
        "cameras": [camera.to_dict() for camera in cameras],
        "trajectory": collector.trajectory_log.to_dict(),
        "timings": collector.timings.to_dict(),
    }


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    messages: list[str] = []

    class CapturingHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if len(messages) < MAX_WARNINGS:
                messages.append(record.getMessage())

    logger, handler = logging.getLogger("dinodepth_ros"), CapturingHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
