"""Color images of one image's relative depth, on that image's own grid."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from dinodepth_ros.core.calibration import read_calibration, read_mask, validate_mask
from dinodepth_ros.core.settings import NO_MASK, Settings
from dinodepth_ros.depth.anchors import fit_ground_normal
from dinodepth_ros.depth.fusion import RelativeDepth
from dinodepth_ros.depth.postprocessing import colorize_depth
from dinodepth_ros.depth.stitching import stitch_tiles
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.rectification import (
    Rectifier,
    compute_remap_table,
    get_image_size,
    make_pixel_grid,
    remap_bilinear,
)
from dinodepth_ros.geometry.tiling import DEFAULT_UP_VECTOR, TileLayout
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.inference.single_image import predict_single_image
from dinodepth_ros.models.spec import DISPARITY, IMAGE_INPUT, INVERSE_DEPTH, SKY_OUTPUT
from dinodepth_ros.pipeline.preprocessing import Tiler

Colorizer = Callable[[Array], Array]


def create_colorizer(session: InferenceSession, settings: Settings) -> Colorizer:
    def colorize(rgb: Array) -> Array:
        outputs = predict_single_image(session, rgb)
        return colorize_depth(
            outputs[INVERSE_DEPTH][0], outputs[SKY_OUTPUT][0], get_image_size(rgb)
        )

    return CalibratedColorizer(session, settings) if settings.calibration_file else colorize


class CalibratedColorizer:
    """The network sees what the node would show it.

    With no `mount`, a wide lens's tiles are leveled by the floor that the network finds in them.
    """

    def __init__(self, session: InferenceSession, settings: Settings) -> None:
        self._session, self._model = session, session.model.spec
        self._calibration = read_calibration(settings.calibration_file, "")
        self._valid_mask = next((read_mask(f) for f in settings.mask_files if f != NO_MASK), None)
        self._max_pixel_count, self._extrinsics = settings.depth_pixels, settings.parse_extrinsics()
        self._tiler = Tiler(self._model, is_rig=False)
        self._get_geometry = lru_cache(1)(self._compute_geometry)

    def __call__(self, rgb: Array) -> Array:
        rectifier, _, remap_table, in_image = self._get_geometry(get_image_size(rgb))
        relative = self.predict_relative_depth(rgb)
        colors = colorize_depth(
            relative.inverse_depth,
            relative.sky_probability,
            rectifier.full_fov_map.camera_model.size_px,
        )
        return np.asarray(remap_bilinear(colors, remap_table) * in_image[..., None])

    def predict_relative_depth(self, rgb: Array) -> RelativeDepth:
        rectifier, tiles, *_ = self._get_geometry(get_image_size(rgb))
        image = rectifier.full_fov_map.rectify_image(rgb)
        relative = self._predict_tiles(tiles, image)
        if (
            rectifier.is_wide_angle
            and self._extrinsics is None
            and (up := fit_ground_normal(relative)) is not None
        ):
            leveled = self._tiler.get_tiles(rectifier, up, tiles)
            return relative if leveled is tiles else self._predict_tiles(leveled, image)
        return relative

    def _compute_geometry(self, size_px: Size) -> tuple[Rectifier, TileLayout, Array, Array]:
        """Also return the remap table and the mask that restore the raw image's grid."""
        if self._valid_mask is not None:
            validate_mask(self._valid_mask, size_px)
        rectifier = Rectifier(
            self._calibration.create_camera_model(size_px, rectified=False),
            self._max_pixel_count,
            self._valid_mask,
        )
        remap_table, in_image = compute_remap_table(
            rectifier.full_fov_map.camera_model, rectifier.camera_model
        )
        round_trip = compute_remap_table(rectifier.camera_model, rectifier.camera_model)[0]
        in_image &= np.abs(round_trip - make_pixel_grid(size_px)).max(axis=2) < 2
        up = DEFAULT_UP_VECTOR if self._extrinsics is None else self._extrinsics[2, :3]
        return rectifier, self._tiler.get_tiles(rectifier, up, None), remap_table, in_image

    def _predict_tiles(self, tiles: TileLayout, image: Array) -> RelativeDepth:
        outputs = self._session.run({IMAGE_INPUT: tiles.extract_tiles(image)})
        return stitch_tiles(outputs, tiles, image, is_disparity=self._model.output == DISPARITY)
