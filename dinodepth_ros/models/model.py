"""A model: its specification, the source of its weights, and its cache directory."""

import hashlib
import re
from dataclasses import astuple, dataclass, field, fields
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dinodepth_ros.models.cache import compute_sha256, get_cache_directory

if TYPE_CHECKING:  # the command line imports this module, and `doctor` must start without OpenCV
    from dinodepth_ros.models.spec import ModelSpec

SHIPPED_MODELS_DIRECTORY = Path(__file__).parent
FAST_SUFFIX = "-fast"  # of the name of an SDT model with the fast tail
GRAPH_VERSION = 5  # increment it when the same weights export to a different graph
MAX_WEIGHT_BYTES = 1_900_000_000  # in FP32; one ONNX file holds 2 GiB

HEAD_TYPES = LITE, PLANES, EIGEN = "lite", "planes", "eigen"
PLANES_HEAD_PARTS = COEFFICIENTS, DISTRIBUTION, STAGE_3D = "coefficients", "distribution", "3d"

ChannelValues = tuple[float, ...]  # one value per color channel, in [0, 255]


@dataclass(frozen=True)
class BackboneSource:
    name: str | Path = "facebook/dinov2-small"  # a hub repository or a directory
    revision: str = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
    taps: tuple[int, ...] = (2, 5, 8, 11)  # indices of the blocks that the head reads


@dataclass(frozen=True)
class TrainedHeadSource:
    """A head written by `train`. All head types predict MAP_OUTPUTS."""

    backbone: BackboneSource
    head_path: Path
    format_version: int  # part of the fingerprint, which training checkpoints store
    # repr=False excludes these from the fingerprint: the head's file already depends on them.
    head_type: str = field(default=LITE, repr=False)
    disabled_parts: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class SdtSource:
    backbone: BackboneSource
    head_path: Path
    use_fast_tail: bool
    fixed_hyperparameters: tuple[tuple[str, Any], ...] = ()  # excluded from the search


@dataclass(frozen=True)
class TransformersSource:
    name: str | Path  # a hub repository or a directory
    revision: str
    mean: ChannelValues
    std: ChannelValues


@dataclass(frozen=True)
class OnnxSource:
    files: tuple[Path, ...]  # the graph, then any external data
    mean: ChannelValues
    std: ChannelValues
    bgr: bool
    channels_first: bool
    output_name: str


@dataclass(frozen=True)
class ExportedSource:
    manifest_path: Path


@dataclass(frozen=True)
class Model:
    name: str
    spec: "ModelSpec"
    source: TrainedHeadSource | SdtSource | TransformersSource | OnnxSource | ExportedSource

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the source that depends on the contents of its files, not their paths."""
        values = compress(astuple(self.source), (entry.repr for entry in fields(self.source)))
        return hashlib.sha256(repr(_hash_paths(tuple(values))).encode()).hexdigest()[:16]

    @cached_property
    def cache_directory(self) -> Path:
        """The directory for the artifacts derived from these weights."""
        name = sanitize_file_name(Path(self.name).name)[:60]
        return get_cache_directory() / f"{name}-v{GRAPH_VERSION}-{self.fingerprint}"


def sanitize_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII).lstrip(".")


def _hash_paths(value: object) -> object:
    """Replace each path in `value` by the digest of its contents."""
    if isinstance(value, tuple):
        return tuple(map(_hash_paths, value))
    if not isinstance(value, Path):
        return value
    if not value.is_dir():
        return compute_sha256(value)
    suffixes = (".json", ".safetensors")
    return [compute_sha256(file) for file in sorted(value.iterdir()) if file.suffix in suffixes]
