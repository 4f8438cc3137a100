"""Checks the manual's links, and runs its examples in a directory that holds the files that they name."""

import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import pyogrio.raw
import pytest
import shapely

import edgecount
from edgecount.inference import resolve_model_path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Training takes minutes, a review is interactive, and the others need hardware or real data.
SKIPPED_COMMAND = re.compile(r"^edgecount (adapt|train|review)|rig\.yaml|tensorrt|\.engine|DATA")


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def read_commands(page):
    lines = [line for block in read_code_blocks(page, "sh") for line in block.splitlines()]
    return [line for line in lines if line.startswith("edgecount ") and not SKIPPED_COMMAND.search(line)]


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_link_has_a_target():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in read_anchors(target), f"{page.name}: {name}#{anchor}"


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory, labelled_directory):
    directory = tmp_path_factory.mktemp("examples")
    scenario = {"width_px": 320, "height_px": 240, "lines": 2, "line_length": 2, "hfov": 70, "speed": 5}
    photo_flight = edgecount.simulate_flight(directory / "a", **scenario)
    video_flight = edgecount.simulate_flight(directory / "b", video=True, fps=4, **scenario)
    for name in ("photos", "survey", "more"):
        shutil.copytree(photo_flight.frames, directory / name)
    shutil.copytree(labelled_directory, directory / "labelled")
    shutil.copytree(labelled_directory / "val", directory / "samples")
    shutil.copy(video_flight.frames, directory)
    shutil.copy(video_flight.telemetry, directory)
    for name in ("runs/mine", "tuned", "cattle"):
        (directory / name).mkdir(parents=True)
        shutil.copy(resolve_model_path("penguin"), directory / name / "model.onnx")
        shutil.copy(resolve_model_path("penguin", ".pt"), directory / name / "best.pt")
    edgecount.replay(photo_flight.frames, model="penguin", telemetry=photo_flight.telemetry, out=directory / "out")
    for name in ("flight1", "flight2"):
        shutil.copytree(directory / "out", directory / name)
    strata = shapely.to_wkb([shapely.box(-57.01, -63.41, -56.99, -63.39)])
    pyogrio.raw.write(directory / "strata.gpkg", strata, [], [], geometry_type="Polygon", crs="EPSG:4326")
    (directory / "transects.csv").write_text("transect,area_km2,count\n1,24,12\n2,30,9\n3,30,19\n")
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if read_commands(page)], ids=lambda page: page.stem)
def test_commands_succeed(page, example_directory, tmp_path, run_cli, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "examples"))
    for line in read_commands(page):
        if find_spec("torch") or ".pt" not in line:
            status, _, error = run_cli(*shlex.split(line, comments=True)[1:])
            assert status == 0, f"{line}\n{error}"
            shutil.rmtree("results", ignore_errors=True)  # examples that share this --out are alternatives


@pytest.mark.slow
def test_python_examples_run(example_directory, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "examples"))
    caplog.set_level("WARNING", "edgecount")  # restores the level that an example sets
    for block in read_code_blocks(ROOT / "docs/python.md", "python"):
        exec(block, {})
        assert capsys.readouterr().out
