"""Third-party graphs, through the real backends and the real tiler."""

import pickle
import shlex
import zipfile
from contextlib import closing

import numpy as np
import onnx
import pytest

import edgecount
from edgecount.inference import Model, import_graph, load_model, open_backend
from foreign_graphs import draw_cells, write_herdnet, write_retinanet, write_rf_detr, write_yolo

# Every other cell, in an image of several tiles: 64 animals in each, which is more than any graph's limit.
DENSE_CELLS = np.mgrid[1:25:2, 1:21:2].reshape(2, -1).T
DENSE_SPECIES = np.arange(len(DENSE_CELLS)) % 3 // 2


def import_file(path, *species, **options):
    imported = import_graph(onnx.load(path), path, species, **options)
    onnx.checker.check_model(imported.proto)
    assert imported.proto.ir_version == 8
    return Model(str(path), imported.proto, imported.info)


def detect_animals(model, pixels, backend="onnxruntime"):
    with closing(open_backend(model, backend)) as runtime, edgecount.Detector(model.info, runtime) as detector:
        return detector.detect(pixels)


def assert_detections(detections, expected_xy, expected_species):
    order = np.lexsort(np.round(detections.xy).T)
    expected_order = np.lexsort(expected_xy.T)
    assert detections.xy[order] == pytest.approx(expected_xy[expected_order], abs=0.05)
    assert detections.species[order].tolist() == np.broadcast_to(expected_species, len(order))[expected_order].tolist()


def assert_dense_image_is_counted(model, expected_wh=(6, 6), backend="onnxruntime"):
    pixels, expected_xy = draw_cells((200, 168), DENSE_CELLS, DENSE_SPECIES)
    detections = detect_animals(model, pixels, backend)
    assert_detections(detections, expected_xy, DENSE_SPECIES)
    assert detections.wh == pytest.approx(np.full(expected_xy.shape, expected_wh), abs=0.05)
    assert detections.score == pytest.approx(1 / (1 + np.exp(-3)), abs=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size_wh": None},
        {"size_wh": (192, 128)},
        {"batch": 4},
        {"dtype": np.float16},
        {"opset": 12},
        {"task": "segment"},
        {"selection": "end2end"},
        {"selection": "end2end", "size_wh": None},
        {"selection": "end2end", "task": "obb"},
        {"selection": "nms"},
        {"selection": "opaque"},
        {"selection": "opaque", "task": "obb"},
    ],
    ids=str,
)
def test_yolo_export_counts_every_animal_once(tmp_path, options):
    model = import_file(write_yolo(tmp_path / "best.onnx", **options))
    assert model.info.species == ("ewe", "lamb")
    assert model.info.max_detections == (48 if options.get("selection") == "opaque" else None)
    assert_dense_image_is_counted(model)


def test_yolo_export_loads_directly_with_a_stable_hash_on_the_fastest_cpu_backend(tmp_path):
    path = write_yolo(tmp_path / "best.onnx", selection="end2end")
    assert load_model(path).sha256 == load_model(path).sha256
    assert_dense_image_is_counted(load_model(path), backend="cpu")


def test_fixed_batch_size_becomes_dynamic(tmp_path):
    model = load_model(write_yolo(tmp_path / "best.onnx"))
    tiles = np.stack([draw_cells((128, 128), [(index, 2)])[0] for index in range(3)])
    assert open_backend(model, "onnxruntime").infer(tiles)[..., 4].argmax(axis=1).tolist() == [32, 33, 34]


@pytest.mark.parametrize(
    ("selection", "box_px", "expected_count"), [(None, 32, 2), (None, 56, 1), ("nms", 56, 1), ("end2end", 56, 2)]
)
def test_nms_follows_the_export(tmp_path, selection, box_px, expected_count):
    """Boxes that are 8 px apart have an IoU of 0.6 at 32 px, and of 0.75 at 56 px. Ultralytics suppresses above 0.7."""
    model = load_model(write_yolo(tmp_path / "best.onnx", selection=selection, box_wh=(box_px, box_px)))
    assert len(detect_animals(model, draw_cells((128, 128), [(7, 7), (8, 7)])[0])) == expected_count


@pytest.mark.parametrize(("neighbour_xy", "expected_count"), [((8, 6), 2), ((8, 8), 1)])
def test_oriented_boxes_are_suppressed_along_their_axis_only(tmp_path, neighbour_xy, expected_count):
    model = load_model(write_yolo(tmp_path / "best.onnx", task="obb", box_wh=(80, 8), angle=np.pi / 4))
    detections = detect_animals(model, draw_cells((128, 128), [(7, 7), neighbour_xy])[0])
    assert detections.wh == pytest.approx(np.full((expected_count, 2), 88 / 2**0.5), abs=0.01)


def test_rf_detr_tile_near_its_query_count_is_split(tmp_path):
    model = load_model(write_rf_detr(tmp_path / "detr.onnx", ["ewe", "lamb"]))
    assert (model.info.species, model.info.max_detections, model.info.tiling.is_batched) == (("ewe", "lamb"), 48, False)
    assert_dense_image_is_counted(model)


def test_ignored_class_counts_toward_the_limit(tmp_path):
    pixels, xy = draw_cells((200, 168), DENSE_CELLS, DENSE_SPECIES)
    model = import_file(write_rf_detr(tmp_path / "detr.onnx", ["ewe", "lamb"]), "lamb")
    assert_detections(detect_animals(model, pixels), xy[DENSE_SPECIES == 1], 0)


def test_tile_that_stays_saturated_is_an_error(tmp_path):
    model = load_model(write_rf_detr(tmp_path / "detr.onnx", ["ewe", "lamb"]))
    with pytest.raises(edgecount.InputError, match="limit of 48 detections"):
        detect_animals(model, np.full((128, 128, 3), 255, np.uint8))


def test_retinanet_is_decoded_from_its_heads(tmp_path):
    model = import_file(write_retinanet(tmp_path / "forest.onnx"), "ewe", "lamb")
    assert (model.info.thresholds["fp32"], model.info.nms_iou, model.info.max_detections) == ((0.3, 0.3), 0.05, None)
    assert_dense_image_is_counted(model, expected_wh=(6, 3))


@pytest.mark.parametrize(
    ("has_class_map", "species", "expected_species"),
    [(True, ["a", "b"], [0, 1, 0]), (True, ["-", "b"], [-1, 0, -1]), (True, ["a"], [0] * 3), (False, ["a"], [0] * 3)],
)
def test_heat_map_peaks_take_the_class_of_their_cell(tmp_path, has_class_map, species, expected_species):
    model = import_file(write_herdnet(tmp_path / "herdnet.onnx", has_class_map), *species)
    pixels, xy = draw_cells((256, 128), [(15, 5), (17, 5), (100, 40)], [0, 1, 0], cell_px=2)
    is_counted = np.array(expected_species) >= 0
    assert_detections(detect_animals(model, pixels), xy[is_counted], np.array(expected_species)[is_counted])


@pytest.mark.parametrize(
    ("class_names", "species", "expected"),
    [
        (["ewe", "lamb"], ["Lamb", "ewe"], {"ewe": 2, "Lamb": 1}),
        (["ewe", "lamb"], ["cow", "calf"], {"cow": 2, "calf": 1}),
        (["ewe", "lamb"], ["sheep", "sheep"], {"sheep": 3}),
        (None, ["sheep"], {"sheep": 3}),
        (None, ["-", "lamb", "-"], {"lamb": 1}),
    ],
)
def test_species_select_rename_and_join_classes(tmp_path, class_names, species, expected):
    model = import_file(write_rf_detr(tmp_path / "detr.onnx", class_names), *species)
    pixels, _ = draw_cells((128, 128), [(1, 1), (5, 5), (9, 9)], [0, 1, 0])
    assert detect_animals(model, pixels).count_by_species() == expected


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: write_yolo(path, task="classify"), "classify model does not locate"),
        (lambda path: write_yolo(path, metadata={"names": {0: "ewe"}}), r"expected \(batch, 5, anchors\)"),
        (lambda path: write_yolo(path, metadata={"names": "open('x')"}), "damaged graph or metadata"),
        (lambda path: write_yolo(path, selection="opaque", batch=2), "batch size is fixed at 2"),
        (write_rf_detr, "3 classes have no names. Run `edgecount import"),
    ],
)
def test_unusable_graph_is_refused_with_its_cause(tmp_path, write_file, message):
    with pytest.raises(edgecount.InputError, match=message):
        load_model(write_file(tmp_path / "best.onnx"))


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("suffix", "keys", "expected"),
    [
        (".pt", ["ultralytics.nn.tasks"], "format=onnx"),
        (".pth", ["class_embed.weight", "refpoint_embed.weight"], "rfdetr.from_checkpoint"),
        (".pth", ["model.dla_up.a", "model.loc_head.0", "model.cls_head.0"], "import HerdNet"),
        (".pth", ["model.dla_up.a", "model.loc_head.0"], "import OWLC"),
        (".pth", ["model.dla_up.a", "model.loc_head.0", "model.multiscale_swin.a"], "import OWLT"),
        (".pth", ["model_state_dict", "model.decoder.fusion_blocks.0"], "OWLD_"),
        (".ckpt", ["model.head.classification_head.cls_logits.bias", "label_dict"], "deepforest.load_from_checkpoint"),
        (".pt", ["head.classification_head.cls_logits.bias"], "retinanet_resnet50_fpn("),
    ],
)
def test_checkpoint_gets_its_export_command_and_is_not_unpickled(tmp_path, suffix, keys, expected):
    path = tmp_path / f"my model{suffix}"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps([keys, FileCreator(tmp_path / "unpickled")]))
    with pytest.raises(edgecount.InputError) as error:
        load_model(path)
    arguments = shlex.split(str(error.value).splitlines()[2])
    assert expected in arguments[2 if arguments[0] == "python" else 3]
    assert {str(path), f"model={path}"} & set(arguments)
    if arguments[0] == "python":
        compile(arguments[2], "command", "exec")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    "command",
    ["count . --model {} --out out", "eval --model {} --data .", "export {} --out m.onnx", "import {} --out m.onnx"],
)
def test_every_command_prints_the_export_command(tmp_path, monkeypatch, run_cli, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jpg").touch()
    (tmp_path / "best.pt").write_bytes(pickle.dumps("ultralytics.nn.tasks"))  # the format before PyTorch 1.6
    status, _, errors = run_cli(*command.format("best.pt").split())
    assert status == 2
    assert "\n  yolo export model=best.pt format=onnx dynamic=True\n" in errors
