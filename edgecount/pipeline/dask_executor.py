"""Distribution of a `count` over a Dask cluster. Workers decode and detect; the client alone writes, in order."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from distributed import Client, KilledWorker

from edgecount.inference import Model
from edgecount.options import DetectionOptions
from edgecount.pipeline.detectors import DetectorInfo, open_model_detector
from edgecount.pipeline.observers import create_batch_observers
from edgecount.pipeline.stages import FrameProcessor, ProcessedFrame
from edgecount.sources import FrameSource, FrameTask
from edgecount.storage import FrameResult
from edgecount.utils import SILENT_PROGRESS, InputError, Progress

_PENDING_TASKS_PER_THREAD = 4
_CONNECT_TIMEOUT_S = 15
_WORKER_LOCK = threading.Lock()


def connect_to_scheduler(address: str, progress: Progress) -> Any:
    """Return a `distributed.Client`, which is a context manager, or raise InputError if no scheduler answers."""
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{address}: no Dask scheduler answers there ({error})") from None
    if not client.nthreads():
        progress.note("Waiting for a worker to join the cluster")
    return client


class DaskExecutor:
    """Decodes and detects, on the workers, frames that are in no census.

    Every worker estimates an unknown scale from the same sample of `source`.
    """

    def __init__(self, client: Any, model: Model, options: DetectionOptions, source: FrameSource) -> None:
        self._client = client
        self.species = model.info.species
        # A task's result, unlike scattered data, is recomputed if the worker that held it dies.
        options = options.replace(out=options.out.absolute())
        self._worker_state = client.submit(partial(_WorkerState, model, options, source), pure=False)
        self.info: DetectorInfo = client.submit(_WorkerState.open_detector, self._worker_state).result()

    def iter_frames(self, tasks: Iterable[FrameTask]) -> Iterator[ProcessedFrame]:
        """Yield the processed frames, in order."""
        max_pending_count = _PENDING_TASKS_PER_THREAD * max(1, sum(self._client.nthreads().values()))
        pending: deque[tuple[FrameTask, Any]] = deque()
        for task in tasks:
            pending.append((task, self._client.submit(_WorkerState.process_task, self._worker_state, task, pure=False)))
            while pending and (len(pending) > max_pending_count or pending[0][1].done()):
                yield self._wait_for_frame(*pending.popleft())
        while pending:
            yield self._wait_for_frame(*pending.popleft())

    def _wait_for_frame(self, task: FrameTask, future: Any) -> ProcessedFrame:
        try:
            precision, result = future.result()
        except KilledWorker:
            raise InputError(f"{task.frame.path}: workers die on it; give them more memory, and resume") from None
        if precision != self.info.precision:
            raise InputError(f"some workers use {precision} and some {self.info.precision}; give --backend")
        return ProcessedFrame(task, result)


class _WorkerState:
    """The open model and its scale estimates, in one worker."""

    def __init__(self, model: Model, options: DetectionOptions, source: FrameSource) -> None:
        self._arguments = model, options, source
        self._processor: FrameProcessor | None = None

    def __reduce__(self) -> tuple[type[_WorkerState], tuple[Model, DetectionOptions, FrameSource]]:
        return _WorkerState, self._arguments

    def open_detector(self) -> DetectorInfo:
        """Open the model, unless it is open."""
        model, options, source = self._arguments
        with _WORKER_LOCK:
            if self._processor is None:
                stack = ExitStack()
                weakref.finalize(self, stack.close)  # when the worker releases this object
                sampler = source.iter_scale_samples
                detector = stack.enter_context(open_model_detector(model, options, SILENT_PROGRESS, sampler))
                observers = create_batch_observers(options, detector.species)
                self._detector_info = detector.info
                self._processor = FrameProcessor(detector, source.camera_config, options.gsd_m, observers)
        return self._detector_info

    def process_task(self, task: FrameTask) -> tuple[str | None, FrameResult]:
        """Return this worker's precision, and the result."""
        if not (path := task.frame.path).exists():
            raise InputError(f"{path}: a worker cannot read it; every machine needs the images at the same path")
        precision = self.open_detector().precision
        assert self._processor
        frame = self._processor.process_task(task)
        for observer in self._processor.observers:  # so that this worker encodes ever fewer thumbnails
            frame = observer.before_write(frame)
        return precision, frame.result
