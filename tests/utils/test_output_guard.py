"""No command overwrites a file that it did not write."""

import json
import shutil

import pytest

import edgecount
from edgecount.utils import MANIFEST_NAME, check_outputs, record_outputs

USER_TEXT = "image,x,y\nphoto_0000.jpg,10,20\n"
SCENARIO = {"width_px": 320, "height_px": 240, "lines": 1, "line_length": 1}


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(USER_TEXT)
    return path


@pytest.fixture(scope="module")
def flight(tmp_path_factory):
    return edgecount.simulate_flight(tmp_path_factory.mktemp("flight"), **SCENARIO)


def replay_flight(flight, out, **options):
    options = {"labels": flight.labels, "telemetry": flight.telemetry, "hfov": flight.hfov, **options}
    return edgecount.replay(flight.frames, out=out, **options)


@pytest.fixture(scope="module")
def census_directory(tmp_path_factory, flight):
    replay_flight(flight, directory := tmp_path_factory.mktemp("census"), overlay=True)
    return directory


def test_replay_rejects_user_file_at_each_output_name(tmp_path, flight, census_directory):
    names = [name for name in read_files(census_directory) if not name.name.startswith(".")]
    assert len(names) > 12
    for index, name in enumerate(names):
        write_user_file((out := tmp_path / str(index)) / name)
        with pytest.raises(edgecount.InputError, match=name.name):
            replay_flight(flight, out, overlay=True)
        assert (out / name).read_text() == USER_TEXT
        assert not (out / "frames.csv").exists() or name.name == "frames.csv"


@pytest.mark.parametrize("name", ["labels.csv", "truth.csv", "truth.json", "photos/DJI_0001.JPG"])
def test_simulate_rejects_user_file_before_writing(tmp_path, name):
    write_user_file(tmp_path / name)
    files = read_files(tmp_path)
    with pytest.raises(edgecount.InputError, match="would be overwritten"):
        edgecount.simulate_flight(tmp_path, **SCENARIO)
    assert read_files(tmp_path) == files


def test_demo_rejects_user_file_before_simulating(tmp_path):
    path = write_user_file(tmp_path / "report.html")
    with pytest.raises(edgecount.InputError, match=r"report\.html"):
        edgecount.demo(tmp_path)
    assert list(tmp_path.iterdir()) == [path]


def test_count_protects_only_its_output_names(tmp_path, flight):
    photo = flight.frames / "photo_0000.jpg"
    table = write_user_file(tmp_path / "frames.csv")
    with pytest.raises(edgecount.InputError, match=r"frames\.csv"):
        edgecount.count(photo, model="penguin", out=tmp_path, animal_px=6)
    track = table.rename(tmp_path / "track.geojson")
    edgecount.count(photo, model="penguin", out=tmp_path, animal_px=6)
    with pytest.raises(edgecount.InputError, match=r"track\.geojson"):
        edgecount.report_flight(tmp_path)
    assert track.read_text() == USER_TEXT


def test_replay_overwrites_its_outputs_but_not_an_input(tmp_path, flight, census_directory):
    out = shutil.copytree(census_directory, tmp_path / "out")
    (out / "flight.db").unlink()
    with pytest.raises(edgecount.InputError, match=r"detections\.csv: is an input"):
        replay_flight(flight, out, labels=out / "detections.csv")
    assert replay_flight(flight, out, overlay=True).animals == flight.animals


def test_report_backs_up_modified_table(tmp_path, census_directory):
    out = shutil.copytree(census_directory, tmp_path / "out")
    for _ in range(2):
        write_user_file(out / "animals.csv")
        edgecount.report_flight(out)
    assert (out / "animals.csv").read_bytes() == (census_directory / "animals.csv").read_bytes()
    backups = {path.name: path.read_text() for path in out.glob("*.edited*")}
    assert backups == {"animals.edited.csv": USER_TEXT, "animals.edited-2.csv": USER_TEXT}


def test_report_rewrites_run_without_manifest(tmp_path, flight, census_directory):
    out = shutil.copytree(census_directory, tmp_path / "out", ignore=shutil.ignore_patterns(MANIFEST_NAME))
    edgecount.read_telemetry(flight.telemetry, out=out / "track.csv")
    assert edgecount.report_flight(out).summary.animals == flight.animals
    assert not list(out.glob("*.edited*"))


def test_telemetry_replaces_only_its_unmodified_outputs(tmp_path, flight):
    for _ in range(2):
        edgecount.read_telemetry(flight.telemetry, out=tmp_path / "track.csv")
    write_user_file(tmp_path / "track.csv")
    with pytest.raises(edgecount.InputError, match=r"track\.csv: was modified"):
        edgecount.read_telemetry(flight.telemetry, out=tmp_path / "track.csv")
    photo = write_user_file(tmp_path / "site.png")
    with pytest.raises(edgecount.InputError, match=r"site\.png: is not an output of telemetry"):
        edgecount.read_telemetry(flight.telemetry, out=tmp_path / "site.csv")
    assert photo.read_text() == USER_TEXT and not (tmp_path / "site.csv").exists()


def test_interrupted_write_can_be_repeated_only_by_same_command(tmp_path):
    with record_outputs(tmp_path / "live", ["a.csv"], "estimate"):
        write_user_file(tmp_path / "live/a.csv")
        killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    with (killed / MANIFEST_NAME).open("a") as manifest:
        manifest.write('\n["a.csv", "esti')
    check_outputs(killed, ["a.csv"], "estimate")
    with pytest.raises(edgecount.InputError, match="not an output of telemetry"):
        check_outputs(killed, ["a.csv"], "telemetry")


def test_truth_json_has_true_total(flight):
    directory = flight.labels.parent
    expected = len((directory / "truth.csv").read_text().splitlines()) - 1
    assert json.loads((directory / "truth.json").read_text())["animals"] == expected != 300
