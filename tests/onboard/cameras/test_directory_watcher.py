import time
from pathlib import Path

import pytest

from autopilot import RunThread
from builders import write_image
from edgecount.onboard import TetheredCamera, VehicleState
from edgecount.onboard.cameras import tethered
from edgecount.onboard.cameras.directory_watcher import DirectoryWatcher, SensorFilter
from edgecount.onboard.flight_directory import CameraResumeState
from edgecount.options import RunOptions
from edgecount.sources import FrameAction, FrameTask
from edgecount.structures import Frame


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_partially_written_photo_is_reported_once_complete(tmp_path, colony, suffix):
    path = write_image(tmp_path / f"in/a{suffix}", colony[0])
    content = path.read_bytes()
    watcher = DirectoryWatcher(tmp_path / "in", tmp_path / "out")
    path.write_bytes(content[:-2000])
    assert [watcher.poll_new_files(now_s) for now_s in (0, 1, 30)] == [[], [], []]
    path.write_bytes(content)
    assert [watcher.poll_new_files(now_s) for now_s in (31, 32, 33)] == [[], [path], []]


def test_photos_from_before_the_flight_are_ignored(tmp_path, monkeypatch):
    write_image(tmp_path / "in/yesterday.jpg")
    monkeypatch.setattr(tethered, "_MAX_INITIAL_AGE_S", 0)
    with RunThread(tmp_path / "out", tmp_path / "in") as run:
        run.wait_for_rows("run WHERE key = 'left_alone' AND value LIKE '%yesterday%'")
        time.sleep(1)  # longer than the watcher's debounce interval
        summary = run.finish()
    assert summary["frames"]["used"] == 0 and summary["events"]["photo from before"]["count"] == 1


@pytest.mark.parametrize("size_wh, expected_count", [((4000, 3000), 8), ((8192, 5460), 4), ((9504, 6336), 2)])
def test_photos_in_the_pipeline_are_limited_to_200_megapixels(tmp_path, size_wh, expected_count):
    camera = TetheredCamera(RunOptions(source=str(tmp_path), out=tmp_path / "out"), VehicleState())
    camera.start(CameraResumeState(tmp_path))
    camera.stop()
    camera._tasks += [FrameTask(0, Frame(Path("a.jpg"), None, size_wh), FrameAction.KEYFRAME)] * 20
    assert len(camera.poll(time.monotonic())) + camera.max_pipeline_backlog == expected_count


@pytest.mark.parametrize("sensors, expected", [("WZT", "W"), ("TZW", "W"), ("T", "T")])
def test_one_photo_of_each_capture_is_selected(tmp_path, sensors, expected):
    sensor_filter = SensorFilter()
    selected_paths = []
    names = [f"DJI_202601151030{10 * number}_000{number}_{sensor}.JPG" for number in (1, 2) for sensor in sensors]
    for now_s in range(30):
        new_paths = [write_image(tmp_path / name) for name in names[now_s : now_s + 1]]
        selected_paths += sensor_filter.select_paths(new_paths, now_s, is_last=False)[0]
    assert [path.stem[-6:] for path in selected_paths] == [f"0001_{expected}", f"0002_{expected}"]
