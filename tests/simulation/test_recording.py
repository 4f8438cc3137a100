"""A seed fixes a simulated flight, so that published benchmarks can be repeated."""

import json
from dataclasses import asdict

import pytest

import edgecount
from builders import read_csv_rows

OPTIONS = {"width_px": 160, "height_px": 160, "lines": 1, "line_length": 1, "ground": "pasture", "animals": 6}


def test_seed_gives_the_flight_that_858f6bc_simulated(tmp_path):
    flight = edgecount.simulate_flight(tmp_path, seed=5, walk_speed=0.5, missed=0.3, dropouts=1, **OPTIONS)
    labels = [row for row in read_csv_rows(flight.labels) if row["id"]]
    assert (flight.animals, flight.frame_count, len(labels)) == (6, 7, 14)
    assert (float(labels[-1]["x"]), float(labels[-1]["y"])) == pytest.approx((111.12, 152.90), abs=0.011)


def test_json_keys_are_unchanged(tmp_path):
    flight = edgecount.simulate_flight(tmp_path, **OPTIONS)
    assert " ".join(asdict(flight)) == "frames telemetry labels start hfov animals frame_count"
    assert " ".join(json.loads((tmp_path / "truth.json").read_text())) == (
        "simulated start pattern video ground mosaic seed width_px height_px hfov gsd_cm fps lines line_length "
        "forward_overlap side_overlap speed seconds relief_m walk_speed animals gps_drift_m heading_error tilt_error "
        "latency_s dropouts missed animals_option"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ground": "colony", "walk_speed": 1}, "--walk-speed needs --ground"),
        ({"relief_m": 100}, "--relief-m is too large"),
        ({"line_length": 200}, "would exceed 30,000 px"),
    ],
)
def test_inconsistent_options_are_rejected(tmp_path, options, message):
    with pytest.raises(edgecount.InputError, match=message):
        edgecount.simulate_flight(tmp_path, **{**OPTIONS, **options})
