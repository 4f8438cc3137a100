"""The one pipeline of `count`, `replay` and `run`.

FrameSource -> decode -> [register] -> detect -> [associate] -> RunWriter -> observers
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar

from edgecount.geometry import CameraConfig
from edgecount.options import CensusOptions, DetectionOptions
from edgecount.pipeline.detectors import FrameDetector
from edgecount.pipeline.finalization import finalize_census
from edgecount.pipeline.stages import DecodedFrame, FrameObserver, FrameProcessor, ProcessedFrame
from edgecount.pipeline.writer import RunWriter
from edgecount.sources import FrameTask
from edgecount.storage import FrameResult
from edgecount.utils import count_usable_cores

_OutputT = TypeVar("_OutputT")

_MAX_PENDING_PIXELS = 200_000_000  # 600 MB: three 60 MP photos, on any number of cores
_MAX_PENDING_TASKS = 1000  # including the skipped frames


class FramePipeline:
    """Processes frames and writes them in order. Use it as a context manager, on one thread.

    Decoding and detection each have a thread pool, with bounded memory. Registration runs between them, in order.
    A finite source goes through `process`. A camera's frames go through `submit`, with `poll` called in between.

    Args:
        writer: Stores the results. The census continues from the state in its database.
        detector: None to record frames without detection, or if they are detected elsewhere, for `write_frame`.
        options: With `CensusOptions` and a detector, frames are registered and their detections are associated.
        camera_config: What the user states about the camera.
        observers: Their hooks are called in this order.
    """

    def __init__(
        self,
        writer: RunWriter,
        detector: FrameDetector | None,
        options: DetectionOptions,
        camera_config: CameraConfig | None = None,
        observers: Sequence[FrameObserver] = (),
    ) -> None:
        self._writer = writer
        self._processor = FrameProcessor(detector, camera_config or CameraConfig(), options.gsd_m, observers)
        self._census_stages = None
        if detector and isinstance(options, CensusOptions):
            from edgecount.pipeline.census_stages import CensusStages  # `count` does not need SciPy, which is slow

            self._census_stages = CensusStages(self._processor, options, writer.database)
        self.census = self._census_stages.census if self._census_stages else None
        core_count = count_usable_cores()
        self._decoding: _StageQueue[DecodedFrame] = _StageQueue(core_count + 1)
        self._detection: _StageQueue[ProcessedFrame] = _StageQueue(core_count + 1)
        self._queues: list[_StageQueue[Any]] = [self._decoding, self._detection]
        self._max_pending_count = (2 * core_count + 1) * (2 if self._census_stages else 1)

    def __enter__(self) -> FramePipeline:
        return self

    def __exit__(self, *_: object) -> None:
        for queue in self._queues:
            queue.pool.shutdown(cancel_futures=True)

    @property
    def pending_count(self) -> int:
        """The number of frames that are being decoded or detected, or wait for their turn, without skipped ones."""
        return self._decoding.frame_count + self._detection.frame_count

    def submit(self, task: FrameTask) -> None:
        """Start to process `task`, without blocking. The caller bounds `pending_count`."""
        if self._census_stages:
            self._decoding.submit(task, self._census_stages.decode_frame, task)
        else:
            self._detection.submit(task, self._processor.process_task, task)

    def poll(self, timeout_s: float = 0) -> None:
        """Write the frames that are ready. If none is, wait at most `timeout_s` for a pending one."""
        deadline_s = time.monotonic() + timeout_s
        while self._wait_for_output(max(deadline_s - time.monotonic(), 0)):
            if self._advance():
                deadline_s = 0
            self._release_held_frames()  # the camera's next frame may be seconds away

    def process(self, tasks: Iterable[FrameTask]) -> None:
        """Process `tasks`, and return when they and all pending frames are written."""
        deque(self.iter_results(tasks), maxlen=0)

    def finish(self) -> None:
        """Write the pending frames, finalize the census, and mark the run as complete."""
        self.process(())
        metadata_changes = finalize_census(self._writer.database, self.census) if self.census else {}
        self._writer.database.complete(duration_s=round(self._writer.elapsed_s, 3), **metadata_changes)

    def iter_results(self, tasks: Iterable[FrameTask]) -> Iterator[FrameResult]:
        """As `process`, and yield each result after it is written."""
        for task in tasks:
            while not self._has_capacity(task) and self._wait_for_output(None):
                yield from self._advance()
            self.submit(task)
            if self._wait_for_output(0):
                yield from self._advance()
        self._release_held_frames()
        while self._wait_for_output(None):
            yield from self._advance()
            self._release_held_frames()

    def write_frame(self, frame: ProcessedFrame) -> FrameResult:
        """Run the stages after detection on the next frame, and return what is stored."""
        if self._census_stages:
            frame = self._census_stages.associate_detections(frame)
        for observer in self._processor.observers:
            frame = observer.before_write(frame)
        self._writer.add(frame.result)
        for observer in self._processor.observers:
            observer.after_write(frame)
        self._writer.commit_if_due()
        return frame.result

    def _has_capacity(self, task: FrameTask) -> bool:
        task_count = len(self._decoding.entries) + len(self._detection.entries)
        pixel_count = task.pixel_count + self._decoding.pixel_count + self._detection.pixel_count
        has_memory = pixel_count <= _MAX_PENDING_PIXELS or not self.pending_count
        return has_memory and self.pending_count < self._max_pending_count and task_count < _MAX_PENDING_TASKS

    def _wait_for_output(self, timeout_s: float | None) -> bool:
        """Return whether `_advance` has work within `timeout_s`. With None, False means that nothing is pending."""
        if self._decoding.is_ready or self._detection.is_ready:
            return True
        futures = [queue.entries[0][1] for queue in self._queues if queue.entries]
        return bool(futures and timeout_s != 0 and wait(futures, timeout_s, FIRST_COMPLETED).done)

    def _advance(self) -> list[FrameResult]:
        """Do one step of the sequential work, and return the result that it wrote, if any."""
        if self._census_stages and self._decoding.is_ready:
            for registered in self._census_stages.register_frame(self._decoding.pop()):
                self._detection.submit(registered.task, self._census_stages.detect_frame, registered)
        return [self.write_frame(self._detection.pop())] if self._detection.is_ready else []

    def _release_held_frames(self) -> None:
        """Stop holding frames back for a scale measurement from later ones that have not been submitted."""
        if self._census_stages and not self._decoding.entries:
            for registered in self._census_stages.release_frames():
                self._detection.submit(registered.task, self._census_stages.detect_frame, registered)


class _StageQueue(Generic[_OutputT]):
    """The pending outputs of one stage, in order."""

    def __init__(self, thread_count: int) -> None:
        self.pool = ThreadPoolExecutor(thread_count, thread_name_prefix="frame")
        self.entries: deque[tuple[FrameTask, Future[_OutputT]]] = deque()
        self.frame_count = self.pixel_count = 0

    @property
    def is_ready(self) -> bool:
        return bool(self.entries) and self.entries[0][1].done()

    def submit(self, task: FrameTask, stage: Callable[[Any], _OutputT], stage_input: object) -> None:
        if task.should_decode:
            future = self.pool.submit(stage, stage_input)
        else:  # a skipped frame takes less time than a thread switch
            future = Future()
            future.set_result(stage(stage_input))
        self.entries.append((task, future))
        self.frame_count += task.should_decode
        self.pixel_count += task.pixel_count

    def pop(self) -> _OutputT:
        task, future = self.entries.popleft()
        self.frame_count -= task.should_decode
        self.pixel_count -= task.pixel_count
        return future.result()
