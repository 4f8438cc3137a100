"""Scheduling: order, memory bounds, threads, and a pipeline that stays open between a camera's frames."""

import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from edgecount.options import CountOptions, ReplayOptions
from edgecount.pipeline import FrameObserver, FramePipeline, ProcessedFrame, build_run_metadata, open_run_writer
from edgecount.pipeline.detectors import DetectorInfo, FrameDetections
from edgecount.pipeline.observers import ScoreThumbnailObserver
from edgecount.sources import FrameAction, FrameTask
from edgecount.storage import DATABASE_NAME, FlightDatabase, FrameResult, FrameRow
from edgecount.structures import Detections, Frame, Pose
from edgecount.utils import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
TIMEOUT_S = 60


class StubDetector:
    species = ("bird",)
    animal_px = 6.0
    info = DetectorInfo()

    def detect_frame(self, frame, pixels, gsd_m):
        return FrameDetections(Detections.from_arrays([[20, 30]]))


class RecordingObserver(FrameObserver):
    def __init__(self):
        self.detection_threads = set()
        self.rows = []

    def after_detection(self, frame):
        self.detection_threads.add(threading.current_thread())
        return frame

    def after_write(self, frame):
        self.rows.append(frame.result.row)


@contextmanager
def open_pipeline(directory, observer, has_census=True, has_detector=True):
    options = (ReplayOptions if has_census else CountOptions)(paths=[directory], model="stub", out=directory)
    detector = StubDetector() if has_detector else None
    with (
        open_run_writer(directory, StubDetector.species, build_run_metadata(options, None)) as writer,
        FramePipeline(writer, detector, options, observers=[observer]) as pipeline,
    ):
        yield pipeline


def build_task(index, action=FrameAction.KEYFRAME, load=PIXELS.copy, size_wh=(128, 96)):
    frame = Frame(Path(f"{index}.jpg"), load, size_wh, clock_s=index, pose=Pose(10, 20 + 1e-5 * index, 50), hfov_deg=60)
    return FrameTask(index, frame, action)


def raise_input_error():
    raise InputError("truncated")


@pytest.mark.parametrize("size_wh, max_pending_count", [((128, 96), 34), ((9504, 6336), 4)])
def test_frames_are_written_in_order_with_few_pending(tmp_path, monkeypatch, size_wh, max_pending_count):
    monkeypatch.setattr("edgecount.pipeline.frame_pipeline.count_usable_cores", lambda: 16)
    observer = RecordingObserver()

    def iter_tasks():
        for index in range(200):
            assert index - len(observer.rows) < max_pending_count
            yield build_task(index, FrameAction.DETECT, size_wh=size_wh)

    with open_pipeline(tmp_path, observer, has_census=False) as pipeline:
        pipeline.process(iter_tasks())
    assert [row.frame_index for row in observer.rows] == list(range(200))
    assert observer.detection_threads and threading.current_thread() not in observer.detection_threads


@pytest.mark.parametrize("has_detector", [True, False])
def test_each_action_gives_its_status(tmp_path, has_detector):
    tasks = [build_task(index, action) for index, action in enumerate(FrameAction)]
    observer = RecordingObserver()
    with open_pipeline(tmp_path, observer, has_detector=has_detector) as pipeline:
        pipeline.process([*tasks, build_task(4, load=raise_input_error)])
    decoded_status = "used" if has_detector else "skipped"
    assert [row.status for row in observer.rows] == [decoded_status, decoded_status, "skipped", "dropped", "failed"]
    assert [row.census_status is not None for row in observer.rows] == [has_detector, False, False, False, False]


def test_poll_writes_a_single_keyframe_without_waiting_for_a_scale_measurement(tmp_path):
    observer = RecordingObserver()
    with open_pipeline(tmp_path, observer) as pipeline:
        pipeline.submit(build_task(0))
        pipeline.poll(TIMEOUT_S)
        assert (len(observer.rows), pipeline.pending_count) == (1, 0)
        pipeline.submit(build_task(1, FrameAction.SKIP))
        pipeline.poll()
        assert len(observer.rows) == 2


def test_frames_from_successive_polls_are_decoded_concurrently(tmp_path):
    barrier = threading.Barrier(2, timeout=TIMEOUT_S)

    def load_with_other_frame():
        barrier.wait()
        return PIXELS

    observer = RecordingObserver()
    with open_pipeline(tmp_path, observer) as pipeline:
        for index in range(2):
            pipeline.submit(build_task(index, load=load_with_other_frame))
            pipeline.poll()
        pipeline.process([])
    assert [row.status for row in observer.rows] == ["used", "used"]


@pytest.mark.parametrize("batch_size", [3, 12])
def test_the_stored_thumbnails_do_not_depend_on_the_order_of_detection(batch_size):
    scores = np.random.default_rng(0).integers(30, 101, (12, 150)) / 100  # with ties

    def select_thumbnails(batch_size):
        observer = ScoreThumbnailObserver()
        selected = []
        for batch in scores.reshape(-1, batch_size, 150):
            frames = []
            for frame_scores in batch[::-1]:
                detections = Detections.from_arrays(np.full((150, 2), 40), score=frame_scores)
                result = FrameResult(FrameRow(0, "a.jpg", "used"), detections)
                frames.insert(0, observer.after_detection(ProcessedFrame(build_task(0), result, PIXELS)))
            selected += [[index for index, _ in observer.before_write(frame).result.thumbnails] for frame in frames]
        return selected

    selected = select_thumbnails(batch_size)
    assert selected == select_thumbnails(1)
    stored_scores = np.sort(np.concatenate([row[indices] for row, indices in zip(scores, selected, strict=True)]))
    assert (stored_scores[:48] == np.sort(scores, axis=None)[:48]).all()


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("stage", ["source", "decode", "register", "after_detection", "before_write", "after_write"])
def test_an_error_in_any_stage_stops_the_threads_and_keeps_the_committed_frames(
    tmp_path, monkeypatch, stage, error_type
):
    monkeypatch.setattr("edgecount.pipeline.writer._COMMIT_INTERVAL_S", -1)
    observer = RecordingObserver()

    def raise_error(*_):
        raise error_type

    def iter_tasks(census):
        if stage == "source":
            raise_error()
        if stage != "decode":
            monkeypatch.setattr(*(census, "register_frame") if stage == "register" else (observer, stage), raise_error)
        for index in range(3, 50):
            yield build_task(index, load=raise_error if stage == "decode" else PIXELS.copy)

    threads = set(threading.enumerate())
    with pytest.raises(error_type), open_pipeline(tmp_path, observer) as pipeline:
        pipeline.process(map(build_task, range(3)))
        pipeline.process(iter_tasks(pipeline.census))
    assert set(threading.enumerate()) <= threads
    with FlightDatabase.open(tmp_path / DATABASE_NAME) as database:
        assert [row.frame_index for row in database.iter_frame_rows()] == [0, 1, 2]
