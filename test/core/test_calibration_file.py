import json

import pytest

from dinodepth_ros.core.calibration import read_calibration
from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.geometry.camera_model import CameraModel

CAMERA_MODEL = CameraModel((640, 480), (500, 501), (320, 240), (-0.1, 1e-05, 0, 0, 0))
K, D = "[500, 0, 320, 0, 501., 240, 0, 0, 1]", "[-0.1, 1e-05, 0, 0, 0]"
SIZE_YAML = "image_width: 640\nimage_height: 480\n"
ROS_YAML = f"{SIZE_YAML}camera_matrix:\n  data: {K}\ndistortion_coefficients:\n  data: {D}\n"
KALIBR_YAML = (
    "cam0: {camera_model: pinhole, distortion_model: radtan, resolution: [640, 480],\n"
    f"  intrinsics: [500, 501, 320, 240], distortion_coeffs: {D}}}\n"
)


def read_camera_model(name, topic="/camera/image_raw"):
    calibration = read_calibration(str(name), topic)
    return calibration.create_camera_model(calibration.size_px, rectified=False)


@pytest.mark.parametrize(
    "content",
    [
        ROS_YAML.encode(),
        ROS_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        ROS_YAML.encode("utf-16"),
        b"%YAML:1.0\n---\n" + ROS_YAML.replace(":\n", ": !!opencv-matrix\n").encode(),
        f"height: 480\nwidth: 640\ndistortion_model: Plumb Bob\nd: {D}\nk: {K}\n---\n".encode(),
        json.dumps(
            {"resolution": [640, 480], "camera_matrix": CAMERA_MODEL.matrix.tolist()}
            | {"dist_coeffs": [CAMERA_MODEL.distortion]}
        ).encode(),
        KALIBR_YAML.encode(),
    ],
)
def test_all_file_formats_give_same_camera_model(tmp_path, content):
    (tmp_path / "camera.yaml").write_bytes(content)
    assert read_camera_model(tmp_path / "camera.yaml") == CAMERA_MODEL
    assert read_camera_model(f"file://{tmp_path}/camera.yaml") == CAMERA_MODEL


EXPECTED_BY_FILE = {  # width, fx, cy, distortion[0], is_fisheye
    "kalibr_camchain_euroc.yaml": (752, 459.68204, 255.55348, 0.0057306, True),
    "opencv_left_intrinsics.yml": (640, 535.91573, 235.57083, -0.2663726, False),
    "ros_equidistant_alphasense.yaml": (720, 347.54814, 271.36806, -0.0396483, True),
    "ros_plumb_bob_narrow.yaml": (640, 1168.68, 252.247, -1.04482, False),
    "ros_plumb_bob_oak.yaml": (1280, 1007.03765, 356.9163, 0.080921, False),
    "ros_plumb_bob_usb_cam.yaml": (640, 438.783367, 243.738352, -0.361976, False),
    "ros_rational_polynomial.yaml": (2880, 1519.73395, 945.6712, -0.08989, False),
    "rtabmap_stereo_right.yaml": (640, 487.60873, 249.44424, 0, False),
}


@pytest.mark.parametrize("name", EXPECTED_BY_FILE)
def test_real_calibration_files_are_parsed(data, name):
    camera = read_camera_model(data / "calibration" / name, "/cam1/image_raw/compressed")
    intrinsics = camera.size_px[0], camera.focal_px[0], camera.center_px[1]
    actual = *intrinsics, camera.distortion[0], camera.is_fisheye
    assert actual == pytest.approx(EXPECTED_BY_FILE[name], rel=1e-4)


def test_camera_info_file_retains_roi(tmp_path):
    roi = "roi: {x_offset: 160, y_offset: 120, width: 320, height: 240}\nbinning_x: 0\n"
    (tmp_path / "info.yaml").write_text(f"width: 640\nheight: 480\nd: {D}\nk: {K}\n{roi}")
    calibration = read_calibration(str(tmp_path / "info.yaml"), "")
    camera = calibration.create_camera_model((320, 240), rectified=False)
    assert (camera.focal_px, camera.center_px) == ((500, 501), (160, 120))


def test_kalibr_camera_is_selected_only_by_suffix_or_topic(tmp_path):
    (file := tmp_path / "chain.yaml").write_text(
        KALIBR_YAML.replace("500", "400") + "cam1" + KALIBR_YAML[4:]
    )
    assert read_camera_model(f"{file}#cam1") == CAMERA_MODEL
    assert read_camera_model(file, "/rig/cam1/image") == CAMERA_MODEL
    for name in (file, f"{file}#cam2"):
        with pytest.raises(DinoDepthError, match=r"add one to the file's name: #cam0 .*#cam1"):
            read_camera_model(name)


NESTED_ALIASES = "a0: &a0 [1, 1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)
)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "lacks image_width"),
        ("a: [", "not a calibration file"),
        ("\x00", "not a calibration file"),
        ("[image]\nwidth", "not a calibration file"),
        (SIZE_YAML, "lacks camera_matrix"),
        (ROS_YAML.replace("501.", "501,5"), "camera_matrix has 10 numbers, not 9"),
        (ROS_YAML.replace("500", "0"), "not calibrated"),
        (ROS_YAML.replace(", 0, 0, 0]", ", 0, 0]"), "set it to equidistant"),
        (KALIBR_YAML.replace("pinhole", "omni"), "'omni' is not supported"),
        (ROS_YAML.replace(K, "!!python/object/apply:os.getpid []"), "has 0 numbers"),
        (NESTED_ALIASES + ROS_YAML.replace(K, "*a60"), "non-numeric values"),
        ("[" * 5000, "not a calibration file"),
        ("#" * 2**21, "over 1 MB"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_invalid_file_error_names_file_and_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "camera.yaml").write_text(content)
    with pytest.raises(DinoDepthError, match=rf"camera\.yaml.*{cause}"):
        read_camera_model(tmp_path / "camera.yaml")
