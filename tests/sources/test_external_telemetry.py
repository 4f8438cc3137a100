"""Geotag files, embedded subtitles, zoom and local clocks reach the frames of a replay."""

from datetime import datetime, timezone

import av
import numpy as np
import pytest
from PIL.ExifTags import Base

from builders import write_image, write_video
from edgecount.geometry import georeference_from_telemetry
from edgecount.options import ReplayOptions
from edgecount.sources import open_recording
from edgecount.utils import InputError

START_S = datetime(2026, 3, 4, 14, 20, tzinfo=timezone.utc).timestamp()  # second 310,818 of GPS week 2408
PHOTO_TIMES_S = (0, 5, 12, 16)
LATS_DEG = [1 + time_s / 10_000 for time_s in PHOTO_TIMES_S]
POS_HEADER = "%  GPST  latitude(deg) longitude(deg)  height(m)   Q  ns\n"


def read_frames(path, **options):
    with open_recording(ReplayOptions(paths=[path], model="sheep", every_frame=True, **options)) as source:
        return [task.frame for task in source.iter_tasks(0)], source


def write_photos(directory, has_gps=True, zone=None):
    """The camera's clock is 3 hours ahead of UTC, and its GPS tags are 1 m off."""
    for number, (time_s, lat_deg) in enumerate(zip(PHOTO_TIMES_S, LATS_DEG, strict=True), 1):
        camera = {Base.DateTimeOriginal: f"2026:03:04 17:20:{time_s:02d}", Base.OffsetTimeOriginal: zone or ""}
        gps = {1: "N", 2: (lat_deg, 0.0, 0.03), 3: "E", 4: (2.0, 0.0, 0.0)} if has_gps else None
        xmp = b'<a drone-dji:RelativeAltitude="60" drone-dji:FlightYawDegree="7"/>'
        write_image(directory / f"DJI_{number:04d}.JPG", size_wh=(16 + number, 16), camera=camera, gps=gps, xmp=xmp)
    return directory


def build_events(times_s):
    return POS_HEADER + "".join(f"2408 {310818.25 + time_s} {1 + time_s / 10_000} 2 500 1 9\n" for time_s in times_s)


GEOTAG_FILES = {
    "a.csv": "image,lat,lon\n"
    + "".join(f"C:\\raw\\dji_000{index + 1}.dng,{LATS_DEG[index]},2\n" for index in (3, 1, 0, 2)),
    "a.MRK": "".join(
        f"{number} {310818.25 + time_s} [2408] 0,N 0,E 0,V {1 + time_s / 10_000},Lat 2.0,Lon 500.0,Ellh 0, 0, 0 50,Q\n"
        for number, time_s in enumerate(PHOTO_TIMES_S, 1)
    ),
    "a_events.pos": build_events((-9, 0, 5, 8, 12, 16)),  # two events have no photo
}


@pytest.mark.parametrize("has_gps", [True, False])
@pytest.mark.parametrize("name", GEOTAG_FILES)
def test_geotags_replace_the_position_and_retain_other_tags(tmp_path, name, has_gps):
    (tmp_path / name).write_text(GEOTAG_FILES[name])
    frames, _ = read_frames(write_photos(tmp_path / "photos", has_gps), telemetry=[tmp_path / name])
    assert [frame.pose.lat_deg for frame in frames] == pytest.approx(LATS_DEG, abs=1e-9)
    assert {(frame.pose.height_m, frame.pose.yaw_deg) for frame in frames} == {(60, 7) if has_gps else (None, None)}
    assert frames[1].time_s == (None if name == "a.csv" else START_S + 5.25)


@pytest.mark.parametrize(
    ("name", "text", "has_gps", "message"),
    [
        ("a.csv", GEOTAG_FILES["a.csv"].replace(",2\n", ",3\n"), True, "no geotag matches"),
        ("a_events.pos", build_events((0, 5, 12, 16, 100, 105, 112, 116)), False, "several clock offsets"),
    ],
    ids=["another flight", "ambiguous"],
)
def test_unmatched_geotags_are_an_error(tmp_path, name, text, has_gps, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_frames(write_photos(tmp_path / "photos", has_gps), telemetry=[tmp_path / name])


@pytest.mark.parametrize(
    ("zone", "start", "expected_s"),
    [(None, [], None), ("+03:00", [], START_S), (None, [datetime.fromtimestamp(START_S, timezone.utc)], START_S)],
)
def test_local_log_gives_utc_only_if_the_zone_is_known(tmp_path, zone, start, expected_s):
    rows = "".join(f"2026-03-04 17:20:{second:02d},{1 + second / 10_000},2\n" for second in range(30))
    (tmp_path / "a.csv").write_text(f"time_local,lat,lon\n{rows}")
    photos = write_photos(tmp_path / "photos", zone=zone)
    frames, _ = read_frames(photos, telemetry=[tmp_path / "a.csv"], start=start)
    assert [frame.pose.lat_deg for frame in frames] == pytest.approx(LATS_DEG, abs=1e-9)
    assert (frames[0].time_s, frames[0].pose.height_m) == (expected_s, 60)


def write_subtitled_video(path, zoom_texts, is_embedded):
    times_ms = [1000 * index for index in range(len(zoom_texts))]
    source_path = path.with_name(f"source{path.suffix}") if is_embedded else path
    write_video(source_path, [np.zeros((32, 32, 3), np.uint8)] * len(times_ms), times_ms)
    texts = [f"[latitude: 1.000{index}] [longitude: 2] [rel_alt: 32] {text}" for index, text in enumerate(zoom_texts)]
    cues = (
        f"{index + 1}\n00:00:0{index},000 --> 00:00:0{index + 1},000\n{text}\n\n" for index, text in enumerate(texts)
    )
    source_path.with_suffix(".SRT").write_text("".join(cues))
    if is_embedded:
        with (
            av.open(source_path) as video,
            av.open(source_path.with_suffix(".SRT")) as subtitles,
            av.open(path, "w") as output,
        ):
            streams = [output.add_stream_from_template(container.streams[0]) for container in (video, subtitles)]
            for container, stream in zip((video, subtitles), streams, strict=True):
                for packet in filter(lambda packet: packet.size, container.demux()):
                    packet.stream = stream
                    output.mux(packet)
    return path


@pytest.mark.parametrize(
    ("zoom_texts", "is_embedded"),
    [
        (["[focal_len : 240]", "[focal_len : 480]"], False),
        (["[focal_len: 24.00] [dzoom_ratio: 1.00]", "[focal_len: 30.00] [dzoom_ratio: 1.60]"], False),
        (["[focal_len : 240] [dzoom_ratio: 10000, delta:0]", "[focal_len : 480] [dzoom_ratio: 20000, delta:0]"], False),
        (["DZOOM 1.000", "DZOOM 2.000"], True),
    ],
)
def test_subtitles_give_the_position_and_the_zoom(tmp_path, zoom_texts, is_embedded):
    frames, source = read_frames(write_subtitled_video(tmp_path / "a.mkv", zoom_texts, is_embedded), hfov=90)
    assert [frame.pose.lat_deg for frame in frames] == [1, 1.0001]
    assert [georeference_from_telemetry(frame, source.camera_config).gsd_m for frame in frames] == pytest.approx([2, 1])
    assert "zooms in up to 2.00 times" in source.notes[0]
