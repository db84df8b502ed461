"""Prepares images: rectification on arrival, and tiling to the network's input size."""

from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.types import Frame, RectifiedFrame
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.rectification import (
    Rectifier,
    get_image_size,
    limit_image_size,
    resize_image,
)
from dinodepth_ros.geometry.tiling import TileLayout, compute_upright_size
from dinodepth_ros.models.spec import ModelSpec


@profile_stage("rectify")
def rectify_frame(
    frame: Frame, rectifier: Rectifier | None, max_pixel_count: int
) -> RectifiedFrame:
    """Reuse `rectifier` if it fits the frame. An uncalibrated image is only downscaled."""
    header, image, model = (frame.stamp_ns, frame.camera_index), frame.image, frame.camera_model
    if model is None:
        rgb = resize_image(image, limit_image_size(get_image_size(image), max_pixel_count))
        return RectifiedFrame(*header, frame.optical_frame, None, rgb, rgb)
    if not (
        rectifier
        and rectifier.camera_model.is_close(model)
        and rectifier.source_valid_mask is frame.valid_mask
    ):
        rectifier = Rectifier(model, max_pixel_count, frame.valid_mask)
    rgb = rectifier.rectify_image(image)
    full_image = rectifier.full_fov_map.rectify_image(image) if rectifier.is_wide_angle else rgb
    return RectifiedFrame(*header, frame.optical_frame, rectifier, rgb, full_image)


class Tiler:
    """A rig's cameras share one input size, so that one engine serves them all."""

    def __init__(self, model: ModelSpec, *, is_rig: bool) -> None:
        self._model, self._is_rig = model, is_rig
        self._size_px: Size | None = model.exported_px[0] if is_rig and model.exported_px else None

    def get_input_size(self, image_px: Size) -> Size:
        if self._size_px is None or not self._is_rig:
            self._size_px = self._model.compute_input_size(image_px)
        return self._size_px

    def get_tiles(self, rectifier: Rectifier, up: Array, previous: TileLayout | None) -> TileLayout:
        """Return upright tiles for the `up` vector: the `previous` ones, while they fit."""
        image_px = rectifier.pinhole_model.size_px
        may_rotate = not (rectifier.is_wide_angle or self._model.exported_px or self._is_rig)
        size_px = self.get_input_size(
            compute_upright_size(image_px, up) if may_rotate else image_px
        )
        if previous and previous.is_valid_for(rectifier.full_fov_map, up, size_px):
            return previous
        # A model of one fixed size was trained on images that were stretched to it.
        return TileLayout(
            rectifier.full_fov_map, up, size_px, may_stretch=bool(self._model.fixed_px)
        )
