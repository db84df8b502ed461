import re
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings, parse_settings

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "mount", ["1 0 .5 0 0.1 0", "[1, 0, 0.5, 0, 0.1, 0]", [1, 0, 0.5, 0, 0.1, 0]]
)
def test_strings_and_ros_values_parse_identically(mount):
    settings = parse_settings(
        {"mount": mount, "max_range": 10, "publish_tf": "True", "image_topics": "/a"}
    )
    assert settings.parse_extrinsics()[:3, 3].tolist() == [1, 0, 0.5]
    assert settings.parse_extrinsics()[:3, 2] == pytest.approx([0.995, 0, -0.1], abs=1e-3)
    assert (settings.max_range, settings.publish_tf, settings.image_topics) == (10, True, ("/a",))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("range", "1", "no setting 'range'"),
        ("backend", "gpu", "one of auto"),
        ("max_range", "far", "not a valid float"),
        ("max_range", "nan", "use 0.1 to"),
        ("min_range", "90", "less than max_range"),
        ("mount", "1 2 3", "six numbers"),
        ("mount", "0 0 0 0 15 0", "radians"),
        ("image_topics", ["/a", "/b"], "a namespace of its own"),
        ("image_topics", ["/a/left", "/a/right"], "a namespace of its own"),
        ("image_topics", [f"/c{i}/image" for i in range(9)], "use 1 to 8"),
        ("mask_files", ["a.png", "b.png"], "2 mask_files for 1 image_topics"),
    ],
)
def test_invalid_value_error_names_cause(name, value, message):
    with pytest.raises(DinoDepthError, match=message):
        parse_settings({name: value})


def test_config_file_and_docs_list_every_default():
    names = [item.name for item in fields(Settings)]
    shipped = yaml.safe_load((ROOT / "config/dinodepth.yaml").read_text())["/**"]["ros__parameters"]
    interface = (ROOT / "docs/interface.md").read_text()
    section = interface.partition("## Settings")[2].partition("\n## ")[0]
    documented = dict(re.findall(r"^\| `(\w+)` \| `?([^`|]*)`? ?\|", section, re.MULTILINE))
    for values in (shipped, documented):
        assert list(values) == names
        assert parse_settings(values) == Settings()
