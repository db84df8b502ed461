"""The model aliases, against a mock hub that serves checkpoints in the published formats."""

import hashlib
import json
import threading
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors.torch import save
from support.model_files import (
    create_dinov3_model,
    perturb_parameters,
    rename_checkpoint_keys,
    run_cli,
    save_transformers_model,
)
from support.portability import assert_portable

from dinodepth_ros.models.architectures.depth_networks import SdtHyperparameters
from dinodepth_ros.models.architectures.sdt_head import SdtHead
from dinodepth_ros.models.artifact_paths import get_hyperparameters_path
from dinodepth_ros.models.cache import get_or_create_file
from dinodepth_ros.models.registry import open_model

HEAD_FILE = "blanchon/dinodepth-model/sdt-vits16.safetensors"
BACKBONE_FILE = "timm/vit_small_patch16_dinov3.lvd1689m/model.safetensors"
GATED_REPOSITORY = "facebook/dinov3-vits16-pretrain-lvd1689m"


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        parts = self.path.partition("?")[0].strip("/").split("/")
        repository, content = "/".join(parts[:2]), b""
        headers = {"X-Repo-Commit": "1" * 40}
        if data := self.server.files.get(f"{repository}/{parts[-1]}"):
            status, content, headers["ETag"] = 200, data, hashlib.sha256(data).hexdigest()
        elif repository == GATED_REPOSITORY:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif any(name.startswith(repository) for name in self.server.files):
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.files = {
            HEAD_FILE: save(rename_checkpoint_keys(perturb_parameters(SdtHead(128, 32)), "nested"))
        }
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_dinodepth_is_scored_and_then_uses_the_cached_hyperparameters(
    hub, tmp_path, drive_messages, write_bag
):
    hub.files[BACKBONE_FILE] = save(create_dinov3_model(blocks=12)[1])
    arguments = (
        "run",
        write_bag(drive_messages[:30]),
        tmp_path / "out",
        "--set",
        "model=dinodepth-small",
    )
    status, output = run_cli(*arguments)
    assert status == 1
    assert "sdt-vits16.safetensors is rejected" in output.splitlines()[-1]  # its weights are random

    model = open_model("dinodepth-small")
    (result_path := get_hyperparameters_path(model, model.source)).unlink()
    accepted_result = json.dumps(
        {"details": asdict(SdtHyperparameters(8, activation="none")), "score": 0.3}
    )
    get_or_create_file(result_path, lambda path: path.write_text(accepted_result))
    assert_portable(model, (512, 384))
    hub.files.clear()
    status, output = run_cli(*arguments)
    assert status == 0
    assert "4 frames" in output


@pytest.mark.slow
def test_depth_anything_exports_by_alias(hub, tmp_path):
    save_transformers_model("metric", tmp_path / "saved")
    for file in (tmp_path / "saved").iterdir():
        name = f"depth-anything/Depth-Anything-V2-Metric-Indoor-Small-hf/{file.name}"
        hub.files[name] = file.read_bytes()
    alias = "depth-anything-v2-metric-indoor-small"
    assert run_cli("export", alias, tmp_path / "out", "--size", "640x480")[0] == 0
    spec = open_model(str(tmp_path / "out")).spec
    assert (spec.output, spec.max_m) == ("metres", 20)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "dinodepth-small",
            f"it is gated. Accept its license at https://huggingface.co/{GATED_REPOSITORY}",
        ),
        ("nobody/nothing", "has no such model"),
        ("dinodepth-smol", "it is not lite, dinodepth-{small,large}"),
    ],
)
def test_unavailable_model_fails_with_one_message(hub, tmp_path, name, message):
    status, output = run_cli("export", name, tmp_path / "out")
    assert status == 1
    assert message in output.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_unreachable_hub_fails_with_one_message(hub, tmp_path):
    hub.shutdown()
    hub.server_close()
    status, output = run_cli("export", "dinodepth-small", tmp_path / "out")
    assert status == 1
    assert "hub is unreachable" in output.splitlines()[-1]
    assert len(output.splitlines()) <= 2
