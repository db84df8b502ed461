"""Decodes Image and CompressedImage to RGB or depth arrays."""

import struct
from contextlib import suppress
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.geometry.arrays import Array, Size
from dinodepth_ros.geometry.rectification import get_image_size

MIN_SIDE_PX, MAX_SIDE_PX, MAX_ASPECT_RATIO = 32, 10_000, 8
# Channel count and conversion to RGB. OpenCV names a Bayer pattern by its second row.
_LAYOUTS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2RGB),
}
_PACKED_ENCODINGS = {
    **{f"{name}{bits}": layout for name, layout in _LAYOUTS.items() for bits in (8, 16)},
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
}
_PLANAR_ENCODINGS = {"nv12": cv2.COLOR_YUV2RGB_NV12, "nv21": cv2.COLOR_YUV2RGB_NV21}
_ENCODING_ALIASES = {
    "yuv422": "uyvy",
    "yuv422_yuy2": "yuyv",
    "yuy2": "yuyv",
    "8uc1": "mono8",
    "8uc3": "bgr8",
    "8uc4": "bgra8",
}
_PNG_SIGNATURE, _JPEG_SOI, _JPEG_SOS, _JPEG_EOI = b"\x89PNG", b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_JPEG_SOF_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_DOWNSCALE_FLAGS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}


class ImageDecoder:
    """Decodes one camera's images. JPEGs are downscaled to no fewer than `min_pixel_count`."""

    def __init__(self, min_pixel_count: int = MAX_SIDE_PX**2) -> None:
        self._min_pixel_count = min_pixel_count
        self._bit_depth = 8  # the maximum observed in 16-bit images

    def decode_image(self, message: Any) -> tuple[Array, Size]:
        """Return (H, W, 3) RGB, and the size before downscaling."""
        name = message.encoding if hasattr(message, "encoding") else message.format
        try:
            if hasattr(message, "encoding") and "jpeg" not in name.lower():
                validate_image_size((message.width, message.height))
                rgb = self._convert_to_rgb(*_decode_raw(message))
                return rgb, get_image_size(rgb)
            data = bytes(message.data)
            size_px = _read_compressed_size(data, name)
            validate_image_size(size_px)  # before the decoder allocates memory
            return self._convert_to_rgb(*self._decompress(data, name, size_px)), size_px
        except cv2.error as error:
            raise BadMessageError(f"a {name} image cannot be decoded: {error.err}") from None

    def _decompress(self, data: bytes, format_name: str, size_px: Size) -> tuple[Array, int | None]:
        width, height = size_px
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
        # image_transport compresses a Bayer mosaic as grayscale, and puts its pattern in `format`.
        if bayer := next((n for n in _LAYOUTS if "bayer" in n and format_name.startswith(n)), None):
            flags = cv2.IMREAD_ANYDEPTH
        elif data.startswith(_JPEG_SOI):
            for k, downscale_flags in _DOWNSCALE_FLAGS.items():
                if width * height >= k * k * self._min_pixel_count and width % k == height % k == 0:
                    flags = downscale_flags
                    break
        # The calibration is in the sensor's orientation, regardless of EXIF.
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
        if pixels is None:
            raise BadMessageError("a compressed image is corrupt")
        return pixels, _LAYOUTS[bayer or "bgr"][1]

    def _convert_to_rgb(self, pixels: Array, conversion: int | None) -> Array:
        if pixels.dtype == np.uint16:  # many sensors use only the low 10, 12 or 14 bits
            self._bit_depth = max(self._bit_depth, (int(pixels.max()).bit_length() + 1) // 2 * 2)
            pixels = (pixels >> (self._bit_depth - 8)).astype(np.uint8)
        return pixels if conversion is None else cv2.cvtColor(pixels, conversion)


def validate_image_size(size_px: Size) -> None:
    short_px, long_px = sorted(size_px)
    if short_px < MIN_SIDE_PX or long_px > min(MAX_SIDE_PX, MAX_ASPECT_RATIO * short_px):
        raise BadMessageError(
            f"an image is {size_px[0]}x{size_px[1]}: each side must be {MIN_SIDE_PX} to "
            f"{MAX_SIDE_PX} pixels, and at most {MAX_ASPECT_RATIO} times the other"
        )


def _decode_raw(message: Any) -> tuple[Array, int | None]:
    """Return uint8 or uint16 pixels, and OpenCV's code for their conversion to RGB."""
    name = message.encoding.strip().lower()
    name = _ENCODING_ALIASES.get(name, name)
    if name in (*_PLANAR_ENCODINGS, "uyvy", "yuyv") and message.width % 2:  # OpenCV 4.5 overruns
        raise BadMessageError(f"a {name} image cannot have the odd width {message.width}")
    if name in _PLANAR_ENCODINGS:
        return _read_planar_pixels(message), _PLANAR_ENCODINGS[name]
    if name not in _PACKED_ENCODINGS:
        raise BadMessageError(
            f"image encoding {message.encoding!r} is not supported: use rgb, bgr, rgba, bgra, "
            "mono or Bayer in 8 or 16 bits, uyvy, yuyv, nv12 or nv21"
        )
    channels, conversion = _PACKED_ENCODINGS[name]
    return _read_packed_pixels(message, "u2" if name.endswith("16") else "u1", channels), conversion


def _read_packed_pixels(message: Any, dtype: str, channels: int = 1) -> Array:
    """Return (H, W, channels) in native byte order, without row padding."""
    stored_dtype = np.dtype(dtype).newbyteorder(">" if message.is_bigendian else "<")
    row_bytes = message.width * channels * stored_dtype.itemsize
    # Some publishers leave `step` zero, or specify it in pixels.
    step = row_bytes if len(message.data) == message.height * row_bytes else message.step
    rows = _read_rows(message, message.height, step, row_bytes)
    if stored_dtype.itemsize > 1:
        rows = np.ascontiguousarray(rows).view(stored_dtype).astype(dtype, copy=False)
    return rows.reshape(message.height, message.width, channels)


def _read_planar_pixels(message: Any) -> Array:
    """Drivers include the chroma plane in `step`, in `height`, or in neither."""
    width, height, step = message.width, message.height, message.step or message.width
    row_count = height * 3 // 2
    if len(message.data) == height * step and 2 * step >= 3 * width:
        step = step * 2 // 3
    elif len(message.data) == height * step and height % 3 == 0:
        row_count = height
    return _read_rows(message, row_count, step, width)


def _read_rows(message: Any, row_count: int, step: int, row_bytes: int) -> Array:
    data = np.frombuffer(message.data, dtype=np.uint8)
    if step < row_bytes or len(data) < row_count * step:
        raise BadMessageError(
            f"a {message.width}x{message.height} {message.encoding} image cannot have "
            f"a step of {message.step} and {len(data)} bytes"
        )
    return data[: row_count * step].reshape(row_count, step)[:, :row_bytes]


def _read_compressed_size(data: bytes, format_name: str) -> Size:
    """The signature identifies the codec, because drivers spell `format_name` inconsistently."""
    if not data.startswith((_PNG_SIGNATURE, _JPEG_SOI)):
        raise BadMessageError(f"a compressed image of format {format_name!r} is not JPEG or PNG")
    with suppress(struct.error, ValueError):
        if data.startswith(_PNG_SIGNATURE):
            return struct.unpack_from(">II", data, 16)
        if data.rfind(_JPEG_EOI) > data.rfind(_JPEG_SOS):  # libjpeg pads truncated data with gray
            return _read_jpeg_size(data)
    raise BadMessageError("a compressed image is truncated")


def _read_jpeg_size(data: bytes) -> Size:
    offset = 2
    while True:
        offset = data.index(b"\xff", offset)
        marker, length, _, height, width = struct.unpack_from(">xBHBHH", data, offset)
        if marker in _JPEG_SOF_MARKERS:
            return width, height
        offset += 1 if marker == 0xFF else 2 + length


def decode_depth(message: Any) -> Array:
    """Decode a 32FC1 or 16UC1 Image, or a compressedDepth, to meters with NaN where invalid."""
    if not hasattr(message, "encoding"):
        return _decode_compressed_depth(bytes(message.data), message.format)
    encoding = message.encoding.strip().upper()
    if encoding == "32FC1":
        return _read_packed_pixels(message, "f4")[..., 0]
    if encoding not in ("16UC1", "MONO16"):
        raise BadMessageError(f"encoding {message.encoding!r} is not depth: use 16UC1 or 32FC1")
    return _convert_to_meters(_read_packed_pixels(message, "u2")[..., 0])


def _decode_compressed_depth(data: bytes, format_name: str) -> Array:
    start = data.find(_PNG_SIGNATURE, 0, 16)  # after a 12-byte header, which some publishers omit
    png = np.frombuffer(data, np.uint8)[start:]
    codes = cv2.imdecode(png, cv2.IMREAD_UNCHANGED) if start >= 0 else None
    if codes is None or codes.dtype != np.uint16 or codes.ndim != 2:
        raise BadMessageError(f"the compressed depth image ({format_name}) is not a 16-bit PNG")
    if "32FC1" not in format_name.upper():
        return _convert_to_meters(codes)
    if start != 12:
        raise BadMessageError("a 32FC1 compressedDepth image lacks its header")
    scale, offset = np.frombuffer(data, "<f4", 2, 4)  # code = scale / depth + offset
    inverse = codes.astype(np.float32) - offset
    return np.asarray(scale / np.where((codes > 0) & (inverse > 0), inverse, np.float32(np.nan)))


def _convert_to_meters(depth_mm: Array) -> Array:
    is_valid = (depth_mm > 0) & (depth_mm < 65535)  # some cameras saturate invalid pixels
    return np.where(is_valid, depth_mm / np.float32(1000), np.float32(np.nan))
