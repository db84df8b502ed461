"""Reads and writes a directory of labeled images. docs/labels.md describes the format."""

import csv
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.csv_tables import TableRow, normalize_file_stem, read_table
from dinodepth_ros.datasets.image_files import read_rgb_image, read_uint16_image, write_image
from dinodepth_ros.datasets.samples import LabeledImage, LazyImageDataset
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.rectification import get_image_size

FORMAT_VERSION = 2
CAMERA_TABLE_FILE, MANIFEST_FILE = "cameras.csv", "stills.json"
DEFAULT_CODES_PER_M, SKY_CODE = 256, 65535
# Quantization errors at these codes are 0.25%, 1% and 2%.
FINE_CODE, COARSE_CODE, MIN_CODE = 200, 50, 25
INTRINSICS_COLUMNS, UNIT_COLUMN = ("fx", "fy", "cx", "cy"), "codes_per_m"
PLANE_COLUMNS = "floor_x", "floor_y", "floor_z"


@dataclass(frozen=True)
class _Entry:
    image_path: Path
    depth_path: Path
    focal_px: tuple[float, float]
    center_px: tuple[float, float]
    codes_per_m: float
    ground_plane: Array | None

    def load_sample(self) -> LabeledImage:
        image, codes = read_rgb_image(self.image_path), read_uint16_image(self.depth_path)
        depth_m = np.where(codes == SKY_CODE, np.inf, codes / self.codes_per_m).astype(np.float32)
        camera = CameraModel(get_image_size(image), self.focal_px, self.center_px)
        return LabeledImage(image, depth_m, camera, self.ground_plane)


def read_labeled_images(directory: Path) -> Sequence[LabeledImage]:
    """Validate the table and check that its files exist. Images are decoded on access."""
    directory = directory.absolute()
    _check_version(directory / MANIFEST_FILE)
    rows = read_table(directory / CAMERA_TABLE_FILE, ("id", *INTRINSICS_COLUMNS))
    if not rows:
        raise DinoDepthError(f"{directory / CAMERA_TABLE_FILE} lists no images")
    files = {(normalize_file_stem(f.stem), f.suffix.lower()): f for f in directory.iterdir()}

    def find_file(row: TableRow, suffix: str) -> Path:
        exact = directory / (row.cells["id"] + suffix)
        for path in exact, files.get((normalize_file_stem(row.cells["id"]), suffix), exact):
            if path.is_file():
                return path
        raise DinoDepthError(f"{row.location}: {exact.name} is missing")

    def parse_entry(row: TableRow) -> _Entry:
        has_unit, has_plane = UNIT_COLUMN in row.cells, row.cells.keys() & PLANE_COLUMNS
        return _Entry(
            find_file(row, ".jpg"),
            find_file(row, ".png"),
            (row.parse_number("fx", positive=True), row.parse_number("fy", positive=True)),
            (row.parse_number("cx"), row.parse_number("cy")),
            row.parse_number(UNIT_COLUMN, positive=True) if has_unit else DEFAULT_CODES_PER_M,
            np.array([row.parse_number(name) for name in PLANE_COLUMNS]) if has_plane else None,
        )

    return LazyImageDataset(_Entry.load_sample, [parse_entry(row) for row in rows])


def write_labeled_images(directory: Path, samples: Iterable[LabeledImage], source: str) -> None:
    """Create `directory` and stream `samples` into it. The caller makes the write atomic."""
    directory.mkdir()
    with (directory / CAMERA_TABLE_FILE).open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["id", *INTRINSICS_COLUMNS, UNIT_COLUMN, *PLANE_COLUMNS])
        for index, sample in enumerate(samples):
            name, (codes, codes_per_m) = f"{index:06d}", _encode_depth(sample.depth_m)
            write_image(directory / f"{name}.jpg", sample.image)
            # cv2.imwrite would only return False on a full disk.
            (directory / f"{name}.png").write_bytes(cv2.imencode(".png", codes)[1].tobytes())
            camera = sample.camera_model.resize_to(get_image_size(sample.image))
            plane = sample.ground_plane
            intrinsics = [f"{value:.4f}" for value in (*camera.focal_px, *camera.center_px)]
            plane_cells = [""] * 3 if plane is None else [f"{value:.6f}" for value in plane]
            table.writerow([name, *intrinsics, codes_per_m, *plane_cells])
    manifest = {"format_version": FORMAT_VERSION, "source": source}
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def _check_version(path: Path) -> None:
    try:
        version = json.loads(path.read_bytes())["format_version"] if path.exists() else 1
    except (ValueError, KeyError, TypeError):
        raise DinoDepthError(f"{path} is not JSON with a format_version") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise DinoDepthError(
            f"{path} has format_version {version!r}, and this dinodepth reads 1 to "
            f"{FORMAT_VERSION}: update it"
        )


def _encode_depth(depth_m: Array) -> tuple[Array, int]:
    """Return uint16 codes and `codes_per_m`. Depth outside their range becomes 0 (unknown)."""
    is_valid = np.isfinite(depth_m) & (depth_m > 0)
    valid_depth_m, codes_per_m = np.where(is_valid, depth_m, 0).astype(float), DEFAULT_CODES_PER_M
    if is_valid.any():
        near_m, far_m = np.quantile(valid_depth_m[is_valid], [0.01, 1])
        # Aim for FINE_CODE while `far_m` stays in range; reach COARSE_CODE in any case.
        while near_m * codes_per_m < (
            FINE_CODE if 2 * far_m * codes_per_m < SKY_CODE - 1 else COARSE_CODE
        ):
            codes_per_m *= 2
    codes = np.rint(valid_depth_m * codes_per_m)
    codes[(codes < MIN_CODE) | (codes >= SKY_CODE)] = 0
    codes[np.isposinf(depth_m)] = SKY_CODE
    return codes.astype(np.uint16), codes_per_m
