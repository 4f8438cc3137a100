import json

import numpy as np
import pytest

import edgecount
from builders import write_image
from edgecount.inference import load_model
from edgecount_export import export, import_model
from foreign_graphs import draw_cells, write_herdnet, write_rf_detr, write_yolo


@pytest.fixture(scope="module")
def labels_directory(tmp_path_factory):
    """Images at twice the network's scale. Their animals score 0.95, and their unlabelled distractors 0.6."""
    directory = tmp_path_factory.mktemp("labels")
    lines = ["image,x,y,w,h,species"]
    for index, name in enumerate(("north.png", "south.png", "east.png")):
        cells_xy = [(1 + 3 * column + index, 2 + 4 * row) for column in range(4) for row in range(3)]
        pixels, xy = draw_cells((256, 256), cells_xy, value=[255, 255, 200] * 4, cell_px=16)
        write_image(directory / name, pixels)
        lines += [f"{name},{x},{y},12,12,ewe" for x, y in np.delete(xy, np.s_[2::3], axis=0)]
    (directory / "points.csv").write_text("\n".join(lines))
    return directory


def test_data_fits_the_scale_and_the_threshold(tmp_path, labels_directory):
    source = write_yolo(tmp_path / "best.onnx")
    info = import_model(source, tmp_path / "model.onnx", data=labels_directory, species="ewe", animal_m=1.2)
    assert (info.species, info.input_scale, info.animal_px, info.animal_m) == (("ewe",), 0.5, 12, 1.2)
    assert 0.61 < info.thresholds["fp32"][0] < 0.95
    assert info.validation["fp32"]["f1"] == 1
    assert info.tested_px[0] <= 12 <= info.tested_px[1]
    summary = edgecount.count(labels_directory, model=tmp_path / "model.onnx", animal_px=12, out=tmp_path / "out")
    assert summary.detections_by_species == {"ewe": 24}


def test_stated_threshold_is_kept_and_measured(tmp_path, labels_directory):
    options = {"data": labels_directory, "threshold": 0.3, "input_scale": 0.5, "nms_iou": 0.5}
    info = import_model(write_rf_detr(tmp_path / "detr.onnx"), tmp_path / "model.onnx", species="ewe", **options)
    assert info.thresholds["fp32"] == (0.3,)
    assert (info.validation["fp32"]["detected"], info.validation["fp32"]["labelled"]) == (36, 24)


def test_command_stores_what_the_file_does_not_say(tmp_path, run_cli):
    (tmp_path / "import.yaml").write_text("species: [topi, kob]\nanimal_px: 40\nthreshold: 0.4\n")
    source = write_herdnet(tmp_path / "herdnet.onnx")
    arguments = "import", source, "--out", tmp_path / "model.onnx", "--config", tmp_path / "import.yaml", "--json"
    status, output, _ = run_cli(*arguments)
    info = load_model(tmp_path / "model.onnx").info
    assert (status, json.loads(output)["recipe"]) == (0, "herdnet")
    assert (info.species, info.animal_px, info.thresholds) == (("topi", "kob"), 40, {"fp32": (0.4, 0.4)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"file": "penguin"}, "already an edgecount model"),
        ({"out": "best.onnx"}, "best.onnx"),
        ({"species": ["a", "b", "c"]}, "2 classes are ewe, lamb"),
        ({"tile_px": 256}, "needs a dynamic input size"),
        ({"species": ["cow", "calf"], "data": True}, "the labels have ewe"),
        ({"species": ["-", "ewe"], "data": True, "input_scale": 0.5, "nms_iou": 1}, "its F1 on .* is only 0.00"),
    ],
)
def test_invalid_import_writes_nothing(tmp_path, monkeypatch, labels_directory, options, message):
    monkeypatch.chdir(tmp_path)
    names = {0: "ewe", 1: "lamb"} if "-" not in options.get("species", ()) else {0: "a", 1: "b"}
    content = write_yolo(tmp_path / "best.onnx", metadata={"names": names}).read_bytes()
    options = {"file": "best.onnx", "out": "model.onnx", **options, "data": options.get("data") and labels_directory}
    with pytest.raises(edgecount.InputError, match=message):
        import_model(**options)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


@pytest.mark.parametrize("options", [{"selection": "end2end"}, {"task": "obb"}])
def test_yolo_export_converts_to_fp16(tmp_path, options):
    export(write_yolo(tmp_path / "best.onnx", **options), tmp_path / "half.onnx", precision="fp16")
    with edgecount.open_detector(tmp_path / "half.onnx", "onnxruntime") as detector:
        assert detector.backend.precision == "fp16"
        assert detector.detect(draw_cells((128, 128), [(3, 4)])[0]).xy == pytest.approx(np.array([[28, 36]]))
