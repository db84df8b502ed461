from glob import glob

from setuptools import find_packages, setup

NAME = "dinodepth_ros"
# JetPack's kernels are named like 5.15.148-tegra, and Yocto's for a Jetson like 6.8.12-l4t-r38.2.1.
ON_JETSON = "('tegra' in platform_release or 'l4t' in platform_release)"
NOT_ON_JETSON = "'tegra' not in platform_release and 'l4t' not in platform_release"
CUDA_BINDINGS = "cuda-bindings>=12.8"  # the first release under this name

# Unless a comment gives another reason, a lower bound is the version in Ubuntu 22.04 (Humble).
BASE = [
    f"{CUDA_BINDINGS}; {ON_JETSON}",  # TensorRT is the only default backend there
    f"cuda-bindings<13; {ON_JETSON} and python_version < '3.11'",  # JetPack 6 has CUDA 12
    "filelock>=3.6",
    "huggingface_hub>=0.23",  # resumes interrupted downloads by default
    "mcap>=1.7",  # the recorder flushes partial chunks
    "numpy>=1.21",
    "onnx>=1.23",  # with 1.19, building the default graph takes minutes instead of seconds
    f"onnxruntime>=1.18; {NOT_ON_JETSON}",  # IR version 10; PyPI's is reported to crash on Orin
    "onnxscript>=0.7",  # older releases are untested
    "opencv-python-headless>=4.5",
    "pyyaml>=5.4",
    "rosbags>=0.10.11",  # older releases are untested
    "safetensors>=0.4",  # older releases are untested
    "scipy>=1.8",
    "threadpoolctl>=3.1",
    "tqdm>=4.57",
    "zstandard>=0.20",  # older releases are untested
]
EXPORT = [
    # Releases before 2.8 are untested. On a Jetson, PyPI's build would replace NVIDIA's.
    f"torch>=2.8; {NOT_ON_JETSON}",
    "transformers>=5",  # for its depth models and ResNet; older releases are untested
]
TRAIN = [
    *EXPORT,
    "h5py>=3.6",
    "pyarrow>=12",  # older releases are untested
    # Humble and Jazzy need NumPy 1, which pyarrow 26 rejects on import but not in its metadata.
    "pyarrow<26; python_version < '3.13'",
    "tensorboard>=2.14",  # older releases are untested
]

setup(
    name=NAME,
    version="0.1.0",
    description="Metric depth, point clouds and ego-motion from one camera and odometry.",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={
        NAME: ["py.typed", "models/*/*"],
        "": [
            f"{prefix}*.{suffix}"
            for prefix in ("", "*/")
            for suffix in ("css", "html", "js", "xml")
        ],
    },
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", glob("launch/*.py")),
        (f"share/{NAME}/config", glob("config/*")),
        (f"lib/{NAME}", glob("scripts/*_node")),  # where `ros2 run` and launch files look
    ],
    install_requires=BASE,
    extras_require={
        "export": EXPORT,
        "gpu": [CUDA_BINDINGS],
        "train": TRAIN,
        "test": [
            *TRAIN,
            CUDA_BINDINGS,
            "import-linter",
            "mypy",
            "numba",
            "pytest",
            "pytest-xdist",
            "ruff",
            "types-PyYAML",
            "types-tqdm",
            "wheel",
        ],
    },
    entry_points={"console_scripts": ["dinodepth = dinodepth_ros.tools.cli.main:main"]},
    # Otherwise colcon binds `dinodepth` to the system's Python, not the virtual environment's.
    options={"build_scripts": {"executable": "/usr/bin/env python3"}},
    zip_safe=False,
)
