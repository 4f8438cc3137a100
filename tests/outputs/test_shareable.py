import html
import re

import numpy as np
import pytest

import edgecount
from edgecount.outputs.shareable import select_review, select_summary
from edgecount.review import IntervalEstimate, ReviewMetrics, SampleProgress, SpeciesReviewMetrics
from surveys import MODEL, SURVEY_PROJECTION, build_lawnmower_route, write_census_run

SITE = "Cape Crozier east"
VALIDATION = {"f1": 0.8341, "mae": 29.244, "total_error": -0.0247, "labelled": 22136.0, "detected": 21589.0}


def render_reports(directory, **run_options):
    """Return the text of the full report and of the no-coordinates report."""
    edgecount.report_flight(
        write_census_run(directory, build_lawnmower_route(2, 150), [10 + 20j], **run_options), no_coordinates=True
    )
    pages = ((directory / name).read_text("utf-8") for name in ("report.html", "report-no-coordinates.html"))
    return [html.unescape(page) for page in pages]


def test_no_name_time_or_free_text_reaches_the_shareable_report(tmp_path):
    ring = SURVEY_PROJECTION.ground_to_lat_lon(np.array([0, 400, 400 + 100j, 0]))[:, ::-1].tolist()
    full, shareable = render_reports(
        tmp_path / SITE,
        image=f"{SITE} 1.jpg",
        model={**MODEL, "name": f"{SITE} model", "recipe": SITE, "credit": f"Imagery of {SITE}"},
        backend=SITE,
        notes=[f"{SITE} video starts late"],
        census_notes=[f"{SITE} did not register"],
        settings={"paths": [f"{SITE} photos"], "telemetry": SITE},
        boundaries=[{"name": f"{SITE} colony", "geometry": {"type": "Polygon", "coordinates": [ring]}}],
    )
    for text in ("model", "video starts late", "did not register", "photos", "colony"):
        assert f"{SITE} {text}" in full
    assert "2023-11-14" in full and "22:13" in full
    assert not re.search(r"Crozier|2023|22:13|34\.8|-2\.3", shareable)
    assert "omits the text of the run's warnings (3)" in shareable


def test_the_shareable_report_states_the_limits_from_counts(tmp_path):
    overrides = {3: {"status": "failed", "error": SITE}, 4: {"status": "dropped"}, 5: {"scale_status": "untested"}}
    events = {"camera blank": {"count": 2, "seconds": 7.5}}
    full, shareable = render_reports(
        tmp_path, frame_overrides=overrides, event_totals=events, settings={"marine": True}
    )
    assert "1 frames could not be read" in full  # although the event's warning also has the word "failed"
    for limit in ("could not be read", "were dropped", "not tested on", "surface count", "blank, 2 times, for 7.5 s"):
        assert limit in shareable
    assert SITE not in shareable


def test_unlisted_fields_and_events_are_omitted(tmp_path):
    summary = edgecount.report_flight(write_census_run(tmp_path, build_lawnmower_route(1, 60), [])).summary.to_json()
    summary |= {"site": SITE, "events": {SITE: {"count": 1, "seconds": 0}}}
    assert SITE not in str(select_summary(summary))


@pytest.mark.parametrize("status", ["partly reviewed", "corrected", "fully reviewed"])
def test_the_review_metrics_are_rebuilt_from_their_numbers(status):
    corrected = None if status == "partly reviewed" else IntervalEstimate(1200, 30, 50, 90)
    species = SpeciesReviewMetrics(
        1100, 1090, corrected, IntervalEstimate(0.9, 0.01, 0.02, 0.01), IntervalEstimate(0.8)
    )
    review = ReviewMetrics(status, {"seal": species}, SampleProgress(48, 0), SampleProgress(8, 0)).to_json()
    expected_lines = review["species"]["seal"]["lines"]
    review["standing"], review["species"]["seal"]["lines"] = SITE, [SITE]
    shareable = select_review(review)
    assert shareable["species"]["seal"]["lines"] == expected_lines and SITE not in str(shareable)


@pytest.mark.parametrize(
    ("validation", "precision", "expected"),
    [
        ({"fp32": VALIDATION, "int8": {**VALIDATION, "f1": 0.7}}, "int8", "validation F1 is 0.700"),
        ({"fp32": VALIDATION}, "fp16", "no validation F1 in FP16; in FP32 it is 0.834"),
        ({"fp32": {**VALIDATION, "f1": 0.0}}, "fp32", "validation F1 is 0.000"),
        ({"fp32": {**VALIDATION, "f1": None}}, "fp32", "has no validation F1."),
        ({}, "fp32", "has no validation F1."),
    ],
)
def test_each_report_shows_the_validation_f1_and_no_count_error(tmp_path, validation, precision, expected):
    for page in render_reports(tmp_path, model={**MODEL, "validation": validation}, precision=precision):
        text = re.sub(r"<(script|style).*?</\1>|<[^>]+>", " ", page, flags=re.DOTALL)
        assert expected in text
        assert not re.search(r"29\.2|2\.47|2\.5%|22,?136|21,?589", text)


def test_report_preserves_a_file_that_it_did_not_write(tmp_path):
    edgecount.report_flight(write_census_run(tmp_path, build_lawnmower_route(1, 60), []))
    (tmp_path / "checked.csv").write_text("field notes")
    edgecount.report_flight(tmp_path)
    assert (tmp_path / "checked.csv").read_text() == "field notes"
