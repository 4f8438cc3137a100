"""Complete replays of small simulated flights, against their ground truth."""

import json
import shutil
from datetime import datetime

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base

import edgecount
from builders import read_csv_rows, write_image, write_video
from edgecount.cli import format_summary
from edgecount.geometry import CameraConfig, LocalProjection
from edgecount.simulation import generate_colony
from edgecount.simulation.recording import START_TIME_S
from edgecount.sources import snap_to_triggers

PROJECTION = LocalProjection(-63.4, -57)


def simulate_small_flight(directory, **options):
    defaults = {"width_px": 512, "height_px": 384, "line_length": 2, "speed": 4}
    return edgecount.simulate_flight(directory, **{**defaults, **options})


@pytest.fixture(scope="module")
def photo_flight(tmp_path_factory):
    return simulate_small_flight(tmp_path_factory.mktemp("photos"), missed=0.1, seed=3)


@pytest.fixture(scope="module")
def two_line_flight(tmp_path_factory):
    return simulate_small_flight(tmp_path_factory.mktemp("two_lines"), missed=0.1, seed=3, lines=2, line_length=1)


@pytest.fixture(scope="module")
def one_line_flight(tmp_path_factory):
    return simulate_small_flight(tmp_path_factory.mktemp("one_line"), seed=3, lines=1, line_length=1)


@pytest.fixture(scope="module")
def video_flight(tmp_path_factory):
    return simulate_small_flight(tmp_path_factory.mktemp("video"), video=True, fps=2, seed=3, lines=2, speed=6)


def replay_flight(flight, output_directory, frames=None, **options):
    """Replay with the flight's labels, unless `options` has a model."""
    defaults = {"telemetry": flight.telemetry, "hfov": flight.hfov, "start": flight.start}
    if "model" not in options:
        defaults["labels"] = flight.labels
    return edgecount.replay(frames or flight.frames, out=output_directory, **{**defaults, **options})


def read_label_ids(flight):
    return [row["id"] for row in read_csv_rows(flight.labels) if row["id"]]


def project_rows(rows):
    return PROJECTION.lat_lon_to_ground(*np.array([[row["lat"], row["lon"]] for row in rows], float).T)


def measure_position_errors_m(flight, output_directory):
    """For each counted detection, return its animal's position error and reported error radius."""
    truth = {row["id"]: row for row in read_csv_rows(flight.labels.with_name("truth.csv"))}
    animals = read_csv_rows(output_directory / "animals.csv")
    expected, actual = [], []
    for label_id, row in zip(read_label_ids(flight), read_csv_rows(output_directory / "detections.csv"), strict=True):
        if row["animal"]:
            expected.append(truth[label_id])
            actual.append(animals[int(row["animal"]) - 1])
    return np.abs(project_rows(expected) - project_rows(actual)), np.array([float(row["error_m"]) for row in actual])


def compute_accurate_fraction(flight, output_directory, max_error_m=3):
    return np.mean(measure_position_errors_m(flight, output_directory)[0] < max_error_m)


def write_modified_log(flight, path, modify_row):
    """Write the flight's log as CSV, with `modify_row` applied to each row."""
    edgecount.read_telemetry(flight.telemetry, out=path)
    rows = [modify_row(row) for row in read_csv_rows(path)]
    path.write_text("\n".join(",".join(map(str, row)) for row in [rows[0], *(row.values() for row in rows)]))
    return path


def test_each_animal_is_counted_and_mapped_once(run_cli, photo_flight, tmp_path):
    flight = photo_flight
    corners = PROJECTION.ground_to_lat_lon(np.array([-200j, 400 - 200j, 400 + 200j, 200j, -200j]))[:, ::-1].tolist()
    geometry = {"type": "Polygon", "coordinates": [corners]}
    boundary_path = tmp_path / "east.geojson"
    boundary_path.write_text(json.dumps({"type": "Feature", "properties": {"Name": "East"}, "geometry": geometry}))
    options = "--telemetry", flight.telemetry, "--hfov", 60, "--boundary", boundary_path, "--out", tmp_path, "--json"
    status, stdout, _ = run_cli("replay", flight.frames, "--labels", flight.labels, *options)
    summary = json.loads(stdout)
    animals = read_csv_rows(tmp_path / "animals.csv")
    assert status == 0
    assert summary["detections"] > 3 * flight.animals > 1000
    assert summary["animals"] == len(animals) == pytest.approx(flight.animals, rel=0.01)
    assert list(animals[0])[:5] == ["animal", "species", "lat", "lon", "sightings"]

    animal_ids = [row["animal"] for row in read_csv_rows(tmp_path / "detections.csv")]
    assert len(set(zip(read_label_ids(flight), animal_ids, strict=True))) < 1.01 * flight.animals
    assert sum(int(row["sightings"]) for row in animals) == sum(map(bool, animal_ids))
    errors_m, reported_errors_m = measure_position_errors_m(flight, tmp_path)
    assert np.mean(errors_m < 3) > 0.95
    assert np.mean(errors_m < reported_errors_m) > 0.95
    first_feature = json.loads((tmp_path / "animals.geojson").read_text())["features"][0]
    assert first_feature["geometry"]["coordinates"] == [float(animals[0]["lon"]), float(animals[0]["lat"])]

    (east,) = summary["boundaries"]
    assert (east["name"], east["animals"]) == ("East", (project_rows(animals).real > 0).sum())
    assert east["share_covered"] * 400**2 == pytest.approx(summary["area_seen_m2"] / 2, rel=0.15)
    assert (tmp_path / "map.png").exists()


FAST_SURVEY = {"animals": 400, "gsd_cm": 10, "speed": 8}
SNOW_HOVER = {"ground": "snow", "pattern": "hover", "seconds": 130, "animals": 100, "gsd_cm": 20, "speed": 30}
DIFFICULT_FLIGHTS = {
    "hills": ({"relief_m": 30, "gsd_cm": 12, "speed": 9}, 0.03),
    "orbit": ({"pattern": "orbit", "seconds": 25}, 0.01),
    "snow hover": ({**SNOW_HOVER, "missed": 0}, 0.1),
    "dropouts": ({"dropouts": 3, "latency_s": 0.2}, 0.01),
    "walking, one line": ({"ground": "pasture", "walk_speed": 0.5, "animals": 200, "lines": 1, "line_length": 6}, 0.05),
    "walking, three lines": ({"ground": "pasture", "walk_speed": 0.5, **FAST_SURVEY}, 0.08),
    "water": ({"ground": "water", **FAST_SURVEY}, 0.02),
    "snow": ({"ground": "snow", "missed": 0, **FAST_SURVEY}, 0.02),
}


@pytest.mark.parametrize("name", DIFFICULT_FLIGHTS)
@pytest.mark.slow
def test_count_is_within_tolerance_on_difficult_flights(tmp_path, name):
    options, tolerance = DIFFICULT_FLIGHTS[name]
    flight = simulate_small_flight(tmp_path / "flight", **{"missed": 0.1, **options})
    summary = replay_flight(flight, tmp_path / "out")
    assert summary.animals == pytest.approx(flight.animals, rel=tolerance)
    if name in ("snow", "water"):
        assert summary.frames_by_census["registered"] > 10  # by point pattern matching
        assert compute_accurate_fraction(flight, tmp_path / "out", 4) > 0.9


@pytest.mark.slow
def test_second_flight_over_same_ground_adds_no_animals(two_line_flight, tmp_path):
    flight = two_line_flight
    (second_directory := tmp_path / "second").mkdir()
    for path in flight.frames.iterdir():  # with the same timestamp, they would be ignored as duplicates
        content = path.read_bytes().replace(b"2026:01:15 10:", b"2026:01:15 11:")
        (second_directory / f"second_{path.name}").write_bytes(content)

    def delay_and_shift(row):
        return {**row, "time_utc": row["time_utc"].replace("T10", "T11"), "lat": float(row["lat"]) + 2e-5}

    logs = [flight.telemetry, write_modified_log(flight, tmp_path / "second.csv", delay_and_shift)]
    starts = [flight.start, flight.start.replace("T10", "T11")]
    directories = [flight.frames, second_directory]
    single = replay_flight(flight, tmp_path / "single", model="penguin")
    double = replay_flight(flight, tmp_path / "double", directories, model="penguin", telemetry=logs, start=starts)
    assert double.detections == 2 * single.detections
    assert double.animals == pytest.approx(single.animals, rel=0.005)
    assert single.animals == pytest.approx(flight.animals, rel=0.02)


def reverse_yaw(row, should_reverse):
    return {**row, "yaw_deg": float(row["yaw_deg"]) + (180 if should_reverse else 0)}


@pytest.mark.parametrize(
    "modify_row, expected_warning",
    [
        (lambda row: reverse_yaw(row, float(row["time_s"]) > 25), "contradict the recorded heading"),
        (lambda row: reverse_yaw(row, float(row["time_s"]) < 25), "contradict the recorded heading"),
        (lambda row: {**row, "relative_alt_m": 35}, "theirs is taken from the images"),
        (lambda row: {key: row[key] for key in ("time_utc", "lat", "lon")}, ""),
    ],
    ids=["late yaw reversed", "early yaw reversed", "wrong height", "positions only"],
)
@pytest.mark.slow
def test_images_correct_wrong_telemetry(two_line_flight, tmp_path, modify_row, expected_warning):
    log_path = write_modified_log(two_line_flight, tmp_path / "log.csv", modify_row)
    summary = replay_flight(two_line_flight, tmp_path / "out", telemetry=log_path)
    assert summary.animals == pytest.approx(two_line_flight.animals, rel=0.01)
    assert compute_accurate_fraction(two_line_flight, tmp_path / "out") > 0.95
    assert expected_warning in " ".join(summary.warnings)
    gsds_m = [float(row["gsd_m"] or "nan") for row in read_csv_rows(tmp_path / "out/frames.csv")[5:]]
    assert np.median(gsds_m) == pytest.approx(0.05, rel=0.12)


@pytest.mark.parametrize(
    "options, expected_warning", [({"hfov": 28}, "--hfov should be about"), ({"gsd_cm": 20}, "--gsd-cm")]
)
def test_model_runs_at_measured_gsd_from_first_frame(one_line_flight, tmp_path, options, expected_warning):
    summary = replay_flight(one_line_flight, tmp_path, model="penguin", **options)
    assert summary.animals == pytest.approx(one_line_flight.animals, rel=0.02)
    assert expected_warning in " ".join(summary.warnings)
    first_gsd_m = float(read_csv_rows(tmp_path / "frames.csv")[0]["gsd_m"])
    assert first_gsd_m == pytest.approx(0.05, rel=0.19)  # one step of the scale factor


def test_coarser_photos_do_not_lower_the_count(tmp_path):
    ground = generate_colony((900, 720), 1)[0]
    low = [ground[240:480, left_px : left_px + 300] for left_px in (260, 300, 340)]
    high = [np.asarray(Image.fromarray(np.roll(ground, 6 * step, axis=1)).reduce(3)) for step in range(5)]
    totals = {}
    for name, photos in (("low", low), ("mixed", low + high)):
        for index, pixels in enumerate(photos):
            write_image(tmp_path / f"{name}/{index}.png", pixels)
        summary = edgecount.replay(tmp_path / name, model="penguin", animal_px=6, out=tmp_path / f"{name}-out")
        totals[name] = summary.animals
    assert totals["mixed"] >= totals["low"] > 20


def test_frames_on_the_ground_are_excluded(one_line_flight, tmp_path):
    landed = {"lat": -63.4, "lon": -57, "relative_alt_m": 0.2}
    log_path = write_modified_log(one_line_flight, tmp_path / "log.csv", lambda row: {**row, **landed})
    summary = replay_flight(one_line_flight, tmp_path / "out", telemetry=log_path)
    assert summary.animals is None
    assert f"{one_line_flight.frame_count} frames were taken on the ground" in summary.warnings[0]


def test_oblique_view_without_attitude_is_reported_and_not_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr("edgecount.simulation.recording.CameraConfig", lambda: CameraConfig(mount_deg=(0, -55, 0)))
    flight = simulate_small_flight(tmp_path / "flight", lines=1, line_length=4)
    columns = ("time_utc", "lat", "lon", "relative_alt_m")
    log_path = write_modified_log(flight, tmp_path / "log.csv", lambda row: {key: row[key] for key in columns})
    summary = replay_flight(flight, tmp_path / "out", telemetry=log_path)
    assert any("off straight down" in warning for warning in summary.warnings)
    assert {row["lat"] for row in read_csv_rows(tmp_path / "out/animals.csv")} == {""}
    replay_flight(flight, tmp_path / "with_pitch", mount_pitch=-55)
    assert compute_accurate_fraction(flight, tmp_path / "with_pitch") > 0.95


@pytest.mark.slow
def test_video_is_synchronized_by_image_motion(video_flight, tmp_path):
    summary = replay_flight(video_flight, tmp_path, model="penguin", start=None)
    first_time = read_csv_rows(tmp_path / "frames.csv")[0]["time_utc"].replace("Z", "+00:00")
    assert datetime.fromisoformat(first_time).timestamp() == pytest.approx(START_TIME_S, abs=0.25)
    assert any("By the motion in the images" in warning for warning in summary.warnings)
    assert summary.animals == pytest.approx(video_flight.animals, rel=0.02)


def test_image_motion_corrects_wrong_camera_clock(two_line_flight, tmp_path):
    (tmp_path / "photos").mkdir()
    for path in two_line_flight.frames.iterdir():
        with Image.open(path) as image:
            exif = image.getexif()
            tags = exif.get_ifd(IFD.Exif)
            tags[Base.DateTimeOriginal] = tags[Base.DateTimeOriginal].replace("10:3", "17:4")
            image.save(tmp_path / "photos" / path.name, exif=exif, quality=95)
    summary = replay_flight(two_line_flight, tmp_path / "out", tmp_path / "photos", start=None)
    assert any("-25,800." in warning or "-25,799." in warning for warning in summary.warnings)
    assert summary.animals == pytest.approx(two_line_flight.animals, rel=0.01)


def test_subtitle_sidecar_is_discovered(video_flight, tmp_path):
    video_path = shutil.copy(video_flight.frames, tmp_path / "flight.mp4")
    cues = [
        f"1\n00:00:{time_s - START_TIME_S:06.3f} --> 0\n"
        f"[latitude: {lat:.6f}] [longitude: {lon:.6f}] [rel_alt: {height_m}]\n"
        for time_s, lat, lon, height_m, _ in edgecount.read_telemetry(video_flight.telemetry).trajectory.fixes
        if time_s >= START_TIME_S
    ]
    (tmp_path / "flight.SRT").write_text("\n".join(cues))
    summary = replay_flight(video_flight, tmp_path / "out", video_path, telemetry=None, start=None)
    assert summary.animals == pytest.approx(video_flight.animals, rel=0.01)
    assert summary.frames["tagged"] == summary.frames["used"]
    assert compute_accurate_fraction(video_flight, tmp_path / "out") > 0.95
    assert read_csv_rows(tmp_path / "out/frames.csv")[0]["time_utc"] == ""


@pytest.mark.parametrize("has_birds", [True, False])
@pytest.mark.slow
def test_false_positives_do_not_accumulate_in_a_hover(tmp_path, has_birds):
    ground, true_xy = generate_colony((384, 256), 1, None if has_birds else (0, 0, 0, 0))
    colony, colony_xy = generate_colony((384, 256), 1)
    bird_x, bird_y = colony_xy[len(colony_xy) // 2].astype(int)
    rng = np.random.default_rng(0)
    frames = [ground.copy() for _ in range(40)]
    for frame in frames:  # each frame has eight birds that are in no other frame
        for x, y in rng.integers(20, (360, 230), (8, 2)):
            frame[y - 4 : y + 5, x - 4 : x + 5] = colony[bird_y - 4 : bird_y + 5, bird_x - 4 : bird_x + 5]
    video_path = write_video(tmp_path / "a.mp4", frames, range(0, 12_000, 300))
    summary = edgecount.replay(video_path, model="penguin", out=tmp_path / "out")
    assert summary.detections > 40 * len(true_xy) + 30
    assert summary.animals == pytest.approx(len(true_xy), abs=0.02 * len(true_xy))


def test_marine_census_counts_animals_detected_once(tmp_path):
    flight = simulate_small_flight(tmp_path / "flight", ground="water", animals=12, lines=1, line_length=12, missed=0.5)
    surfaced_count = len(set(read_label_ids(flight)))
    summary = replay_flight(flight, tmp_path / "out", marine=True)
    assert summary.animals == pytest.approx(surfaced_count, abs=1)
    assert summary.detections > 1.4 * surfaced_count
    assert summary.surface_count
    assert "at the surface" in format_summary(summary)[0]


def test_unregistered_video_without_positions_gives_no_total(tmp_path):
    frames = [generate_colony((256, 192), seed)[0] for seed in range(6)]
    video_path = write_video(tmp_path / "a.mp4", frames, range(0, 1800, 300))
    summary = edgecount.replay(video_path, model="penguin", out=tmp_path / "out")
    assert summary.animals is None
    assert summary.detections > 100
    assert "cannot be counted once" in summary.warnings[0]


def test_missed_trigger_does_not_shift_later_photos():
    triggers_s = np.array([0, 2, 4, 6, 8, 10, 12]) + 0.37
    assert snap_to_triggers([0, 2, 6, 8, 12], triggers_s) == pytest.approx([0.37, 2.37, 6.37, 8.37, 12.37])
    assert snap_to_triggers([0, 2, 4, 6, 8], np.delete(triggers_s, 1)) == pytest.approx([0.37, 2.37, 4.37, 6.37, 8.37])


def test_real_thermal_flight_has_17_sheep(real_data_directory, tmp_path):
    directory = real_data_directory / "flights/thermal-sheep"
    summary = edgecount.replay(directory, labels=directory / "boxes.csv", out=tmp_path)
    assert (summary.detections, summary.animals) == (174, 17)  # 7 of the 181 labels are duplicates


def test_real_flight_reports_wrong_headings(real_data_directory, tmp_path):
    summary = edgecount.replay(real_data_directory / "flights/brighton-beach", model="penguin", out=tmp_path)
    assert any("contradict the recorded heading of 3 frames" in warning for warning in summary.warnings)


def test_80_percent_overlap_counts_each_animal_once(tmp_path):
    flight = simulate_small_flight(tmp_path, forward_overlap=0.8, side_overlap=0.8, lines=2, line_length=1)
    summary = replay_flight(flight, tmp_path / "out")
    assert summary.detections > 6 * flight.animals
    assert summary.animals == flight.animals


@pytest.mark.parametrize("animal_count", [0, 1])
def test_outputs_are_written_for_zero_or_one_animal(tmp_path, animal_count):
    flight = simulate_small_flight(tmp_path, ground="pasture", animals=animal_count, lines=1, line_length=1)
    assert replay_flight(flight, tmp_path / "out").animals == animal_count
    assert len(read_csv_rows(tmp_path / "out/animals.csv")) == animal_count
    assert len(json.loads((tmp_path / "out/animals.geojson").read_text())["features"]) == animal_count


def test_keyframe_selection_gives_same_count_as_every_frame(tmp_path):
    flight = simulate_small_flight(tmp_path, video=True, lines=1, line_length=1)
    keyframes = replay_flight(flight, tmp_path / "keyframes", model="penguin")
    all_frames = replay_flight(flight, tmp_path / "all_frames", model="penguin", every_frame=True)
    assert all_frames.frames["used"] == flight.frame_count == keyframes.frames["used"] + keyframes.frames["skipped"]
    assert 15 <= keyframes.frames["used"] <= 20  # two frame lengths, in steps of 12% of one
    assert keyframes.animals == pytest.approx(all_frames.animals, rel=0.01)
    assert keyframes.animals > 100
    skipped_rows = [row for row in read_csv_rows(tmp_path / "keyframes/frames.csv") if row["status"] == "skipped"]
    assert {(row["count"], bool(row["lat"])) for row in skipped_rows} == {("", True)}
