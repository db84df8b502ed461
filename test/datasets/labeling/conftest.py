import pytest

from dinodepth_ros.datasets.labeled_directory import read_labeled_images
from dinodepth_ros.tools.cli.main import main


@pytest.fixture
def run_label(tmp_path):
    """Run `dinodepth label ... OUT`, and return the labeled images."""

    def run_command(*arguments):
        output_directory = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        assert main(["label", *map(str, arguments), str(output_directory)]) == 0
        assert (output_directory / "preview.jpg").stat().st_size > 1000
        return read_labeled_images(output_directory)

    return run_command


@pytest.fixture
def get_label_error(tmp_path, capsys):
    """Assert that `dinodepth label` fails and creates no files, and return its error message."""

    def run_command(*arguments):
        before = set(tmp_path.iterdir())
        capsys.readouterr()
        assert main(["label", *map(str, arguments), str(tmp_path / "failed")]) == 1
        assert set(tmp_path.iterdir()) == before
        return capsys.readouterr().err.splitlines()[-1]

    return run_command
