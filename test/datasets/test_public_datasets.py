"""The public dataset readers, on minimal files in each layout."""

import io
import pickle
import shutil
import sys

import cv2
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.types import Frame
from dinodepth_ros.datasets.bags.discovery import find_bags
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.bags.topic_selection import select_topics
from dinodepth_ros.datasets.public.loader import open_public_dataset
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.inputs import InputDecoder
from dinodepth_ros.ros.decoding.poses import decode_odometry, decode_transforms
from dinodepth_ros.ros.decoding.stamps import get_header_stamp_ns

RED = (200, 20, 10)
DAY = "2011_09_26"
TRAIN, VAL = f"{DAY}_drive_0001_sync", f"{DAY}_drive_0002_sync"


def create_red_image(height, width):
    return np.full((height, width, 3), RED, np.uint8)


def write_file(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        file.write_text(content)
    else:
        assert cv2.imwrite(str(file), content[..., ::-1] if content.ndim == 3 else content)


def read_center_depths(path, split):
    """Check each sample's shape, color and dtype, and return the depths at the centers."""
    samples = list(pickle.loads(pickle.dumps(open_public_dataset(path, split))))
    for sample in samples:
        assert sample.image.shape == (*sample.camera_model.size_px[::-1], 3)
        assert np.abs(sample.image[5, 5] - np.array(RED)).max() < 4
        assert sample.depth_m.dtype == np.float32
    return [s.depth_m[tuple(np.array(s.depth_m.shape) // 2)].item() for s in samples]


def read_splits(path):
    return read_center_depths(path, "train"), read_center_depths(path, "test")


def test_unknown_layouts_are_not_public_datasets(tmp_path):
    write_file(tmp_path / "notes.txt", "a drive")
    write_file(tmp_path / "bag" / "metadata.yaml", "")
    assert open_public_dataset(tmp_path, "train") is None
    write_file(tmp_path / "bag" / "odometry.parquet", "")
    for name in ("notes.txt", "bag", "absent"):
        assert open_public_dataset(tmp_path / name, "train") is None


def test_nyu_mat_file(tmp_path, caplog, monkeypatch):
    file = tmp_path / "nyu_depth_v2_labeled.mat"
    depth_m = np.ones((3, 480, 640), "f4") * np.array([1, 2, 3], "f4")[:, None, None]
    depth_m[:, 100, 500] = 7
    with h5py.File(file, "w", userblock_size=512) as content:  # as MATLAB 7.3 does
        content["images"], content["depths"] = (
            [create_red_image(480, 640).T] * 3,
            depth_m.transpose(0, 2, 1),
        )
    assert read_center_depths(file, "test") == [1, 2, 3]
    assert "no splits.mat" in caplog.text
    savemat(tmp_path / "splits.mat", {"trainNdxs": [[1], [3]], "testNdxs": [[2]]})
    assert read_center_depths(tmp_path, "train") == [1, 3]
    assert read_center_depths(file, "test") == [2]
    samples = open_public_dataset(file, "train")
    assert len(pickle.dumps(samples)) < 1000
    assert (samples[-1].depth_m[100, 500], samples[1:][0].depth_m[20, 20]) == (7, 0)
    savemat(tmp_path / "splits.mat", {"trainNdxs": [[4]]})
    with pytest.raises(DinoDepthError, match="beyond the 3"):
        open_public_dataset(file, "train")
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(DinoDepthError, match=r"cannot read .*labeled\.mat"):
        open_public_dataset(file, "train")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(DinoDepthError, match=r"cannot import h5py .*'\.\[train\]'"):
        open_public_dataset(file, "train")
    monkeypatch.delitem(sys.modules, "h5py")
    (tmp_path / "h5py.py").write_text("raise ImportError('requires NumPy 2')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DinoDepthError, match=r"cannot import h5py \(requires NumPy 2\)"):
        open_public_dataset(file, "train")


def test_nyu_fastdepth_layout(tmp_path):
    for name, meters in (("train/office_0003", 1), ("val/official", 2)):
        write_file(tmp_path / "nyudepthv2" / name / "._00001.h5", "macOS")
        with h5py.File(tmp_path / "nyudepthv2" / name / "00001.h5", "w") as content:
            content["rgb"] = create_red_image(480, 640).transpose(2, 0, 1)
            content["depth"] = np.full((480, 640), meters, "f4")
    assert read_center_depths(tmp_path, "train") == [1]
    assert read_center_depths(tmp_path / "nyudepthv2", "test") == [2]
    assert read_center_depths(tmp_path / "nyudepthv2" / "val", "train") == [2]
    shutil.rmtree(tmp_path / "nyudepthv2" / "train")
    with pytest.raises(DinoDepthError, match="no labeled images of the train split"):
        open_public_dataset(tmp_path, "train")


def test_nyu_bts_layout(tmp_path):
    for meters, name in enumerate(("sync", "official_splits/train", "official_splits/test"), 1):
        write_file(tmp_path / name / "office" / "rgb_00008.jpg", create_red_image(480, 640))
        depth_mm = np.full((480, 640), 1000 * meters, "u2")
        write_file(tmp_path / name / "office" / "sync_depth_00008.png", depth_mm)
    assert read_splits(tmp_path) == ([1], [3])
    assert read_center_depths(tmp_path / "official_splits", "train") == [2]


def write_kitti(root, raw="", calibration="", annotated=""):
    """The arguments are the subdirectories of the archives. The car drives north at 11 m/s."""
    texts = {
        "cam_to_cam": "R_rect_00: 1 0 0 0 1 0 0 0 1\nS_rect_02: 1.2e+02 40\nS_rect_03: 120 40\n"
        "P_rect_02: 100 0 60 6 0 100 20 0 0 0 1 0\nP_rect_03: 100 0 60 -48 0 100 20 0 0 0 1 0",
        "velo_to_cam": "R: 0 -1 0 0 0 -1 1 0 0\nT: 0 0 -0.25",
        "imu_to_velo": "R: 1 0 0 0 1 0 0 0 1\nT: -0.75 0 -0.8",
    }
    for name, text in texts.items():
        file = root / calibration / DAY / f"calib_{name}.txt"
        write_file(file, f"calib_time: 09-Jan-2012 13:57:47\n{text}\n".replace("\n", "\r\n"))
    for name, split, meters in ((TRAIN, "train", 10), (VAL, "val", 20)):
        drive = root / raw / DAY / name
        for sensor, fraction in (("image_02", "00000001"), ("oxts", "04000000")):
            stamps = "".join(f"2011-09-26 13:04:32.{i}{fraction}\n" for i in range(3))
            write_file(drive / sensor / "timestamps.txt", stamps)
        for i in range(3):
            packet = [49 + i * 1e-5, 8.4, 110, 0, 0, np.pi / 2, 11, 0, 11, *[0] * 21]
            write_file(drive / "oxts/data" / f"{i:010}.txt", " ".join(map(str, packet)))
            for camera in ("image_02", "image_03"):
                write_file(drive / camera / "data" / f"{i:010}.png", create_red_image(40, 120))
        for i, camera in enumerate(("image_02", "image_03")):
            codes = np.full((40, 120), 256 * (meters + i), "u2")
            codes[0, :2] = 0, 256 * 70
            ground_truth = root / annotated / split / name / "proj_depth/groundtruth" / camera
            write_file(ground_truth / "0000000001.png", codes)
    return root / raw / DAY / TRAIN


@pytest.mark.parametrize(
    "directories", [("", "", ""), ("raw", f"{DAY}_calib", "data_depth_annotated")]
)
def test_kitti_splits_in_any_directory_layout(tmp_path, directories):
    drive = write_kitti(root := tmp_path / "a" / "b" / "c" / "kitti", *directories)
    for path in (root, drive.parent, root / directories[2]):
        assert read_splits(path) == ([10, 11], [20, 21])
    assert open_public_dataset(root, "train")[0].depth_m[0, :2].tolist() == [0, 70]
    assert open_public_dataset(drive, "train") is None
    assert [path.name for path in find_bags(root)] == [TRAIN, VAL]


def test_kitti_selection_and_lists(tmp_path, caplog):
    write_kitti(root := tmp_path / "a" / "b" / "c" / "d" / "kitti")
    selection = root / "depth_selection" / "val_selection_cropped"
    name = f"{VAL}_{{}}_0000000005_image_03"
    write_file(selection / "image" / f"{name.format('image')}.png", create_red_image(32, 96))
    write_file(selection / "intrinsics" / f"{name.format('image')}.txt", "90 0 48 0 91 12 0 0 1 \n")
    depth = selection / "groundtruth_depth" / f"{name.format('groundtruth_depth')}.png"
    write_file(depth, np.full((32, 96), 256 * 5, "u2"))
    assert read_splits(root) == ([10, 11], [5])
    assert open_public_dataset(selection, "train")[0].camera_model.center_px == (48, 12)
    lines = f"{DAY}/{VAL} 1 r", f"{DAY}/{TRAIN}/image_02/data/0000000001.png x 721", f"{VAL} 0 l"
    write_file(root / "eigen.txt", "\n".join(lines))
    assert read_center_depths(root / "eigen.txt", "test") == [21, 10]
    assert "1 of the 3 frames" in caplog.text
    shutil.rmtree(root / DAY)
    with pytest.raises(DinoDepthError, match="annotated depth but no images"):
        open_public_dataset(root, "train")


def test_kitti_drive_opens_as_a_bag(tmp_path):
    with BagReader(drive := write_kitti(tmp_path / "a" / "b" / "c")) as bag:
        decoder = InputDecoder(select_topics(bag, Settings(), explicit_settings=()))
        arrivals = bag.read_timestamped_messages(decoder.topic_decoders)
        events = [event for arrival in arrivals for event in decoder.decode_message(*arrival)]
        ((_, static),) = bag.read_messages(["/tf_static"])
        ((_, ground_truth),) = bag.read_messages(["/truth/camera/depth/compressedDepth"])
        poses = [decode_odometry(m, 0).world_from_child for _, m in bag.read_messages(["/odom"])]
        assert bag.get_message_count("/camera_right/image_raw/compressed") == 3
    frames = [event for event in events if isinstance(event, Frame)]
    assert [frame.camera_model.focal_px for frame in frames] == [(100, 100)] * 3
    assert frames[1].stamp_ns == get_header_stamp_ns(ground_truth.header) == 1317042272_100000001
    assert np.array_equal(decode_depth(ground_truth)[0, :3], [np.nan, np.nan, 10], equal_nan=True)
    left, right = (item.parent_from_child for item in decode_transforms(static))
    assert left[:3, 2:] == pytest.approx(np.array([[1, 1], [0, 0.06], [0, 0.8]]))
    assert (np.linalg.inv(left) @ right)[:3, 3] == pytest.approx([0.54, 0, 0])
    assert (np.linalg.inv(poses[0]) @ poses[2])[:3, 3] == pytest.approx([2.226, 0, 0], abs=1e-3)
    for deleted, cause in (
        ("calib_velo_to_cam.txt", f"{DAY}_calib.zip"),
        (f"{TRAIN}/image_02/timestamps.txt", "date and time"),
    ):
        (drive.parent / deleted).unlink()
        with pytest.raises(DinoDepthError, match=cause):
            BagReader(drive)


def encode_cell(pixels, suffix):
    if suffix == ".npy":
        np.save(buffer := io.BytesIO(), pixels)
        return buffer.getvalue()
    return {"bytes": cv2.imencode(suffix, pixels)[1].tobytes(), "path": None}


def write_shard(file, depth_cells, **columns):
    file.parent.mkdir(parents=True, exist_ok=True)
    images = [encode_cell(create_red_image(12, 16)[..., ::-1].copy(), ".png")] * len(depth_cells)
    table = pa.table({"image": images, "depth": depth_cells, **columns})
    pq.write_table(table, file, row_group_size=2)


def test_hub_shards(tmp_path, caplog):
    ones = np.ones((12, 16), "f4")
    tiff_cells = [encode_cell(ones * depth_m, ".tiff") for depth_m in (1, 2, 3)]
    write_shard(tmp_path / "a/train-00000-of-00001.parquet", tiff_cells)
    write_shard(tmp_path / "b/train/0000.parquet", [encode_cell(ones.astype("f2") * 4, ".npy")])
    write_shard(tmp_path / "c/train.parquet", [encode_cell(ones.astype("u2") * 5000, ".png")])
    assert read_center_depths(tmp_path, "test") == [1, 2, 3, 4, 5]
    assert "assuming millimeters" in caplog.text
    assert "no intrinsics" in caplog.text
    matrix = [[20, 0, 8], [0, 21, 6], [0, 0, 1]]
    write_shard(
        tmp_path / "a/validation-0.parquet", [(ones * np.nan).tolist()], intrinsics=[matrix]
    )
    assert read_splits(tmp_path) == ([1, 2, 3, 4, 5], [0])
    assert open_public_dataset(tmp_path, "test")[0].camera_model.focal_px == (20, 21)


def test_unsupported_hub_format_is_rejected(tmp_path):
    def assert_rejected(cause):
        with pytest.raises(DinoDepthError, match=cause):
            open_public_dataset(directory, "train")

    directory = tmp_path / "blanchon" / "dinodepth-dataset"
    assert_rejected("hf download blanchon/dinodepth-dataset")
    write_file(directory / "0000.tar", "")
    assert_rejected("no .parquet files")
    write_file(file := directory / "train.parquet", "version https://git-lfs.github.com/spec/v1")
    assert_rejected("cannot read .*train.parquet")
    pq.write_table(pa.table({"image": [b""], "disparity": [b""]}), file)
    assert_rejected("but has image, disparity")
    write_shard(file, [encode_cell(np.ones((12, 16), "u1"), ".png")])
    assert_rejected("its depth is uint8")
