"""Renders the content, style sheet and scripts into one self-contained HTML file."""

import base64
import hashlib
import json
import math
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from dinodepth_ros.depth.postprocessing import colorize_depth

ASSET_DIRECTORY = Path(__file__).parent
SCRIPT_FILES = "elements.js", "charts.js", "images.js", "cloud.js", "page.js"
GENERATOR_TAG = b'<meta name="generator" content="dinodepth report">'


def render_page(content: dict[str, Any]) -> str:
    """Embed `content` as JSON. The scripts insert its strings only as text nodes."""
    script = "\n".join(map(_read_asset, SCRIPT_FILES))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    content = content | {"palette": _create_palette()}
    data = json.dumps(_to_json_value(content), separators=(",", ":")).replace("<", r"\u003c")
    template, style = Template(_read_asset("page.html")), _read_asset("page.css")
    return template.substitute(style=style, script=script, digest=digest, content=data)


def is_report_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return GENERATOR_TAG in file.read(300)


def _read_asset(name: str) -> str:
    return (ASSET_DIRECTORY / name).read_text(encoding="utf-8")


def _to_json_value(value: Any) -> Any:
    """Convert arrays to lists and non-finite floats to None, and round to five decimals."""
    if isinstance(value, dict):
        return {name: _to_json_value(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _to_json_value(value.tolist())
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float):
        return round(value, 5) if math.isfinite(value) else None
    return value


def _create_palette() -> Any:
    """Return the preview's colors, from near to far."""
    inverse_depth = np.geomspace(100, 1, 1024, dtype=np.float32)[None]
    return colorize_depth(inverse_depth, np.zeros_like(inverse_depth), (1024, 1))[0, ::4]
