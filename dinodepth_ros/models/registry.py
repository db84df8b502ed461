"""Resolves the `model` setting to a `Model`."""

import re

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import expand_user_path
from dinodepth_ros.models.hub import fetch_file
from dinodepth_ros.models.importers import (
    TRANSFORMERS_CONFIG_FILE,
    import_onnx_model,
    import_transformers_model,
)
from dinodepth_ros.models.manifest import MANIFEST_FILE, read_model_directory
from dinodepth_ros.models.model import (
    FAST_SUFFIX,
    SHIPPED_MODELS_DIRECTORY,
    BackboneSource,
    Model,
    SdtSource,
)
from dinodepth_ros.models.spec import DISPARITY, ModelSpec

DINODEPTH_REPOSITORY = "blanchon/dinodepth-model"
DINODEPTH_MODELS = {
    "dinodepth-small": (
        BackboneSource("timm/vit_small_patch16_dinov3.lvd1689m", "main", (2, 5, 8, 11)),
        "sdt-vits16.safetensors",
    ),
    "dinodepth-large": (
        BackboneSource("timm/vit_large_patch16_dinov3.lvd1689m", "main", (4, 11, 17, 23)),
        "sdt-vitl16.safetensors",
    ),
}
DEPTH_ANYTHING_REPOSITORIES = {
    f"depth-anything-v2-{variant.lower()}": f"depth-anything/Depth-Anything-V2-{variant}-hf"
    for prefix in ("", "Metric-Indoor-", "Metric-Outdoor-")
    for variant in (f"{prefix}Small", f"{prefix}Base", f"{prefix}Large")
}


def open_model(name: str) -> Model:
    """Open a model by its alias, its path or its hub repository, in that order of precedence."""
    if name == "lite":
        return read_model_directory(name, SHIPPED_MODELS_DIRECTORY / name)
    if name.removesuffix(FAST_SUFFIX) in DINODEPTH_MODELS:
        backbone, head_file = DINODEPTH_MODELS[name.removesuffix(FAST_SUFFIX)]
        head_path = fetch_file(DINODEPTH_REPOSITORY, head_file)
        spec = ModelSpec(DISPARITY, has_maps=False, patch_px=16, patches=768)
        return Model(name, spec, SdtSource(backbone, head_path, name.endswith(FAST_SUFFIX)))
    if name in DEPTH_ANYTHING_REPOSITORIES:
        return import_transformers_model(name, DEPTH_ANYTHING_REPOSITORIES[name])
    path = expand_user_path(name).absolute()
    if (path / MANIFEST_FILE).is_file():
        return read_model_directory(name, path)
    if (path / TRANSFORMERS_CONFIG_FILE).is_file():
        return import_transformers_model(name, path)
    if path.is_file() and path.suffix.lower() == ".onnx":
        return import_onnx_model(name, path)
    if path.exists():
        raise DinoDepthError(
            f"no model {name!r}: {path} is neither an .onnx file nor a directory with "
            f"{MANIFEST_FILE} or {TRANSFORMERS_CONFIG_FILE}"
        )
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and path.suffix.lower() != ".onnx":
        try:
            return import_transformers_model(name, name)
        except DinoDepthError as error:
            raise DinoDepthError(f"there is no directory {path}, and {error}") from None
    raise DinoDepthError(
        f"no model {name!r}: {path} does not exist, and it is not lite, "
        f"dinodepth-{{small,large}}[{FAST_SUFFIX}], "
        "depth-anything-v2-[metric-{indoor,outdoor}-]{small,base,large} or a hub name"
    )
