import pickle
import shutil

import cv2
import numpy as np
import pytest

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.labeled_directory import read_labeled_images, write_labeled_images
from dinodepth_ros.datasets.samples import LabeledImage
from dinodepth_ros.geometry.camera_model import CameraModel

CAMERA_MODEL = CameraModel((64, 48), (50.5, 51), (31.25, 24))
RED_IMAGE = np.full((48, 64, 3), (200, 30, 30), np.uint8)


def create_sample(near_m=1, far_m=9, ground_plane=None):
    depth_m = np.geomspace(near_m, far_m, 24 * 32, dtype=np.float32).reshape(24, 32)
    depth_m[5, :4] = 0, np.inf, np.nan, -np.inf
    return LabeledImage(RED_IMAGE, depth_m, CAMERA_MODEL, ground_plane)


@pytest.fixture
def directory(tmp_path):
    samples = [create_sample(), create_sample(ground_plane=np.array([0, 0.8, 0.1]))]
    write_labeled_images(tmp_path / "stills", samples, "test")
    return tmp_path / "stills"


def test_dataset_round_trips_through_disk_and_pickle(directory):
    first, second = pickle.loads(pickle.dumps(read_labeled_images(directory)))
    assert (first.camera_model, first.ground_plane) == (CAMERA_MODEL, None)
    assert second.ground_plane == pytest.approx([0, 0.8, 0.1])
    assert np.abs(first.image.astype(int) - RED_IMAGE).max() < 3
    assert first.depth_m[5, :4].tolist() == [0, np.inf, 0, 0]
    reversed_samples = read_labeled_images(directory)[::-1]
    assert [sample.ground_plane is None for sample in reversed_samples] == [False, True]
    assert cv2.imread(str(directory / "000000.png"), cv2.IMREAD_UNCHANGED)[0, 0] == 256


@pytest.mark.parametrize(
    ("near_m", "far_m", "max_error", "min_valid_fraction"),
    [
        (0.02, 0.05, 0.003, 0.99),
        (0.2, 3, 0.003, 0.99),
        (0.2, 200, 0.011, 0.99),
        (1, 900, 0.003, 0.7),
    ],
)
def test_depth_quantization_error(tmp_path, near_m, far_m, max_error, min_valid_fraction):
    write_labeled_images(tmp_path / "out", [original := create_sample(near_m, far_m)], "test")
    depth_m = read_labeled_images(tmp_path / "out")[0].depth_m[6:]
    is_valid = depth_m > 0
    assert is_valid.mean() > min_valid_fraction
    assert np.abs(depth_m[is_valid] / original.depth_m[6:][is_valid] - 1).max() < max_error


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("id,fx,fy,cx,cy\n000001,50.5,51,31.25,24\n", "utf-8"),
        ('"ID", "fx", fy ,cx,cy,note\r\n\r\n 1 ,50.5,51,31.25,24,"a, b"\r\n,,,,,\r\n', "utf-8-sig"),
        ("sep=;\rcy;id;fx;fy;cx;Küche\r24;1;50,5;5,1E+01;31,25;é", "utf-8"),
        ("id\tfx\tfy\tcx\tcy\r\n1\t50.5\t51\t31.25\t24\r\n", "utf-8-sig"),
    ],
)
def test_version_1_table_accepts_spreadsheet_dialects(directory, text, encoding):
    expected = read_labeled_images(directory)[1]
    (directory / "stills.json").unlink()
    (directory / "cameras.csv").write_bytes(text.encode(encoding))
    (actual,) = read_labeled_images(directory)
    assert actual.camera_model == CAMERA_MODEL
    assert (actual.depth_m == expected.depth_m).all()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_table_is_rejected(directory, encoding):
    (directory / "cameras.csv").write_text("id,fx,fy,cx,cy,Küche\n1,50,50,31,24\n", encoding)
    with pytest.raises(DinoDepthError, match=r"cameras\.csv is not UTF-8 text: save it as UTF-8"):
        read_labeled_images(directory)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("000001.png", None, "line 3: 000001.png is missing"),
        ("cameras.csv", None, "cannot read"),
        ("cameras.csv", "", "must begin with the header id,fx,fy,cx,cy"),
        ("cameras.csv", "id,fx,fy,cx,cy\n", "lists no images"),
        ("cameras.csv", "id,fx,fy,cx,cy\n0,50,50,31\n", "line 2 lacks cy"),
        ("cameras.csv", "id,fx,fy,cx,cy\n0,50,5,50,5,31,24\n", "more cells"),
        ("cameras.csv", "id,fx,fy,cx,cy\n0,0,50,31,24\n", "fx is '0', not a positive"),
        ("cameras.csv", "id,fx,fy,cx,cy\n0,50,50,nan,24\n", "cx is 'nan'"),
        ("stills.json", '{"format_version": 3}', "update it"),
        ("stills.json", "[", "not JSON"),
    ],
)
def test_invalid_directory_fails_before_images_are_decoded(directory, name, text, message):
    (directory / name).unlink() if text is None else (directory / name).write_text(text)
    with pytest.raises(DinoDepthError, match=message):
        read_labeled_images(directory)


def test_corrupt_image_fails_on_access(directory):
    shutil.copy(directory / "000000.jpg", directory / "000000.png")
    (directory / "000001.jpg").write_bytes(b"")
    dataset = read_labeled_images(directory)
    for index, message in enumerate(["0.png is not a 16-bit", "1.jpg is not a readable"]):
        with pytest.raises(DinoDepthError, match=message):
            dataset[index]
