# ruff: noqa: E501
"""Property-based tests and fuzzing. The examples are generated from a fixed seed."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from pymavlink.dialects.v20 import ardupilotmega as mavlink

import edgecount
from builders import read_csv_rows, write_image
from edgecount.datasets import read_labelled_directory
from edgecount.detection import plan_tiles
from edgecount.geometry import (
    Camera,
    CameraConfig,
    Georeference,
    LocalProjection,
    euler_to_rotation,
    read_boundaries,
    read_calibration,
)
from edgecount.inference import TilingConfig
from edgecount.media import read_photo
from edgecount.onboard import VehicleState, compute_pose_watermark_s
from edgecount.simulation import write_tlog
from edgecount.structures import Pose
from edgecount.telemetry import read_log
from edgecount.utils import read_yaml

hypothesis_settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=120, suppress_health_check=list(HealthCheck)
)


@hypothesis_settings
@given(
    st.tuples(*[st.integers(1, 700)] * 2), st.sampled_from([8, 32]), st.integers(0, 3), st.integers(1, 6), st.booleans()
)
def test_tiling_covers_each_pixel_once(size_wh, align_px, margin, interior, is_fixed):
    tiling = TilingConfig(
        tile_px=align_px * (2 * margin + interior), margin_px=align_px * margin, align_px=align_px, fixed=is_fixed
    )
    coverage_counts = np.zeros(size_wh[::-1], int)
    for tile in plan_tiles(size_wh, tiling):
        left, top, right, bottom = tile.interior_xyxy
        coverage_counts[top:bottom, left:right] += 1
        assert tile.xyxy[0] <= left < right <= tile.xyxy[2] and tile.xyxy[1] <= top < bottom <= tile.xyxy[3]
    assert (coverage_counts == 1).all()


@hypothesis_settings
@given(st.floats(-89.9, 89.9), st.floats(-180, 180), st.floats(5, 2000), *[st.floats(-0.4, 0.4)] * 2, st.floats(-4, 4))
def test_projection_round_trips(lat_deg, lon_deg, height_m, roll, pitch, yaw):
    camera = Camera((4000, 3000), (3500, 3500), (1990, 1510))
    projection = LocalProjection(lat_deg, lon_deg)
    ned_from_camera = euler_to_rotation(roll, pitch, yaw) @ CameraConfig().body_from_camera
    georeference = Georeference(camera, ned_from_camera, projection, 30 - 70j, height_m, 2, 0.1)
    restored = Georeference.from_json(georeference.to_json())
    lat_lon = projection.ground_to_lat_lon(georeference.image_to_ground(camera.outline_xy))
    actual_xy = restored.ground_to_image(restored.projection.lat_lon_to_ground(*lat_lon.T))
    assert actual_xy == pytest.approx(camera.outline_xy, abs=0.01)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_census_is_unchanged_by_a_repeated_frame(tmp_path, seed):
    scenario = {"width_px": 400, "height_px": 300, "lines": 2, "line_length": 1.2, "missed": 0.1, "seed": seed}
    flight = edgecount.simulate_flight(tmp_path, **scenario)
    options = {"telemetry": flight.telemetry, "hfov": flight.hfov, "start": flight.start}
    detectors = {"labels": flight.labels, "model": "penguin"}
    expected = {
        name: edgecount.replay(flight.frames, out=tmp_path / f"original-{name}", **options, **{name: value}).animals
        for name, value in detectors.items()
    }
    rows = flight.labels.read_text().splitlines(keepends=True)
    for photo in np.random.default_rng(seed).choice(sorted(flight.frames.iterdir()), 4, replace=False):
        # Another name and other bytes, or it would be skipped as a copy and never reach the census.
        copy = photo.with_stem(f"again-{int(photo.stem[-4:])}")
        copy.write_bytes(photo.read_bytes() + b"\0")
        rows += [row.replace(photo.name, copy.name) for row in rows if row.startswith(photo.name)]
    flight.labels.write_text("".join(rows))
    for name, value in detectors.items():
        summary = edgecount.replay(flight.frames, out=tmp_path / f"repeated-{name}", **options, **{name: value})
        assert summary.animals == expected[name] > 50
        assert len(read_csv_rows(tmp_path / f"repeated-{name}/frames.csv")) == flight.frame_count + 4


def read_labels(path):
    return read_labelled_directory(path.parent)


def read_transects(path):
    return edgecount.estimate_population(path, area_km2=100)


RING = [[10, 50], [11, 50], [11, 51], [10, 50]]
SAMPLES = {
    "points.csv": (read_labels, "image,x,y,w,h,species\na.jpg,10.5,20,4,4,seal\na.jpg,30,40,5,6,seal\n"),
    "a.txt": (read_labels, "0 0.5 0.5 0.1 0.1\n1 0.1 0.1 0.2 0.1 0.2 0.3\n"),
    "coco.json": (read_labels, '{"images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 80}], "categories": [{"id": 2, "name": "seal"}], '
        '"annotations": [{"image_id": 1, "category_id": 2, "bbox": [1, 2, 3, 4]}]}'),
    "a.json": (read_labels, '{"imageWidth": 100, "imageHeight": 80, "shapes": [{"label": "seal", "points": [[1, 2], [5, 6]], "group_id": 1}]}'),
    "a.pnt": (read_labels, '{"classes": ["seal"], "points": {"a.jpg": {"seal": [{"x": 1, "y": 2}]}}}'),
    "a.xml": (read_labels, "<annotation><size><width>100</width><height>80</height></size><object><name>seal</name><bndbox>"
        "<xmin>1</xmin><ymin>2</ymin><xmax>5</xmax><ymax>6</ymax></bndbox></object></annotation>"),
    "track.csv": (read_log, "time_utc,lat,lon,relative_alt_m,yaw_deg\n2026-01-15T10:30:00Z,-63.4,-57,60,10\n2026-01-15T10:30:01Z,-63.5,-57,61,12\n"),
    "a.srt": (read_log, "1\n00:00:00,000 --> 00:00:00,033\n[latitude: 50.1234] [longitude: 8.5678] [rel_alt: 60.1] GPS(8.5,50.1,19)\n"),
    "transects.csv": (read_transects, "transect,area_km2,count\nA,2.5,12\nB,3,0\nC,1.5,7\n"),
    "config.yaml": (read_yaml, "model: penguin\nhfov: 70.5\nstart: [2026-01-15T10:30:00Z]\nnetwork: &a {widths: [1, 2]}\nagain: *a\n"),
    "area.geojson": (read_boundaries, json.dumps({"type": "Feature", "properties": {"name": "a"}, "geometry": {"type": "Polygon", "coordinates": [RING]}})),
    "area.kml": (read_boundaries, "<kml><Placemark><Polygon><outerBoundaryIs><LinearRing><coordinates>10,50 11,50 11,51 10,50"
        "</coordinates></LinearRing></outerBoundaryIs></Polygon></Placemark></kml>"),
}  # fmt: skip
INSERTIONS = [b"", b"-", b"1e999", b"9" * 400, b"nan", b"NaN", b"null", b"[]", b"{}"]
INSERTIONS += [b'"', b",", b";", b"\n", b"\0", b"\xff", b":", b"*", b"0"]
# Each mutation is an offset, the number of bytes to delete there, and the bytes to insert.
MUTATIONS = st.lists(
    st.tuples(st.integers(0, 10**6), st.integers(0, 6), st.sampled_from(INSERTIONS) | st.binary(max_size=4)),
    min_size=1,
    max_size=3,
)


def apply_mutations(content, mutations, max_offset=None):
    for offset, deleted_count, insertion in mutations:
        offset %= max_offset or len(content) + 1
        content = content[:offset] + insertion + content[offset + deleted_count :]
    return content


@pytest.mark.parametrize("name", SAMPLES)
def test_a_corrupted_text_file_is_read_or_raises_input_error(tmp_path, name):
    read_file, text = SAMPLES[name]
    path = tmp_path / name
    write_image(tmp_path / "a.jpg")
    path.write_text(text)
    assert read_file(path)

    @hypothesis_settings
    @given(MUTATIONS)
    def check_mutated_file(mutations):
        path.write_bytes(apply_mutations(text.encode(), mutations))
        try:
            read_file(path)
        except edgecount.InputError as error:
            assert str(error)

    check_mutated_file()


@hypothesis_settings
@given(MUTATIONS)
def test_a_corrupted_log_photo_or_calibration_is_read_or_raises_input_error(tmp_path, mutations):
    write_tlog(log := tmp_path / "a.tlog", [(1.8e9 + second, Pose(10, 20, 30, 0, 0, 0)) for second in range(3)])
    gps = {1: "S", 2: (63.0, 24.0, 0.0), 3: "W", 4: (57.0, 0.0, 0.0), 6: 70.0}
    camera = {36867: "2026:01:15 10:30:00", 36881: "+01:00", 37521: "25", 41989: 24, 40962: 100, 40963: 80}
    photo = write_image(tmp_path / "a.jpg", camera=camera, gps=gps, orientation=6)
    log.write_bytes(apply_mutations(log.read_bytes(), mutations))
    substitutions = [(offset, len(insertion[:2]), insertion[:2]) for offset, _, insertion in mutations]
    photo.write_bytes(apply_mutations(photo.read_bytes(), substitutions, max_offset=330))
    frame = read_photo(photo).frame
    with suppress(edgecount.InputError):
        assert frame.load().shape[1::-1] == frame.size_wh
    with suppress(edgecount.InputError):
        assert read_log(log).fixes[:, 1:3].tolist()[0] == [10, 20]  # a checksum guards each message
    with pytest.raises(edgecount.InputError):
        read_calibration(log)


@hypothesis_settings
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 2, 22, 24, 30, 33, 111, 112, 124, 132, 136, 148, 158, 180, 253, 263, 285]),
            st.binary(min_size=255, max_size=255),
        ),
        max_size=12,
    )
)
def test_no_message_from_the_autopilot_stops_a_flight(messages):
    vehicle = VehicleState()
    mav = mavlink.MAVLink(None, 1, 1)
    vehicle.handle_message(mav.decode(bytearray(mav.heartbeat_encode(2, 3, 0, 0, 0).pack(mav))), 0)
    for index, (message_id, payload) in enumerate(2 * messages):
        message_class = mavlink.mavlink_map[message_id]
        packed = mavlink.MAVLink_message(message_id, message_class.msgname)._pack(
            mav, message_class.crc_extra, payload[: message_class.unpacker.size]
        )
        vehicle.handle_message(mav.decode(bytearray(packed)), 100 + index / 10)
    trajectory = vehicle.get_trajectory(100, 102)
    assert 90 < compute_pose_watermark_s(trajectory, 102) <= 102
    pose = trajectory.interpolate_pose(100.5)
    assert pose is None or abs(pose.lat_deg) <= 90


@pytest.mark.parametrize(
    "text, message",
    [
        ("a: " + "[" * 30 + "]" * 30, "nested more than 20"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested more than 20"),
        ("a: &a [*a]", "nested more than 20"),
        (
            "k0: &k0 {a: 1}\n"
            + "".join(f"k{level}: &k{level} {{<<: [{f'*k{level - 1},' * 30}]}}\n" for level in range(1, 9)),
            "over 100,000 values",
        ),
        ("#" * 1_000_001, "larger than 1,000,000 bytes"),
    ],
    ids=["deep", "very deep", "recursive", "alias expansion", "long"],
)
def test_a_config_beyond_the_limits_is_rejected(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(edgecount.InputError, match=message):
        read_yaml(tmp_path / "a.yaml")
