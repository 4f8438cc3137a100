import json

import numpy as np
import pytest
from scipy import stats

import edgecount
from edgecount.review import IntervalEstimate
from edgecount.survey.population import Stratum, Transect, estimate_totals
from populations import SimulatedPopulation, measure_intervals, simulate_survey

# Stratum L of the moose survey in the R package SightabilityModel 1.5.5.
AREAS = [24, 30, 30, 52.3, 33.5, 25, 29.4, 21.4, 26, 31.3, 25.8, 33, 25.6, 28.2]
COUNTS = [12, 9, 19, 26, 0, 9, 31, 0, 11, 8, 1, 1, 12, 22]
ROWS = [f"{number},{area},{count}" for number, (area, count) in enumerate(zip(AREAS, COUNTS, strict=True), 1)]


@pytest.fixture
def write_table(tmp_path):
    def write_rows(*rows, header="transect,area_km2,count"):
        (path := tmp_path / "transects.csv").write_text("\n".join([header, *rows]), encoding="utf-8")
        return path

    return write_rows


def test_the_moose_survey_matches_the_reference_package(run_cli, write_table):
    status, stdout, _ = run_cli("estimate", write_table(*ROWS), "--area-km2", 3795, "--units", 127, "--json")
    result = json.loads(stdout)
    total, error = 1470.505, 292.952
    low_scale, high_scale = stats.t.ppf([0.03, 0.98], 13) / stats.norm.ppf([0.03, 0.98])
    low = stats.gamma.ppf(0.03, (total / (low_scale * error)) ** 2, scale=(low_scale * error) ** 2 / total)
    high = total + high_scale * (stats.lognorm.ppf(0.98, error / total, scale=total) - total)
    assert status == 0
    assert f"{result['density_km2']:.7f} {result['total']:.3f}" == "0.3874850 1470.505"
    assert f"{result['standard_error']:.4f}" == "292.9520"
    assert f"{result['standard_error'] * 3795 / (127 * np.mean(AREAS)):.4f}" == "294.9589"  # the R package's value
    assert result["interval"] == pytest.approx((low, high), abs=0.05)
    assert (
        "1,470.5, standard error 293.0"
        in run_cli("estimate", write_table(*ROWS), "--area-km2", 3795, "--units", 127)[1]
    )


def test_estimate_json_keeps_its_keys(write_table):
    result = edgecount.estimate_population(write_table(*ROWS), area_km2=3795).to_json()
    row_keys = ["species", "stratum", "transects", "area_km2", "sampled_km2", "count", "density_km2", "total"]
    row_keys += ["standard_error", "sampling_error", "degrees_of_freedom", "interval"]
    assert list(result) == [*row_keys, "estimates", "review", "validation", "left_out", "notes"]
    assert list(result["estimates"][0]) == row_keys
    assert list(result["transects"][0]) == ["name", "stratum", "area_km2", "counts", "flight", "measures"]


def test_strata_are_summed_and_species_are_estimated_separately(run_cli, write_table):
    rows = [f"{row},{stratum},moose" for stratum in ("L", "H") for row in ROWS] + ["1,24,3,l,Wolf"]
    path = write_table(*rows, header="transect,area_km2,count,stratum,species")
    sizes = "--area-km2", "L=3795", "--area-km2", "H=3795", "--units", "L=127", "--units", "H=127"
    result = json.loads(run_cli("estimate", path, *sizes, "--json")[1])
    rows = {(row["species"], row["stratum"]): row for row in result["estimates"]}
    combined = rows["moose", "all"]
    assert [combined["total"], combined["standard_error"]] == pytest.approx([2 * 1470.505, 2**0.5 * 292.952], abs=0.01)
    assert combined["degrees_of_freedom"] == pytest.approx(26)
    assert rows["Wolf", "L"]["total"] == pytest.approx(3 * 3795 / sum(AREAS))
    assert (rows["Wolf", "H"]["total"], rows["Wolf", "H"]["interval"], result["total"]) == (0, None, None)


def test_one_transect_gives_no_interval(run_cli, write_table):
    stdout = run_cli("estimate", write_table("a,2,10"), "--area-km2", 20)[1]
    assert "100.0, no standard error, no interval" in stdout and "One transect gives no variance" in stdout


def test_a_spreadsheet_export_gives_the_same_total(write_table):
    rows = [row.replace(",", ";").replace(".", ",") for row in ROWS]
    path = write_table("", *rows, "Total;415,5;161", header="\ufeffMoose, winter\nTransect;Area (km²);Count")
    assert edgecount.estimate_population(path, area_km2=3795).estimates[0].total == pytest.approx(1470.505, abs=1e-3)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (["1,2,", "2,2,3"], [], "line 2: count is empty"),
        (["1,2,1.5"], [], "not a whole number"),
        (["1,2,5,3"], [], "decimal comma"),
        (["1,0,5"], [], "area_km2 = 0 is not above 0"),
        (["1,2,5", "1,2,6"], [], "line 3: transect 1 is listed twice"),
        (["1,200,5", "2,300,6"], [], "are both in km²"),
        (["1,2,5", "2,2,6"], ["--units", 1], "2 transects were flown"),
        (["1,2,5"], ["--units", "1,200"], "expected a number"),
        (["1,2,5"], ["--area-km2", 7], "more than once"),
    ],
)
def test_input_that_could_give_a_wrong_total_is_rejected(run_cli, write_table, rows, options, message):
    status, stdout, error = run_cli("estimate", write_table(*rows), "--area-km2", 100, *options)
    assert (status, stdout) == (2, "") and message in error


def test_a_flights_correction_error_is_fully_correlated_across_strata():
    transects = [Transect(name, stratum, 1, {"a": 50}, "flight") for stratum in "NS" for name in "12"]
    factor = IntervalEstimate(1.2, 0.1, 0.15, 0.25)
    *_, combined = estimate_totals(
        transects, dict.fromkeys("NS", Stratum(10, unit_count=2)), {("flight", "a"): factor}, []
    )
    assert [combined.total, combined.sampling_error, combined.standard_error] == pytest.approx([1200, 0, 100])
    assert combined.interval == pytest.approx((1050, 1450))


@pytest.mark.parametrize(
    ("populations", "max_width"),
    [
        ([SimulatedPopulation(1, 4000, flown_count=6)], 0.5),
        ([SimulatedPopulation(5, 800)], 0.65),
        ([SimulatedPopulation(100, 40)], 4.2),
        ([SimulatedPopulation(50, 60), SimulatedPopulation(3, 300, flown_count=8)], 2.4),
    ],
)
def test_the_interval_covers_the_truth_of_simulated_surveys(populations, max_width):
    coverage, median_width = measure_intervals(np.random.default_rng(0), populations, 1500)
    assert coverage >= 0.93 and median_width < max_width


@pytest.mark.parametrize("flown_count", [2, 20, 190, 200])
def test_the_interval_never_starts_below_the_animals_counted(flown_count):
    rng = np.random.default_rng(0)
    rows = [simulate_survey(rng, [SimulatedPopulation(30, 60, flown_count)])[0] for _ in range(100)]
    assert all(row.count <= row.interval[0] <= row.total <= row.interval[1] for row in rows if row.count)


def test_equal_counts_give_the_interval_of_a_poisson_count(write_table):
    [row] = edgecount.estimate_population(write_table("a,1,2", "b,1,2", "c,1,2"), area_km2=3e6).estimates
    assert row.standard_error == 0
    assert row.interval == pytest.approx(1e6 * stats.gamma.ppf([0.025, 0.975], 6.5), rel=1e-3)


def test_transects_that_slightly_exceed_the_area_give_the_count(write_table):
    [row] = edgecount.estimate_population(write_table("a,5.1,300", "b,5,200"), area_km2=10).estimates
    assert (row.total, row.interval) == (500, pytest.approx((500, 500)))


def test_save_replaces_only_files_that_it_wrote(write_table, tmp_path):
    path = write_table(*ROWS)
    for area_km2 in (3000, 3795):
        edgecount.estimate_population(path, area_km2=area_km2, save=tmp_path / "out")
    assert json.loads((tmp_path / "out/estimate.json").read_text())["area_km2"] == 3795
    (tmp_path / "estimate.json").write_text("last year's")
    with pytest.raises(edgecount.InputError, match="would be overwritten"):
        edgecount.estimate_population(path, area_km2=3795, save=tmp_path)
    assert (tmp_path / "estimate.json").read_text() == "last year's"
