"""Relative depth images from image files and videos."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import cv2
from tqdm import tqdm

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import create_output
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.image_files import IMAGE_SUFFIXES, read_rgb_image, write_image
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.tools.predict.colorizers import create_colorizer


def predict_images(
    session: InferenceSession, source: Path, target: Path, settings: Settings
) -> int:
    """Return how many images were written."""
    if not source.exists():
        raise DinoDepthError(f"{source} does not exist")
    if _is_image_file(target) and not _is_image_file(source):
        raise DinoDepthError(f"{source} is not one image, so {target} must name a directory")
    if _is_image_file(target) and target.suffix.lower() == ".pgm":
        raise DinoDepthError(f"{target} could hold only gray: name a .png or .jpg")
    image_count, colorize = 0, create_colorizer(session, settings)
    with create_output(target) as temporary_path:
        for name, rgb in tqdm(
            _read_images(source), unit="image", leave=False, delay=1, disable=None
        ):
            path = temporary_path if _is_image_file(target) else temporary_path / f"{name}.png"
            path.parent.mkdir(exist_ok=True)
            write_image(path, colorize(rgb))
            image_count += 1
        if not image_count:
            raise DinoDepthError(f"{source} holds no images ({' '.join(IMAGE_SUFFIXES)}) or video")
    return image_count


def _is_image_file(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()


def _read_images(source: Path) -> Iterator[tuple[str, Array]]:
    """Yield (name, RGB image)."""
    if source.is_dir():
        files = sorted(
            f for f in source.iterdir() if _is_image_file(f) and not f.name.startswith(".")
        )
        stems = Counter(file.stem for file in files)
        for file in files:
            yield file.stem if stems[file.stem] == 1 else file.name, read_rgb_image(file)
    elif _is_image_file(source):
        yield source.stem, read_rgb_image(source)
    else:
        video = cv2.VideoCapture(str(source))
        for index in count():
            ok, bgr = video.read()
            if not ok:
                return
            yield f"{index:06d}", cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
