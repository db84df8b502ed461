import struct
from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.bridge_harness import MESSAGE_BUILDER

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.datasets.bags.writer import create_rosbags_message
from dinodepth_ros.ros import topics
from dinodepth_ros.ros.decoding.images import ImageDecoder

HEADER = MESSAGE_BUILDER.build_header(0, "camera")
RGB = np.full((40, 48, 3), (200, 120, 40), np.uint8)
PATTERNS = {
    **{order: [order] for order in ("rgb", "bgr", "rgba", "bgra")},
    **{f"bayer_{o}": [o[:2], o[2:]] for o in ("rggb", "bggr", "gbrg", "grbg")},
    "mono": ["g"],
}
ENCODINGS = {
    **{f"{name}{bits}": pattern for name, pattern in PATTERNS.items() for bits in (8, 16)},
    **dict.fromkeys(("yuv422", "uyvy", "UYVY"), ("uyvy",)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("yuyv",)),
    "8UC1": ["g"],
    "8UC3": ["bgr"],
    "nv12": ["uv"],
    "nv21": ["vu"],
}


def decode_rgb(message):
    return ImageDecoder().decode_image(message)[0]


def make_image(encoding, color=(200, 120, 40), size=(48, 40), padding=0, bits=16, order="<"):
    """Return a uniform image, laid out according to the specification of `encoding`."""
    y, u, v = np.array([[66, 129, 25], [-38, -74, 112], [112, -94, -18]]) @ color / 256
    level = dict(zip("rgbayuv", np.rint([*color, 255, y + 16, u + 128, v + 128]), strict=True))
    tile = np.array([[level[letter] for letter in row] for row in ENCODINGS[encoding]], np.uint8)
    channels = 1 if len(tile) == 2 else 2 if "y" in encoding.lower() else tile.shape[1]
    if encoding.startswith("nv"):
        chroma = np.tile(tile, (size[1] // 2, size[0] // 2))
        rows = np.vstack([np.full(size[::-1], level["y"], np.uint8), chroma])
    else:
        rows = np.tile(tile, (size[1] // len(tile), size[0] * channels // tile.shape[1]))
    if encoding.endswith("16"):
        rows = (rows.astype(int) << (bits - 8)).astype(f"{order}u2").view(np.uint8)
    message = MESSAGE_BUILDER.build_image(HEADER, np.pad(rows, ((0, 0), (0, padding))), encoding)
    return replace(message, width=size[0], height=size[1], is_bigendian=order == ">")


def make_compressed_image(pixels, suffix=".jpg", name="jpeg", modify_bytes=lambda data: data):
    data = np.frombuffer(modify_bytes(cv2.imencode(suffix, pixels)[1].tobytes()), np.uint8)
    return create_rosbags_message(
        topics.COMPRESSED_IMAGE_TYPE, header=HEADER, format=name, data=data
    )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_color_is_independent_of_encoding_padding_and_byte_order(encoding):
    rng = np.random.default_rng(0)
    for _ in range(20):
        color, size = rng.integers(70, 220, 3), (2 * rng.integers(16, 40, 2)).tolist()
        layout = rng.choice([0, 1, 7, 64]), rng.choice([10, 12, 16]), rng.choice(["<", ">"])
        rgb = decode_rgb(make_image(encoding, color, size, *layout))
        assert (rgb.shape, rgb.dtype) == ((size[1], size[0], 3), np.uint8)
        expected = color[1] if ENCODINGS[encoding] == ["g"] else color
        assert np.abs(rgb.astype(int) - expected).max() <= 3


@pytest.mark.parametrize(
    "message",
    [
        replace(make_image("rgb8"), step=0),
        replace(make_image("rgb8"), step=48),
        replace(make_image("nv12"), step=72),
        replace(make_image("nv21"), height=60),
        replace(
            make_image("rgb8"), encoding="mjpeg", data=make_compressed_image(RGB[..., ::-1]).data
        ),
        make_compressed_image(RGB[..., ::-1], ".jpg", "jpg"),
        make_compressed_image(RGB[..., ::-1], ".jpg", "", lambda data: data + bytes(99)),
        make_compressed_image(RGB[..., ::-1], ".png", "jpeg"),
        make_compressed_image(
            RGB[..., ::-1].astype("u2") << 4, ".png", "rgb16; png compressed bgr16"
        ),
        make_compressed_image(
            make_image("bayer_grbg8").data.reshape(40, 48), ".png", "bayer_grbg8; png compressed "
        ),
    ],
)
def test_nonstandard_driver_messages_are_decoded(message):
    np.testing.assert_allclose(decode_rgb(message), RGB, atol=3)


def test_bit_depth_estimate_persists_across_frames():
    decoder = ImageDecoder()
    levels = [
        decoder.decode_image(make_image("mono16", (0, g, 0), bits=12))[0].max() for g in (200, 20)
    ]
    assert levels == [200, 20]


def override_png_size(width, height):
    return lambda data: data[:16] + struct.pack(">II", width, height) + data[24:]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (replace(make_image("rgba8"), encoding="32FC1"), "'32FC1' is not supported"),
        (replace(make_image("yuyv"), width=47), "odd width 47"),
        (replace(make_image("rgb8"), height=41), "5760 bytes"),
        (replace(make_image("rgb8"), height=2), "48x2: each side must be 32 to 10000"),
        (replace(make_image("rgb8"), width=2**31, height=2**31), "each side"),
        (
            make_compressed_image(RGB, ".png", modify_bytes=override_png_size(30000, 30000)),
            "30000x30000",
        ),
        (make_compressed_image(RGB, ".png", modify_bytes=lambda data: data[:60]), "corrupt"),
        (make_compressed_image(RGB, modify_bytes=lambda data: data[:-9]), "truncated"),
        (
            make_compressed_image(RGB, name="h264", modify_bytes=lambda data: bytes(9)),
            "'h264' is not JPEG or PNG",
        ),
    ],
)
def test_invalid_image_error_names_cause(message, cause):
    with pytest.raises(BadMessageError, match=cause):
        decode_rgb(message)


def test_corrupt_message_decodes_or_raises_bad_message_error():
    rng, rejected_count = np.random.default_rng(0), 0
    valid_messages = [
        *map(make_image, ENCODINGS),
        *[make_compressed_image(RGB), make_compressed_image(RGB, ".png")] * 10,
    ]
    for _ in range(1500):
        message = valid_messages[rng.integers(len(valid_messages))]
        data = message.data[: rng.choice([None, None, rng.integers(len(message.data))])].copy()
        data[rng.integers(len(data) or 1, size=min(len(data), 3))] = rng.integers(256)
        message = replace(message, data=data)
        if hasattr(message, "step"):
            setattr(message, rng.choice(["step", "width", "height"]), int(rng.integers(200)))
        try:
            rgb = decode_rgb(message)
        except BadMessageError:
            rejected_count += 1
        else:
            assert (rgb.shape[2], rgb.dtype) == (3, np.uint8)
    assert 300 < rejected_count < 1400


def test_16uc1_encodes_invalid_and_out_of_range_depth_as_zero():
    depth_m = np.array([[1.2346, np.nan, np.inf, -np.inf, 70]], dtype=np.float32)
    message = MESSAGE_BUILDER.build_depth_image(HEADER, depth_m, "16UC1")
    assert (message.data.view("<u2").tolist(), message.step) == ([1235, 0, 0, 0, 0], 10)


def test_jpeg_round_trip_preserves_color():
    np.testing.assert_allclose(
        decode_rgb(MESSAGE_BUILDER.build_jpeg_image(HEADER, RGB)), RGB, atol=3
    )


@pytest.mark.parametrize(
    ("topic", "info_topic", "rectified"),
    [
        ("/a/image_raw/compressed", "/a/camera_info", False),
        ("/a/color/image_rect_color", "/a/color/camera_info", True),
        ("/a/image_undistorted/compressed", "/a/camera_info", True),
        ("/a/image_unrectified", "/a/camera_info", False),
        ("/rect/image", "/rect/camera_info", False),
        ("image", "camera_info", False),
    ],
)
def test_image_topic_determines_info_topic_and_rectification(topic, info_topic, rectified):
    assert topics.get_camera_info_topic(topic) == info_topic
    assert topics.is_rectified_topic(topic) == rectified


@pytest.mark.parametrize(
    ("size_px", "width"),
    [((3840, 2160), 960), ((1920, 1080), 960), ((640, 480), 640), ((1921, 1081), 1921)],
)
def test_large_jpeg_is_downscaled_during_decoding(size_px, width):
    message = make_compressed_image(np.zeros(size_px[::-1], np.uint8))
    rgb, original_size_px = ImageDecoder(640 * 480).decode_image(message)
    assert (rgb.shape[1], original_size_px) == (width, size_px)
