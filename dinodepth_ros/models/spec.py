"""A model's input size and output type."""

from dataclasses import dataclass
from pathlib import Path

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.rectification import (
    compute_aspect_ratio_mismatch,
    get_image_size,
    resize_image,
)

# A graph takes IMAGE_INPUT, as (1, H, W, 3) uint8 RGB. Heads from `train` predict MAP_OUTPUTS:
# sky and ground are probabilities, and the error is the expected relative error. Any other model
# has the single output PREDICTION_OUTPUT.
IMAGE_INPUT, PREDICTION_OUTPUT = "image", "prediction"
INVERSE_DEPTH, SKY_OUTPUT, GROUND_OUTPUT, ERROR_OUTPUT = "inverse_depth", "sky", "floor", "error"
MAP_OUTPUTS = INVERSE_DEPTH, SKY_OUTPUT, GROUND_OUTPUT, ERROR_OUTPUT

# INVERSE_DEPTH and DEPTH are defined up to scale, and DISPARITY up to scale and shift.
DISPARITY, DEPTH, METRIC_DEPTH = "disparity", "depth", "metres"
OUTPUT_TYPES = DISPARITY, INVERSE_DEPTH, DEPTH, METRIC_DEPTH

# The prior for a disparity map's minimum, as a fraction of its mean, until anchors give the shift.
DEFAULT_FAR_DISPARITY_FRACTION = 0.15
INVALID_DEPTH_SENTINEL = 0.5  # the sky probability of a pixel whose depth is unbounded

MAX_ASPECT_RATIO_MISMATCH = 1.2  # between the requested size and an exported size


@dataclass(frozen=True)
class ModelSpec:
    output: str = INVERSE_DEPTH
    has_maps: bool = True
    patch_px: int = 14
    patches: int = 540
    fixed_px: Size | None = None  # for a model with a static input size
    max_m: float | None = None  # the depth at which a metric output saturates
    exported_px: tuple[Size, ...] = ()  # the input sizes in an exported directory
    pairs: Path | None = None  # the weights of the two-view networks

    def compute_input_size(self, image_size_px: Size) -> Size:
        """Return a size of about `patches` patches, with about the image's aspect ratio."""
        if self.fixed_px:
            return self.fixed_px
        rows = max(2, round((self.patches * image_size_px[1] / image_size_px[0]) ** 0.5))
        size_px = max(2, round(self.patches / rows)) * self.patch_px, rows * self.patch_px
        nearest_px = min(
            self.exported_px or [size_px],
            key=lambda size: compute_aspect_ratio_mismatch(size, size_px),
        )
        if compute_aspect_ratio_mismatch(nearest_px, size_px) > MAX_ASPECT_RATIO_MISMATCH:
            raise DinoDepthError(
                "the model was exported for another aspect ratio: export it again with "
                f"--size {format_size(image_size_px)}"
            )
        return nearest_px

    def prepare_inputs(self, rgb: Array, aspect_ratio: Size | None = None) -> dict[str, Array]:
        """Return the graph's inputs for an image of any size, resized to `aspect_ratio` if set."""
        size_px = self.compute_input_size(aspect_ratio or get_image_size(rgb))
        return {IMAGE_INPUT: resize_image(rgb, size_px)[None]}


def format_size(size_px: Size) -> str:
    return f"{size_px[0]}x{size_px[1]}"
