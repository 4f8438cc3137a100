import threading
import time
from pathlib import Path

import pytest

from edgecount.onboard import VehicleState, VideoCamera
from edgecount.onboard.flight_directory import CameraResumeState
from edgecount.options import RunOptions
from edgecount.sources import FrameAction
from edgecount.structures import Frame


@pytest.fixture
def camera(tmp_path):
    """Each test replaces the stream factory, so the URL is never opened."""
    return VideoCamera(RunOptions(source="rtsp://127.0.0.1:1/unused", out=tmp_path), VehicleState())


def test_backlog_is_dropped_except_for_the_newest_frame(tmp_path, camera, colony):
    now_s = time.monotonic()

    def open_stream():
        camera._open_stream = None
        for index in range(20):
            yield Frame(Path("camera"), lambda: colony[0], (8000, 4000), clock_s=now_s - 3 + index / 10)

    camera._open_stream = open_stream
    camera.start(CameraResumeState(tmp_path))
    camera._thread.join()
    assert len(camera._loadable_indices) == 3  # of 32 megapixels each
    assert [task.action for task in camera.poll(now_s)] == [FrameAction.DROP] * 19 + [FrameAction.KEYFRAME]


def test_camera_is_reopened_when_its_driver_blocks(tmp_path, camera, colony):
    blocked_event = threading.Event()

    def open_stream():
        if not blocked_event.is_set():
            blocked_event.set()
            threading.Event().wait()
        yield Frame(Path("camera"), lambda: colony[0], (1000, 700), clock_s=time.monotonic())

    camera._open_stream = open_stream
    camera.start(CameraResumeState(tmp_path))
    assert blocked_event.wait(30)
    tasks = camera.poll(time.monotonic() + 60)
    assert camera.lost_since_s and camera.frame_event.wait(30)
    camera.stop()
    assert FrameAction.KEYFRAME in [task.action for task in tasks + camera.poll(time.monotonic(), is_last=True)]
