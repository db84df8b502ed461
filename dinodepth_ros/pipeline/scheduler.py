"""Creates one camera's inference requests, and pairs their predictions with tracked frames."""

from weakref import WeakKeyDictionary

from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.status import Status
from dinodepth_ros.core.types import RectifiedFrame, SynchronizedFrame, TrackedFrame
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.rectification import get_image_size, resize_image
from dinodepth_ros.geometry.tiling import DEFAULT_UP_VECTOR, TileLayout
from dinodepth_ros.models.spec import IMAGE_INPUT
from dinodepth_ros.pipeline.prediction import InferenceRequest, Prediction
from dinodepth_ros.pipeline.preprocessing import Tiler
from dinodepth_ros.pipeline.transforms import RobotTransforms

Outputs = dict[str, Array]


class InferenceScheduler:
    """A frame that waits for odometry may be prefetched, so that the two latencies overlap."""

    def __init__(self, tiler: Tiler, transforms: RobotTransforms) -> None:
        self._tiler, self._transforms = tiler, transforms
        self._tiles: TileLayout | None = None
        self._up = DEFAULT_UP_VECTOR  # the last known, in the optical frame
        self.reset()

    def reset(self) -> None:
        self._prefetched: dict[tuple[int, int], InferenceRequest] = {}  # of untracked frames
        self._early_outputs: dict[InferenceRequest, Outputs] = {}  # of those
        self.discard_tracked_frames()

    def discard_tracked_frames(self) -> None:
        # An entry disappears when the caller drops its request.
        self._tracked: WeakKeyDictionary[InferenceRequest, TrackedFrame] = WeakKeyDictionary()
        self._ready: dict[TrackedFrame, Outputs] = {}

    def prefetch_frame(self, frame: RectifiedFrame) -> InferenceRequest | None:
        """Return a request once per frame, and only when its orientation is known."""
        if _get_key(frame) in self._prefetched or frame.rectifier is None:
            return None
        optical_frame = self._transforms.resolve_optical_frame(frame.optical_frame, frame.stamp_ns)
        extrinsics = self._transforms.lookup_extrinsics(optical_frame, frame.stamp_ns)
        if extrinsics is None:
            return None
        request = self._prefetched[_get_key(frame)] = self._create_request(frame, extrinsics)
        return request

    def pop_request(self, frame: SynchronizedFrame) -> tuple[InferenceRequest, bool]:
        """Return the frame's request, and whether it is new. A stale prefetch is replaced."""
        prefetched = self._prefetched.pop(_get_key(frame), None)
        if prefetched is None:
            return self._create_request(frame, frame.base_from_camera), True
        if self._select_tiles(frame, frame.base_from_camera, prefetched.tiles) is prefetched.tiles:
            return prefetched, False
        self._early_outputs.pop(prefetched, None)
        return self._create_request(frame, frame.base_from_camera), True

    def add_tracked_frame(self, frame: TrackedFrame, request: InferenceRequest) -> None:
        if request in self._early_outputs:
            self._ready[frame] = self._early_outputs.pop(request)
        else:
            self._tracked[request] = frame

    def add_prediction(self, prediction: Prediction) -> None:
        """A prediction from before a reset is ignored."""
        if frame := self._tracked.pop(prediction.request, None):
            self._ready[frame] = prediction.outputs
        elif prediction.request in self._prefetched.values():
            self._early_outputs[prediction.request] = prediction.outputs

    def has_outputs(self, frame: TrackedFrame) -> bool:
        return frame in self._ready

    def pop_outputs(self) -> dict[TrackedFrame, Outputs]:
        """Return the frames that are both tracked and predicted."""
        ready, self._ready = self._ready, {}
        return ready

    @profile_stage("rectify")
    def _create_request(self, frame: RectifiedFrame, extrinsics: Pose | Status) -> InferenceRequest:
        if tiles := self._select_tiles(frame, extrinsics, self._tiles):
            images, self._tiles = tiles.extract_tiles(frame.full_image), tiles
        else:
            size_px = self._tiler.get_input_size(get_image_size(frame.rgb))
            images = resize_image(frame.rgb, size_px)[None]
        return InferenceRequest(frame.stamp_ns, frame.camera_index, {IMAGE_INPUT: images}, tiles)

    def _select_tiles(
        self, frame: RectifiedFrame, extrinsics: Pose | Status, previous: TileLayout | None
    ) -> TileLayout | None:
        if not isinstance(extrinsics, Status):
            self._up = self._transforms.compute_up_vector(extrinsics)
        return (
            self._tiler.get_tiles(frame.rectifier, self._up, previous) if frame.rectifier else None
        )


def _get_key(frame: RectifiedFrame) -> tuple[int, int]:
    """Identify a frame across its stages. Stamps alone repeat when a bag loops."""
    return frame.stamp_ns, id(frame.full_image)
