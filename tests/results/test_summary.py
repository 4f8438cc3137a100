import numpy as np
import pytest

from edgecount.results import RunAggregates, Summary, build_summary, iter_observations, open_results
from edgecount.storage import FlightDatabase, RunMetadata
from surveys import MODEL, build_lawnmower_route, write_census_run


def read_results(directory):
    with open_results(directory) as database:
        run = RunAggregates(database)
        for observations in iter_observations(database):
            run.add_observations(observations)
        return run, build_summary(database, run)


def test_animal_positions_are_computed_without_writing_a_file(tmp_path):
    points = np.array([10 + 20j, -15 + 50j])
    run, summary = read_results(write_census_run(tmp_path, build_lawnmower_route(1, 60), points))
    assert run.animals.ground_points == pytest.approx(points, abs=0.01)
    assert summary.area_seen_m2 == pytest.approx(100 * 120)
    assert [path.name for path in tmp_path.iterdir()] == ["flight.db"]


def test_an_interrupted_run_is_reported_as_incomplete(tmp_path):
    FlightDatabase.create(tmp_path / "flight.db", ("a",), RunMetadata("count")).close()
    _, summary = read_results(tmp_path)
    assert not summary.complete
    assert [diagnostic.code for diagnostic in summary.diagnostics] == ["incomplete"]
    assert "stopped before its end" in summary.warnings[0]


@pytest.mark.parametrize(
    ("scale_status", "model_overrides", "expected_ending"),
    [
        ("unknown", {}, "animals are taken to be 20 px, as in training; if they are not, give --animal-px"),
        ("unknown", {"animal_px": None}, "animals are taken to be as large as in training"),
        ("untested", {}, "the model was tested on animals of 10 to 40 px"),
        ("untested", {"tested_px": None}, "the model was tested on animals of no size"),
        ("estimated", {}, "estimated from the images: animals are about 20 px"),
        ("estimated", {"tested_px": [30, 40]}, "tested only down to 30 px, and may miss smaller ones"),
    ],
)
def test_scale_diagnostics_have_values_and_text(tmp_path, scale_status, model_overrides, expected_ending):
    overrides = {frame_index: {"scale_status": scale_status} for frame_index in (0, 1)}
    route = build_lawnmower_route(1, 60)
    write_census_run(tmp_path, route, [], frame_overrides=overrides, model=MODEL | model_overrides)
    _, summary = read_results(tmp_path)
    assert [diagnostic.values["frame_count"] for diagnostic in summary.diagnostics[:-1]] == [2]
    assert summary.to_json()["warnings"][0].endswith(expected_ending)


def test_summary_json_has_the_documented_keys_and_parses_as_a_summary(tmp_path):
    _, summary = read_results(write_census_run(tmp_path, build_lawnmower_route(1, 60), [10 + 20j], notes=["A note"]))
    assert " ".join(summary.to_json()) == (
        "command version complete simulated animals animals_by_species surface_count area_seen_m2 boundaries "
        "detections detections_by_species validation frames frames_by_scale estimated_animal_px frames_by_census "
        "events warnings backend precision seconds model settings"
    )
    parsed = Summary.model_validate(summary.to_json())
    assert parsed.warnings[:-1] == ["A note"] and parsed.validation.status == "unchecked"
    assert parsed.to_json() == summary.to_json()
