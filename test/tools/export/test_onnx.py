import numpy as np
import onnx
import pytest
from support.model_files import save_onnx, save_small_onnx
from support.portability import assert_portable

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.inference.artifacts import ArtifactCache
from dinodepth_ros.inference.backends.cpu_backend import CpuBackend
from dinodepth_ros.inference.validation import validate_backend
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.tools.cli.main import main
from dinodepth_ros.tools.export.exporter import export_artifacts

SIZE_PX = (64, 48)
MINIMAL_YAML = "output: depth\ninput_range: 1\n"


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        ((1, 3, 48, 64), MINIMAL_YAML, lambda rgb: rgb / 255),
        (
            ("n", 3, "h", "w"),
            MINIMAL_YAML + "mean: [0.5, 0.4, 0.3]\nstd: 0.25\nsize: 64x48",
            lambda rgb: (rgb / 255 - [0.5, 0.4, 0.3]) / 0.25,
        ),
        (
            (1, 48, 64, 3),
            "\ufeff# me\r\noutput: Meters\r\ninput_range: 255\r\nchannels: BGR\r\nmean: [9, 8, 7]",
            lambda rgb: rgb[..., ::-1] - [9, 8, 7],
        ),
    ],
)
def test_input_is_preprocessed_as_described(tmp_path, shape, text, expected):
    model = open_model(str(save_small_onnx(tmp_path, text, shape)))
    assert model.spec.compute_input_size((1920, 1080)) == SIZE_PX
    assert_portable(model, SIZE_PX)
    image = np.random.default_rng(0).integers(256, size=(1, 48, 64, 3), dtype=np.uint8)
    actual = CpuBackend(ArtifactCache(model, SIZE_PX), "fp32").run({"image": image})["prediction"]
    assert actual.squeeze() == pytest.approx(expected(image[0]) @ [1, 2, 4], abs=1e-3)


def test_onnx_model_processes_a_bag(tmp_path, drive_messages, write_bag, capsys):
    source, model = write_bag(drive_messages), save_small_onnx(tmp_path)
    assert main(["run", str(source), str(tmp_path / "out"), "--set", f"model={model}"]) == 0
    assert "24 frames" in capsys.readouterr().out


def test_uint8_input_requires_input_range_255(tmp_path):
    nodes = [("Cast", "image", "x", {"to": 1}), ("Conv", "x w", "y", {})]
    graph = onnx.load(path := save_onnx(tmp_path / "net.onnx", nodes, {"w": np.ones((1, 3, 1, 1))}))
    graph.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    onnx.save(graph, path)
    (tmp_path / "net.yaml").write_text(MINIMAL_YAML)
    with pytest.raises(DinoDepthError, match="the input is uint8"):
        open_model(str(path))
    (tmp_path / "net.yaml").write_text("output: depth\ninput_range: 255")
    assert_portable(open_model(str(path)), SIZE_PX)


def test_only_overflowing_nodes_stay_in_fp32(tmp_path):
    nodes = [
        ("Conv", "image mix", "mixed", {}),
        ("Relu", "mixed", "a", {}),
        ("Conv", "a one", "b", {}),
        ("Conv", "b up", "large", {}),
        ("Conv", "large down", "y", {}),
    ]
    weights = {"one": 1, "up": 5000, "down": 0.01}
    weights = {name: np.full((1, 1, 1, 1), value) for name, value in weights.items()}
    save_onnx(tmp_path / "net.onnx", nodes, weights | {"mix": np.full((1, 3, 1, 1), 30)})
    (tmp_path / "net.yaml").write_text(MINIMAL_YAML)
    export_artifacts(model := open_model(str(tmp_path / "net.onnx")), SIZE_PX, "fp16")
    cache = ArtifactCache(model, SIZE_PX)
    graph = onnx.load(cache.get_or_export_graph("fp16")).graph
    outputs = [node.output[0] for node in graph.node if node.op_type in ("Conv", "Relu")]
    assert [name.endswith("/half") for name in outputs] == [True] * 3 + [False] * 2
    assert validate_backend(CpuBackend(cache, "fp16"), cache.load_reference(), "fp16") < 0.01


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must set output and input_range"),
        ("output: [", "net.yaml: while parsing"),
        ("output: far\ninput_range: 1", "output must be one of disparity"),
        (MINIMAL_YAML + "maen: 0.5", "maen is not one of"),
        (MINIMAL_YAML + "mean: [123, 117, 104]", "within the input_range of 1"),
        (MINIMAL_YAML + "mean: [1, 1]", "one number, or three"),
        ("output: depth\ninput_range: 255\nmean: 0.5\nstd: 0.2", "input_range must be 1"),
        (MINIMAL_YAML + "size: 48x64", "the graph takes 64x48"),
        (MINIMAL_YAML + "output_name: z", "output_name must be one of y"),
    ],
)
def test_invalid_description_is_rejected(tmp_path, text, message):
    with pytest.raises(DinoDepthError, match=message):
        open_model(str(save_small_onnx(tmp_path, text)))


def test_truncated_non_depth_or_undescribed_graph_is_rejected(tmp_path):
    path = save_small_onnx(tmp_path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DinoDepthError, match="truncated"):
        open_model(str(path))
    save_onnx(path, [("Relu", "image", "y", {})], {})
    with pytest.raises(DinoDepthError, match=r"outputs shape \(1, 3, 48, 64\), not one depth map"):
        export_artifacts(open_model(str(path)), SIZE_PX, None)
    nodes = [("Conv", "image w", "x", {}), ("Transpose", "x", "y", {})]
    save_onnx(path, nodes, {"w": np.ones((1, 3, 1, 1))})
    with pytest.raises(DinoDepthError, match="not its input's aspect ratio"):
        export_artifacts(open_model(str(path)), SIZE_PX, None)
    path.with_suffix(".yaml").unlink()
    with pytest.raises(DinoDepthError, match=r"needs a description in net\.yaml"):
        open_model(str(path))
