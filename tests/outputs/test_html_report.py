import re
import subprocess
import sys

import numpy as np
import pytest

import edgecount
from browser import LAPTOP, TABLET, chromium, page  # noqa: F401
from builders import read_csv_rows, write_image
from edgecount.utils import CategoricalField, NumberField, render_rows
from surveys import build_lawnmower_route, write_census_run

SPECIES_NAMES = ("<script>alert(1)</script>", "=1+1")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Three lines that overlap, with ten frames dropped from the middle one."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("flight")
    points = rng.uniform(-40, 200, 100_000) + 1j * rng.uniform(0, 300, 100_000)
    overrides = {frame: {"status": "dropped"} for frame in range(40, 50)}
    notes = ["Lost near -2.301234, 34.801234 in /surveys/rhino-ridge/DJI_0001.JPG <b>"]
    settings = {"paths": ["/surveys/rhino-ridge"]}
    route = build_lawnmower_route(3, spacing_m=80)
    write_census_run(
        directory, route, points, np.arange(100_000) < 7, SPECIES_NAMES, overrides, notes=notes, settings=settings
    )
    edgecount.report_flight(directory, no_coordinates=True)
    return directory


@pytest.mark.parametrize("viewport_size", [LAPTOP, TABLET], ids=["laptop", "tablet"])
def test_the_report_shows_totals_map_and_limits(page, run_directory, viewport_size):  # noqa: F811
    page.set_viewport_size(viewport_size)
    page.goto((run_directory / "report.html").as_uri())
    page.wait_for_selector("canvas[aria-label='Map with 100000 points in view']")
    assert page.locator(".total h2").all_inner_texts() == list(SPECIES_NAMES)
    assert page.locator(".total b").all_inner_texts() == ["99,993", "7"]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    limits = page.inner_text("#limits")
    assert re.search(r"10 frames.*dropped", limits) and "<b>" in limits
    assert "16,200 m² within the survey area are not covered by any frame" in limits  # 270 m by 60 m
    assert {"Gaps", "Flight path with no imagery"} <= set(page.locator(".legend span").all_inner_texts())
    assert page.locator(".bar.unexamined.lost").count() >= 4

    metres_per_px = 1050 / 0.96 / page.locator("#map").bounding_box()["height"]  # the lines' length fills the height
    for zoom in (1, 2):
        metres = float(page.inner_text("#scale-bar").removesuffix(" m"))
        assert page.locator("#scale-bar").bounding_box()["width"] * metres_per_px / zoom == pytest.approx(
            metres, rel=0.05
        )
        page.click("#zoom-in")
        page.evaluate("new Promise(requestAnimationFrame)")


def test_the_shareable_report_has_no_coordinates_or_paths(run_directory):
    full, shareable = (
        (run_directory / f"report{suffix}.html").read_text("utf-8") for suffix in ("", "-no-coordinates")
    )
    for sensitive_text in ("-2.30", "34.80", "rhino-ridge", "DJI_0001", 'id="map-data"'):
        assert sensitive_text in full and sensitive_text not in shareable
    assert "99,993" in shareable and "Lost near" not in shareable
    assert "10 frames were dropped" in shareable
    assert "16,200 m² within the survey area are not covered by any frame" in shareable


def test_species_names_are_not_spreadsheet_formulas(run_directory):
    assert {row["species"] for row in read_csv_rows(run_directory / "animals.csv")} == {SPECIES_NAMES[0], "'=1+1"}


def test_count_imports_no_heavy_library_and_its_thumbnails_survive_image_deletion(page, tmp_path, colony):  # noqa: F811
    image = write_image(tmp_path / "in/a.png", colony[0])
    script = (
        "import sys, edgecount; edgecount.count(sys.argv[1], model='penguin', out=sys.argv[2]);"
        "print({'matplotlib', 'scipy', 'rasterio', 'pyogrio', 'shapely', 'flask', 'jinja2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, image, tmp_path / "out"], text=True) == "set()\n"
    image.unlink()
    page.goto(edgecount.report_flight(tmp_path / "out").page.as_uri())
    scores = [float(row["score"]) for row in read_csv_rows(tmp_path / "out/detections.csv")]
    caption_scores = [float(text) for text in page.locator("figcaption b").all_inner_texts()]
    assert caption_scores == pytest.approx(sorted(scores)[:-13:-1] + sorted(scores)[:12], abs=0.006)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert "An animal that two frames show is counted twice" in page.inner_text("#totals")


@pytest.mark.parametrize("decimals", [0, 1, 2, 3, 8])
def test_number_fields_match_python_formatting(decimals):
    rng = np.random.default_rng(decimals)
    values = np.r_[0, 1000, -1000001, rng.normal(size=25_000) * 10.0 ** rng.integers(-3, 7, 25_000)].round(decimals) + 0
    values[rng.random(len(values)) < 0.1] = np.nan
    names, indices = ["", "é", "long name"], rng.integers(3, size=len(values))
    fields = [
        CategoricalField([name.encode() for name in names], indices),
        b";",
        NumberField(values, decimals, b"null"),
        b"\n",
    ]
    expected = [
        f"{names[index]};{value:.{decimals}f}".replace("nan", "null")
        for index, value in zip(indices, values, strict=True)
    ]
    assert b"".join(render_rows(fields, len(values))).decode().splitlines() == expected
