"""The defaults and the options of `run` have their documented effect."""

import json
from urllib.request import Request, urlopen

import numpy as np
import pytest

import edgecount
from autopilot import MockAutopilot, RunThread, get_hover_pose, send_message
from builders import read_csv_rows, write_video
from edgecount.geometry import ElevationModel
from edgecount.media import encode_thumbnails
from edgecount.onboard import VehicleState, VideoCamera
from edgecount.options import RunOptions, redact_secrets
from edgecount.structures import Frame, Pose


@pytest.fixture(scope="module")
def video_path(tmp_path_factory, hover_image):
    return write_video(tmp_path_factory.mktemp("video") / "hover.mp4", [hover_image] * 9, range(0, 1800, 200))


def call_review_route(review, route, body=None):
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(f"{review.url}api/{route}", data, {"Content-Type": "application/json"})) as response:
        return json.load(response)


def test_default_flight_can_be_reviewed_and_replayed_without_its_camera(tmp_path, video_path):
    source = tmp_path / "camera.mp4"
    source.write_bytes(video_path.read_bytes())
    [(directory, summary)] = edgecount.run(source, model="penguin", out=tmp_path / "out", page=False).items()
    source.unlink()
    assert summary.animals > 20 and len(list((directory / "frames").iterdir())) == summary.frames["used"]
    replayed = edgecount.replay(directory, model="penguin", out=tmp_path / "replay")
    assert replayed.animals == pytest.approx(summary.animals, rel=0.05)
    with edgecount.open_review(directory) as review:
        while (metrics := review.get_metrics()).thumbnails.reviewed_count < metrics.thumbnails.remaining_count:
            items = call_review_route(review, "thumbnails?order=sample")["items"]
            verdicts = [[item["detection_id"], "penguin"] for item in items]
            call_review_route(review, "set_verdicts", {"verdicts": verdicts, "is_sampled": True})
        for _ in range(metrics.frames.remaining_count):
            page = call_review_route(review, "frames?order=sample")
            with urlopen(f"{review.url}frames/{page['frame_index']}.jpg") as response:
                assert response.status == 200
            arguments = {"frame_index": page["frame_index"], "part": page["part"], "is_sampled": True}
            call_review_route(review, "mark_searched", arguments)
        assert review.get_metrics().species["penguin"].corrected_count.value == pytest.approx(summary.animals, abs=1)


@pytest.mark.parametrize("options", [{"save_frames": False}, {"keep_free_mb": 1e12}])
def test_frames_are_not_saved_if_disabled_or_disk_space_is_low(tmp_path, video_path, options):
    [(directory, summary)] = edgecount.run(video_path, model="penguin", out=tmp_path, page=False, **options).items()
    assert summary.detections and not (directory / "frames").exists()


def test_dem_sets_the_height_and_overlays_are_written_to_the_flight_directory(tmp_path, video_path, dem_path):
    options = {"dem": dem_path, "overlay": True, "hfov": 23, "page": False, "camera_fps": 10}
    with MockAutopilot(get_hover_pose) as autopilot:
        flights = edgecount.run(video_path, model="penguin", out=tmp_path / "out", mavlink=autopilot.url, **options)
    [(directory, summary)] = flights.items()
    rows = [row for row in read_csv_rows(directory / "frames.csv") if row["lat"]]
    assert {(float(row["height_m"]), row["height_source"]) for row in rows} == {(40, "dem")}
    assert len(list((directory / "overlays").iterdir())) == summary.frames["used"]
    assert any(warning.startswith("--camera-fps has no effect") for warning in summary.warnings)


def test_only_stored_thumbnails_are_encoded(tmp_path, video_path, monkeypatch):
    encoded_counts = []

    def count_thumbnails(pixels, xy, animal_px):
        encoded_counts.append(len(xy))
        return encode_thumbnails(pixels, xy, animal_px)

    monkeypatch.setattr("edgecount.pipeline.observers.encode_thumbnails", count_thumbnails)
    with RunThread(tmp_path, video_path) as run:
        run.finish(should_stop=False)
    assert sum(encoded_counts) == run.query_value("SELECT count(*) FROM pictures") > 20


def test_dem_heights_are_relative_to_the_take_off_point(tmp_path, video_path, dem_path):
    vehicle = VehicleState()
    send_message(vehicle, 1.0, "heartbeat", 2, 3, 0, 0, 4)
    send_message(vehicle, 1.0, "global_position_int", 1000, -634_000_000, -557_500_000, 999_000, 0, 0, 0, 0, 0)
    camera = VideoCamera(RunOptions(source=str(video_path), out=tmp_path), vehicle)
    camera.elevation = ElevationModel(dem_path)
    pose = Pose(-63.4, -57, 60, relative_alt_m=60, altitude_m=1059)
    assert camera.apply_elevation(Frame(video_path, np.empty, pose=pose)).pose.height_m == pytest.approx(50 + 60 - 20)


@pytest.mark.parametrize(
    "options, expected_flags",
    [
        ({"model": "penguin", "camera_fps": 30, "save_frames": False, "port": 0}, []),
        ({"record_only": True, "model": "penguin", "save_frames": False}, ["--model", "--save-frames"]),
        ({"page": False, "port": 0}, ["--port"]),
    ],
)
def test_each_option_without_effect_is_reported(tmp_path, options, expected_flags):
    notes = RunOptions(source="csi:0", out=tmp_path, **options).describe_unused_options()
    assert [note.split()[0] for note in notes] == expected_flags


@pytest.mark.parametrize(
    "source, expected",
    [
        ("rtsp://crew:p@ss/word@10.0.0.2:554/main?auth=x", "rtsp://10.0.0.2:554/main"),
        ("rtsp://10.0.0.2/user=admin&password=x&channel=1", "rtsp://10.0.0.2/user=admin&&channel=1"),
        ('rtspsrc location=rtsp://a:b@cam/x user-pw="c d" ! fakesink', "rtspsrc location=rtsp://cam/x user ! fakesink"),
        ("/data/flight 1/a.mp4", "/data/flight 1/a.mp4"),
    ],
)
def test_credentials_are_redacted_from_the_source(source, expected):
    assert redact_secrets(source) == expected


@pytest.mark.parametrize(
    "options, message",
    [
        ({"model": None}, "--model, or --record-only"),
        ({"host": "0.0.0.0"}, "needs a --token"),
        ({"mavlink": "udp:14550"}, "expected /dev/NAME,BAUD"),
        ({"min_heigth": 3}, "did you mean min_height"),
        ({"min_height": 3}, "needs --mavlink"),
        ({"source": "flihgt.mp4"}, "no such file or directory"),
    ],
)
def test_invalid_option_is_rejected_before_the_output_directory_is_created(tmp_path, options, message):
    with pytest.raises(edgecount.InputError, match=message):
        edgecount.run(**{"source": tmp_path, "model": "penguin", "out": tmp_path / "out", **options})
    assert not (tmp_path / "out").exists()
