"""Runs the network off the executor's thread, always on each camera's newest frame."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.pipeline.prediction import InferenceRequest, Prediction, run_network

_STOP_TIMEOUT_S = 3.0  # an engine build is not waited for
INFERENCE_TIMEOUT_S = 120.0  # on one frame, apart from downloads, exports and builds


class InferenceWorker:
    def __init__(
        self, session: InferenceSession, notify: Callable[[], None], *, reserve_core: bool
    ) -> None:
        """`notify` is called on the worker's thread whenever a batch has finished.

        With `reserve_core`, inference leaves one core to tracking and propagation.
        """
        self._session, self._notify, self._reserve_core = session, notify, reserve_core
        self._condition = threading.Condition()
        self._newest: dict[int, InferenceRequest] = {}  # by camera
        self._is_stopping = False
        self._busy_since_s: float | None = None
        self._finished: deque[list[Prediction] | Exception] = deque()
        self._thread = threading.Thread(target=self._run_loop, name="inference", daemon=True)
        self._thread.start()

    def submit_requests(self, *requests: InferenceRequest) -> list[int]:
        """Return the camera indices of the queued frames that these replace."""
        with self._condition:
            displaced = []
            for request in requests:
                if request.camera_index in self._newest:
                    displaced.append(request.camera_index)
                self._newest[request.camera_index] = request
            self._condition.notify()
        return displaced

    def collect_predictions(self) -> Iterator[list[Prediction]]:
        """Yield each batch that has finished. A failure is raised here, and so ends the node."""
        while self._finished:
            item = self._finished.popleft()
            if isinstance(item, Exception):
                raise item
            yield item

    def check_liveness(self) -> None:
        """Call this periodically. It raises if the worker has exited or hangs."""
        if not self._thread.is_alive():
            raise DinoDepthError("the inference thread has ended")
        with self._condition:
            if self._busy_since_s and self._session.status.activity:
                self._busy_since_s = time.monotonic()
            elif self._busy_since_s and time.monotonic() - self._busy_since_s > INFERENCE_TIMEOUT_S:
                raise DinoDepthError(
                    f"the network has hung for {INFERENCE_TIMEOUT_S:.0f} s on one frame"
                )

    def stop(self) -> None:
        with self._condition:
            self._is_stopping = True
            self._condition.notify()
        self._thread.join(_STOP_TIMEOUT_S)

    def _run_loop(self) -> None:
        if self._reserve_core and len(cores := sorted(os.sched_getaffinity(0))) > 1:
            os.sched_setaffinity(0, cores[1:])  # this thread's, and those that it starts
        while requests := self._wait_for_requests():
            try:
                self._finished.append(run_network(self._session.run, requests))
            except Exception as error:
                self._finished.append(error)
            with self._condition:
                self._busy_since_s = None
                if not self._is_stopping:
                    self._notify()
        self._session.close()

    def _wait_for_requests(self) -> list[InferenceRequest]:
        with self._condition:
            self._condition.wait_for(lambda: self._newest or self._is_stopping)
            requests, self._newest = list(self._newest.values()), {}
            self._busy_since_s = time.monotonic()
            return [] if self._is_stopping else requests
