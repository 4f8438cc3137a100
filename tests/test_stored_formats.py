"""Every released file format still opens. The samples in stored/ were written by releases, and never change."""

import json
import shutil
import sqlite3
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

import edgecount
from builders import read_csv_rows, write_image
from edgecount.inference import load_model
from edgecount.results import FlightResults
from edgecount.review import ReviewState
from edgecount.review.sampling import ReviewSample
from edgecount.storage import FlightDatabase, migrations

STORED_DIRECTORY = Path(__file__).with_name("stored")
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs the train extra")


@pytest.mark.parametrize("version", range(1, migrations.FORMAT_VERSION + 1))
def test_each_flight_format_reproduces_its_animals(tmp_path, version):
    shutil.copy(STORED_DIRECTORY / f"flight-{version}.db", tmp_path / "flight.db")
    summary = edgecount.report_flight(tmp_path).summary
    expected_rows = read_csv_rows(STORED_DIRECTORY / f"flight-{version}-animals.csv")
    assert summary.animals == len(expected_rows) > 5
    assert summary.detections == len(read_csv_rows(tmp_path / "detections.csv"))
    for expected, row in zip(expected_rows, read_csv_rows(tmp_path / "animals.csv"), strict=True):
        assert (row["species"], row["sightings"]) == (expected["species"], expected["sightings"])
        for key in ("lat", "lon"):
            assert float(row[key]) == pytest.approx(float(expected[key]), abs=1e-7)


def test_a_partly_reviewed_flight_keeps_its_decisions(tmp_path):
    """The sample has accepted, rejected and relabelled animals, an addition, a removed addition and an undone step."""
    shutil.copy(STORED_DIRECTORY / "reviewed-2.db", tmp_path / "flight.db")
    review = edgecount.report_flight(tmp_path).review.to_json()
    assert read_csv_rows(tmp_path / "checked.csv") == read_csv_rows(STORED_DIRECTORY / "reviewed-2-checked.csv")
    assert {name: metrics["checked"] for name, metrics in review["species"].items()} == {"sheep": 67, "goat": 1}
    assert review["state"] == "partly reviewed"


def test_a_partly_reviewed_flight_keeps_its_random_sample(tmp_path):
    shutil.copy(STORED_DIRECTORY / "reviewed-2.db", tmp_path / "flight.db")
    with FlightDatabase.open(tmp_path / "flight.db") as database:
        sample = ReviewSample(FlightResults(database))
    expected = json.loads((STORED_DIRECTORY / "reviewed-2-sample.json").read_text())
    assert [stratum.tolist() for stratum in sample.animal_strata] == expected["animals"]
    frame_strata = [[list(sample.frame_parts[index]) for index in stratum] for stratum in sample.legacy_strata]
    assert frame_strata == expected["frame_strata"]


def test_a_labelling_database_keeps_its_annotations(tmp_path):
    shutil.copy(STORED_DIRECTORY / "labelling-2.db", tmp_path / "labelling.db")
    for index in range(3):
        write_image(tmp_path / f"photo_{index:04d}.jpg", size_wh=(480, 320))
    with edgecount.open_review(tmp_path), FlightDatabase.open(tmp_path / "labelling.db") as database:
        state = ReviewState(FlightResults(database), database.read_decisions())
    assert [frame.size_wh for frame in state.results.frames] == [(480, 320)] * 3
    assert set(state.searched_parts) == {(0, 0), (1, 0)}
    assert [(label.frame_index, label.species, label.x, label.y, label.w) for label in state.additions.values()] == [
        (0, "sheep", 100.5, 80.25, None),
        (0, "goat", 300, 200, 20),
        (2, "sheep", 50, 60, None),
    ]


def test_an_old_flight_on_a_read_only_disk_opens_without_modification(tmp_path, monkeypatch):
    shutil.copy(STORED_DIRECTORY / "flight-1.db", path := tmp_path / "flight.db")
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda file, **_: connect(file and f"{file.as_uri()}?mode=ro", uri=True))
    with FlightDatabase.open(path) as database:
        assert len(database.read_animals()) == 12 and len(list(database.iter_frame_rows())) == 18
    assert path.read_bytes() == (STORED_DIRECTORY / "flight-1.db").read_bytes()


def test_an_old_model_counts(tmp_path, colony):
    summary = edgecount.count(
        write_image(tmp_path / "a.png", colony[0]), model=STORED_DIRECTORY / "model-1.onnx", out=tmp_path / "out"
    )
    assert summary.detections == pytest.approx(len(colony[1]), rel=0.02)


class InterruptAfterSave(edgecount.Progress):
    def __init__(self, directory):
        self.checkpoint_path = directory / "last.pt"

    def advance(self, done, total, status):
        if self.checkpoint_path.read_bytes() != (STORED_DIRECTORY / "unfinished-1.pt").read_bytes():
            raise KeyboardInterrupt


@needs_torch
def test_an_old_checkpoint_exports_and_an_old_run_resumes(tmp_path, labelled_directory, monkeypatch):
    import edgecount_export
    import edgecount_training

    monkeypatch.setattr("edgecount_training.engine.trainer._CHECKPOINT_INTERVAL_S", 0)
    exported = edgecount_export.export(STORED_DIRECTORY / "checkpoint-1.pt", tmp_path / "a.onnx")
    assert exported.thresholds["fp32"] == load_model(STORED_DIRECTORY / "model-1.onnx").info.thresholds["fp32"]
    shutil.copy(STORED_DIRECTORY / "unfinished-1.pt", tmp_path / "last.pt")
    with pytest.raises(KeyboardInterrupt):  # the checkpoint that this release then saves must resume too
        edgecount_training.train(
            STORED_DIRECTORY / "small.yaml", labelled_directory, tmp_path, progress=InterruptAfterSave(tmp_path)
        )
    assert (
        edgecount_training.train(STORED_DIRECTORY / "small.yaml", labelled_directory, tmp_path).info.validation["fp32"][
            "f1"
        ]
        > 0.95
    )


def test_a_newer_flight_or_model_is_rejected_with_its_format_version(tmp_path):
    shutil.copy(STORED_DIRECTORY / "flight-1.db", tmp_path / "flight.db")
    with closing(sqlite3.connect(tmp_path / "flight.db")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(edgecount.InputError, match="flight format 99 is newer"):
        edgecount.report_flight(tmp_path)
    proto = load_model(STORED_DIRECTORY / "model-1.onnx").proto
    proto.metadata_props[0].value = json.dumps({"format_version": 99})
    (tmp_path / "a.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(edgecount.InputError, match="model format 99 is newer"):
        load_model(tmp_path / "a.onnx")


@needs_torch
def test_a_newer_checkpoint_is_rejected_with_its_format_version(tmp_path):
    import torch

    from edgecount_training.checkpoint import load_checkpoint

    torch.save({"format_version": 99}, tmp_path / "a.pt")
    with pytest.raises(edgecount.InputError, match="checkpoint format 99 is newer"):
        load_checkpoint(tmp_path / "a.pt")
