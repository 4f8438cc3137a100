"""Python functions and other tools' predictions as the detector, and `--threshold`."""

import csv
from dataclasses import replace

import numpy as np
import pytest

import edgecount
from builders import read_csv_rows, write_image
from edgecount import Detections
from edgecount.datasets import FlightLabels
from edgecount.structures import Frame
from foreign_graphs import draw_cells, write_yolo


@pytest.fixture
def image_directory(tmp_path):
    """Two images, each with cells that the YOLO graph scores 0.95, 0.95 and 0.6."""
    for index in range(2):
        pixels, _ = draw_cells((128, 128), [(2 + index, 2), (7, 9), (12, 4)], [0, 1, 0], [255, 255, 200])
        write_image(tmp_path / f"in/{index}.png", pixels)
    return tmp_path / "in"


def detect_red_cells(pixels):
    levels = pixels[4::8, 4::8, 0]
    pixels_xy = np.argwhere(levels)[:, ::-1] * 8 + 4
    return Detections.from_arrays(pixels_xy, score=levels[levels > 0] / 256)


class InterruptingProgress(edgecount.Progress):
    def advance(self, done, total, status):
        raise KeyboardInterrupt


def test_threshold_is_applied_recorded_and_required_to_resume(tmp_path, image_directory, monkeypatch):
    monkeypatch.setattr("edgecount.pipeline.writer._COMMIT_INTERVAL_S", -1)
    options = {"paths": image_directory, "model": write_yolo(tmp_path / "best.onnx")}
    assert edgecount.count(**options, out=tmp_path / "default").detections_by_species == {"ewe": 4, "lamb": 2}
    with pytest.raises(KeyboardInterrupt):
        edgecount.count(**options, out=tmp_path / "out", threshold=0.8, progress=InterruptingProgress())
    with pytest.raises(edgecount.InputError, match="another --threshold"):
        edgecount.count(**options, out=tmp_path / "out")
    summary = edgecount.count(**options, out=tmp_path / "out", threshold=0.8)
    assert summary.detections_by_species == {"ewe": 2, "lamb": 2}
    assert (summary.settings["threshold"], summary.model["thresholds"]) == (0.8, {"fp32": [0.8, 0.8]})


def test_function_is_called_once_for_each_image(tmp_path, image_directory):
    shapes = []

    def detect_animals(pixels):
        shapes.append(pixels.shape)
        return replace(detect_red_cells(pixels), class_names=("ewe",))

    summary = edgecount.count(image_directory, model=detect_animals, threshold=0.9, out=tmp_path / "out")
    assert (summary.detections_by_species, shapes) == ({"ewe": 2}, [(128, 128, 3)] * 2)
    assert [float(row["x"]) for row in read_csv_rows(tmp_path / "out/detections.csv")] == [20, 28]
    assert "detect_animals" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_run_of_another_function_is_not_resumed(tmp_path, image_directory):
    def create_function(step):
        return lambda pixels: detect_red_cells(pixels)[::step]

    with pytest.raises(KeyboardInterrupt):
        edgecount.count(
            image_directory, model=create_function(1), out=tmp_path / "out", progress=InterruptingProgress()
        )
    with pytest.raises(edgecount.InputError, match="another model"):
        edgecount.count(image_directory, model=create_function(2), out=tmp_path / "out")
    assert edgecount.count(image_directory, model=create_function(1), out=tmp_path / "out").detections == 4


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        ([(1, 2)], {}, "returned list, not edgecount.Detections"),
        (Detections.from_arrays([(1, 2)], score=80), {}, "score that is not from 0 to 1"),
        (Detections.from_arrays([(500, 2)]), {}, "for an image of 128×128 px"),
        (Detections.from_arrays([(np.nan, 2)]), {}, "for an image of 128×128 px"),
        (Detections.from_arrays([(1, 2)], species=1), {"species": "ewe"}, "species 1, but the run has ewe"),
        (Detections.from_arrays(), {"scheduler": "unused"}, "scheduler needs a model file"),
    ],
)
def test_invalid_function_is_refused(tmp_path, image_directory, result, options, message):
    with pytest.raises(edgecount.InputError, match=message):
        edgecount.count(image_directory, model=lambda _: result, out=tmp_path / "out", **options)


def test_predictions_with_scores_are_confirmed_like_a_functions_detections(tmp_path):
    flight = edgecount.simulate_flight(
        tmp_path / "flight", width_px=320, height_px=240, lines=1, line_length=2, hfov=70
    )
    options = {"paths": flight.frames, "telemetry": flight.telemetry, "hfov": flight.hfov}
    rows = [{key: row[key] for key in ("image", "x", "y")} for row in read_csv_rows(flight.labels) if row["x"]]
    names = sorted(path.name for path in flight.frames.iterdir())
    # One false positive in each frame, at the pixel that is farthest from the animals.
    grid_xy = np.mgrid[110:210:7, 100:140:7].reshape(2, -1).T
    for name in names[2:-2]:
        animals_xy = np.array([(0, 0)] + [(float(row["x"]), float(row["y"])) for row in rows if row["image"] == name])
        x, y = grid_xy[np.linalg.norm(grid_xy[:, None] - animals_xy, axis=2).min(axis=1).argmax()]
        rows.append({"image": name, "x": x, "y": y})

    def replay_rows(name, **columns):
        with (tmp_path / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, [*rows[0], *columns])
            writer.writeheader()
            writer.writerows(row | columns for row in rows)
        return edgecount.replay(**options, labels=tmp_path / f"{name}.csv", out=tmp_path / name)

    def detect_animals(pixels):
        name = next(name for name in names if np.array_equal(edgecount.read_image(flight.frames / name), pixels))
        return Detections.from_arrays([(float(row["x"]), float(row["y"])) for row in rows if row["image"] == name])

    labelled, predicted = replay_rows("labels", score=1), replay_rows("predictions", score=0.9)
    detected = edgecount.replay(**options, model=detect_animals, out=tmp_path / "function")
    assert labelled.detections == predicted.detections == detected.detections
    assert labelled.animals > predicted.animals == detected.animals
    assert predicted.animals == pytest.approx(flight.animals, abs=1)
    assert (labelled.model, predicted.model["name"]) == (None, str(tmp_path / "predictions.csv"))


@pytest.mark.parametrize(
    ("indices", "score", "expected"),
    [
        ([2, 4, 6, 8, 10, 12, 16], 0.9, list(range(0, 20, 2))),
        ([2, 4, 6, 8, 10, 12, 16], 1, [2, 4, 6, 8, 10, 12, 16]),
        ([0, 7, 12, 18], 0.9, [0, 7, 12, 18]),
    ],
)
def test_video_frames_between_regular_predictions_are_empty(tmp_path, indices, score, expected):
    (tmp_path / "rows.csv").write_text("frame,x,y,score\n" + "".join(f"{index},5,5,{score}\n" for index in indices))
    labels = FlightLabels(tmp_path / "rows.csv", [], [tmp_path / "a.mp4"])
    frames = [Frame(tmp_path / "a.mp4", None, (64, 64), video_index=index) for index in range(20)]
    assert [frame.video_index for frame in frames if labels.is_labelled(frame)] == expected


def test_duplicate_prediction_keeps_the_higher_score(tmp_path):
    (tmp_path / "rows.csv").write_text("frame,x,y,score\n0,5,5,0.2\n0,40,40,0.5\n0,5,5,0.9\n")
    labels = FlightLabels(tmp_path / "rows.csv", [], [tmp_path / "a.mp4"])
    assert labels.get_detections(Frame(tmp_path / "a.mp4", None, (64, 64), video_index=0)).score.tolist() == [0.5, 0.9]
