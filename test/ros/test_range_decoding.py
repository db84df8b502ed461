from types import SimpleNamespace

import numpy as np
import pytest

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.ros.decoding.ranges import MAX_POINTS, decode_range_scan

HEADER = SimpleNamespace(frame_id="/laser")


def decode_fields(**fields):
    return decode_range_scan(SimpleNamespace(header=HEADER, **fields), 0)


def make_cloud_fields(points, dtype="<f4", row_count=1, padding=0):
    size = np.dtype(dtype).itemsize
    records = np.column_stack([np.ones(len(points)), points[:, ::-1]]).astype(dtype)
    data = np.pad(records.reshape(row_count, -1).view(np.uint8), ((0, 0), (0, padding)))
    fields = [
        SimpleNamespace(name=name, offset=size * index, datatype=7 if size == 4 else 8)
        for index, name in enumerate(("intensity", "z", "y", "x"))
    ]
    layout = {
        "height": row_count,
        "width": len(points) // row_count,
        "is_bigendian": dtype[0] == ">",
    }
    steps = {"point_step": 4 * size, "row_step": data.shape[1]}
    return {"fields": fields, "data": data.ravel(), **layout, **steps}


def test_laser_scan_discards_invalid_ranges():
    ranges = [2, np.inf, np.nan, 0, -np.inf, 10, 0.05, 3]
    increments = {"angle_increment": np.pi / 14, "time_increment": 0.01}
    scan = decode_fields(ranges=ranges, angle_min=0, range_min=0.1, range_max=10, **increments)
    assert scan.sensor_frame == "laser"
    assert scan.points_m == pytest.approx(np.array([[2, 0, 0], [0, 3, 0]]))
    assert scan.delay_s == pytest.approx([0, 0.07])


def test_dense_scan_is_subsampled_over_full_sweep():
    angles = {"angle_min": 0, "angle_increment": np.pi / 40_000, "time_increment": 0}
    points_m = decode_fields(ranges=np.ones(40_001), range_min=0.1, range_max=10, **angles).points_m
    assert len(points_m) == MAX_POINTS
    assert points_m[[0, -1], 0] == pytest.approx([1, -1])


@pytest.mark.parametrize(
    "layout", [{}, {"dtype": ">f4"}, {"dtype": "<f8"}, {"row_count": 3, "padding": 5}]
)
def test_cloud_is_decoded_in_any_layout(layout):
    points = np.random.default_rng(0).normal(0, 5, (12, 3))
    points[3], points[7] = np.nan, 0  # both mean no return
    assert decode_fields(**make_cloud_fields(points, **layout)).points_m == pytest.approx(
        np.delete(points, [3, 7], 0)
    )


def test_cloud_subsampling_covers_all_rings():
    rings = np.column_stack([np.ones((16 * MAX_POINTS, 2)), np.arange(16 * MAX_POINTS) % 16])
    points_m = decode_fields(**make_cloud_fields(rings)).points_m
    assert len(points_m) == MAX_POINTS
    assert len(set(points_m[:, 2])) == 16


def test_malformed_cloud_error_names_cause():
    valid = make_cloud_fields(np.ones((4, 3)))
    with pytest.raises(BadMessageError, match="less data"):
        decode_fields(**valid | {"width": 5})
    with pytest.raises(BadMessageError, match="x, y and z"):
        decode_fields(**valid | {"fields": valid["fields"][:2]})


def test_range_message_spans_its_cone_unless_out_of_range():
    limits = {"field_of_view": 0.4, "min_range": 0.1, "max_range": 4}
    scan = decode_fields(range=2, **limits)
    assert scan.is_single_beam
    assert np.linalg.norm(scan.points_m, axis=1) == pytest.approx(2)
    assert np.arccos(scan.points_m[:, 0] / 2).max() == pytest.approx(0.2, abs=0.01)
    assert not any(
        len(decode_fields(range=r, **limits).points_m) for r in (4, np.inf, -np.inf, np.nan)
    )
