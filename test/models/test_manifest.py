import json
import shutil

import pytest

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.tools.export.template import matches_template


@pytest.fixture
def open_with_version(lite, tmp_path):
    def open_copy(version):
        shutil.copy(lite.source.head_path, tmp_path)
        content = json.loads(lite.source.head_path.with_name("model.json").read_text())
        (tmp_path / "model.json").write_text(json.dumps(content | {"format_version": version}))
        return open_model(str(tmp_path))

    return open_copy


@pytest.mark.parametrize("version", [2, 3, 4])
def test_supported_format_version_opens(open_with_version, version):
    assert matches_template(open_with_version(version).source)


@pytest.mark.parametrize(("version", "fix"), [(1, "train the model again"), (5, "upgrade")])
def test_unsupported_format_version_is_rejected(open_with_version, version, fix):
    with pytest.raises(DinoDepthError, match=f"format version {version} .* reads 2 to 4: {fix}"):
        open_with_version(version)
