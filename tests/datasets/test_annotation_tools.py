"""CVAT, Label Studio, YOLO pose, COCO masks, and detector outputs with scores."""

import json
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from builders import write_image
from edgecount.datasets import ImageIndex, iter_label_files, load_validation_dataset, read_labelled_directory
from edgecount.utils import InputError

NAN = float("nan")
SEAL_BOX = [20, 30, 10, 20]  # centre and size, in an image of 100 by 80 px


def read_labels(directory, files, images=("a.jpg",)):
    for name in images:
        write_image(directory / name)
    for name, content in files.items():
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return read_labelled_directory(directory)


def assert_boxes(content, expected):
    labels = content.splits[None][0].labels
    assert np.c_[labels.xy, labels.wh] == pytest.approx(np.array(expected, float), abs=1e-3, nan_ok=True)


def build_mask(*boxes_xyxy):
    mask = np.zeros((80, 100), np.uint8)
    for left, top, right, bottom in boxes_xyxy:
        mask[top:bottom, left:right] = 1
    return mask


def encode_runs(samples):
    return [0] * int(samples[0]) + [len(list(run)) for _, run in groupby(samples)]


def build_cvat(shapes):
    image = f'<image id="0" name="task/a.jpg" width="100" height="80">{shapes}</image>'
    return {"annotations.xml": f"<annotations><version>1.1</version>{image}</annotations>"}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ('<tag label="sunny"/><!-- a --><box label="seal" xtl="15" ytl="20" xbr="25" ybr="40"/>', [SEAL_BOX]),
        ('<box label="seal" xtl="10" ytl="25" xbr="30" ybr="35" rotation="90"/>', [SEAL_BOX]),
        ('<ellipse label="seal" cx="20" cy="30" rx="5" ry="5" rotation="45"/>', [[20, 30, 10, 10]]),
        ('<polygon label="seal" points="15,20;25,30;18,40"/>', [SEAL_BOX]),
        ('<polyline label="seal" points="15,30;25,30"/>', [[20, 30, NAN, NAN]]),
        ('<mask label="seal" rle="0, 200" left="15" top="20" width="10" height="20"/>', [SEAL_BOX]),
        ('<points label="seal" group_id="1" points="5,6;50,60"/>', [[5, 6, NAN, NAN], [50, 60, NAN, NAN]]),
        (
            '<polygon label="seal" group_id="2" points="15,20;20,25;18,22"/><points label="seal" group_id="2" '
            'points="16,21"/><box label="seal" group_id="2" xtl="22" ytl="30" xbr="25" ybr="40"/>',
            [SEAL_BOX],
        ),
        (
            '<skeleton label="seal"><points label="nose" points="15,20"/><points label="tail" points="25,40"/>'
            '<points label="fin" outside="1" points="0,0"/></skeleton>',
            [SEAL_BOX],
        ),
    ],
)
def test_cvat_shapes_give_boxes_and_points(tmp_path, shapes, expected):
    content = read_labels(tmp_path, build_cvat(shapes))
    assert_boxes(content, expected)
    assert content.species == ("seal",)


def test_cvat_boxes_that_are_merged_by_their_group_are_reported(tmp_path):
    boxes = "".join(f'<box label="seal" group_id="1" xtl="{x}" ytl="20" xbr="{x + 9}" ybr="40"/>' for x in (15, 70))
    assert "ungroup separate animals" in " ".join(read_labels(tmp_path, build_cvat(boxes)).notes)


def test_cvat_frames_match_a_video_or_its_exported_images(tmp_path):
    boxes = "".join(f'<box frame="{i}" outside="{int(i == 4)}" xtl="15" ytl="20" xbr="25" ybr="40"/>' for i in (3, 4))
    meta = "<meta><task><source>clip.mp4</source></task></meta>"
    files = {"a.xml": f'<annotations>{meta}<track id="0" label="seal">{boxes}</track></annotations>'}
    content = read_labels(tmp_path, files, ["frame_000003.jpg", "frame_000004.jpg"])
    assert [image.path.name for image in content.splits[None]] == ["frame_000003.jpg"]
    index = ImageIndex([], [Path("clip.mp4")])
    (file,) = iter_label_files(tmp_path / "a.xml", index, [])
    names = [*file.labels_by_image, "frame_000003.PNG"]
    assert [index.find_image(name, file.path) for name in names] == [Path("clip.mp4#3")] * 2


def build_task(*values, image="/data/upload/1/5c1e9b70-a.jpg", **annotation):
    results = [
        {"id": value.pop("id", f"r{index}"), "original_width": 100, "original_height": 80, "value": value}
        for index, value in enumerate(map(dict, values))
    ]
    return {"id": 1, "data": {"photo": image}, "annotations": [{"result": results, **annotation}]}


def encode_brush(mask):
    samples = np.repeat(255 * mask.ravel(), 4)
    bits = f"{len(samples):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}" + "000" + "001" + 16 * "0"  # two literal zeros
    bits += "".join(f"111{len(list(run)) - 1:016b}{value:08b}" for value, run in groupby(samples[2:]))
    return np.packbits([int(bit) for bit in bits]).tolist()


RECTANGLE = {"x": 15, "y": 25, "width": 10, "height": 25}
SEAL_RECTANGLE = {**RECTANGLE, "rectanglelabels": ["seal"]}


@pytest.mark.parametrize(
    "export",
    [
        [build_task({"x": 25, "y": 25, "width": 20, "height": 12.5, "rotation": 90, "rectanglelabels": ["seal"]})],
        [build_task({"x": 20, "y": 37.5, "radiusX": 5, "radiusY": 12.5, "ellipselabels": ["seal"]})],
        [build_task({"points": [[15, 25], [25, 30], [20, 50]], "polygonlabels": ["seal"]}, {"choices": ["sunny"]})],
        [build_task({"format": "rle", "rle": encode_brush(build_mask((15, 20, 25, 40))), "brushlabels": ["seal"]})],
        [build_task({**RECTANGLE, "id": "a"}, {**RECTANGLE, "id": "a", "labels": ["seal"]})],
        build_task(SEAL_RECTANGLE, image="/data/local-files/?d=survey%201%2Fa.jpg"),
        [build_task(SEAL_RECTANGLE, image="https://bucket.invalid/a.jpg?signature=x.png")],
        [build_task(SEAL_RECTANGLE, updated_at="2026-02"), build_task(updated_at="2026-01")],
        [build_task(SEAL_RECTANGLE, ground_truth=True), build_task(updated_at="2026-01")],
        [
            {
                "image": "a.jpg",
                "annotation_id": 1,
                "box": [{**SEAL_RECTANGLE, "original_width": 50, "original_height": 40}],
            }
        ],
    ],
    ids=["rotated", "ellipse", "polygon", "brush", "separate label", "local", "signed", "latest", "truth", "minimal"],
)
def test_label_studio_regions_give_the_same_box(tmp_path, export):
    content = read_labels(tmp_path, {"export.json": export})
    assert_boxes(content, [SEAL_BOX])
    assert content.species == ("seal",)


def test_label_studio_task_is_empty_only_if_it_was_submitted(tmp_path):
    tasks = [
        build_task(image="upload/1/0123abcd-site_1_2.jpg"),
        build_task(image="b.jpg", was_cancelled=True),
        {**build_task(image="c.jpg"), "annotations": []},
    ]
    content = read_labels(tmp_path, {"export.json": tasks}, ["site 1 (2).jpg", "b.jpg", "c.jpg"])
    assert [(image.path.name, image.has_label_entry) for image in content.splits[None]] == [("site 1 (2).jpg", True)]


@pytest.mark.parametrize(
    ("suffix", "shape", "score"),
    [
        ("0.9 0.9 0.2 0.3", "kpt_shape: [2, 2]", 1),
        ("0.2 0.3 2 0 0 0 0.75", "kpt_shape: [2, 3]", 0.75),
        ("0.9 0.9 2 0 0 0", "", 1),
        ("0.2 0.3 1 0.22 0.4 1", "", 1),
        ("0.2 0.3 0.22 0.4", "", 1),
        ("0.5", "", 0.5),
    ],
)
def test_yolo_pose_gives_its_box(tmp_path, suffix, shape, score):
    content = read_labels(tmp_path, {"a.txt": f"0 0.2 0.375 0.1 0.25 {suffix}", "data.yaml": f"names: [seal]\n{shape}"})
    assert_boxes(content, [SEAL_BOX])
    assert content.splits[None][0].labels.score.tolist() == [score]


def test_yolo_oriented_box_at_the_left_edge_is_not_a_pose(tmp_path):
    content = read_labels(tmp_path, {"a.txt": "0 0.05 0.25 0.3 0.375 0.25 0.5 0 0.375", "data.yaml": "names: [seal]"})
    labels = content.splits[None][0].labels
    assert [*labels.xy[0], *labels.wh[0]] == pytest.approx([15, 30, 30, 20])


def build_coco(*annotations):
    return {
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
        "categories": [{"id": 1, "name": "seal"}],
        "annotations": [{"image_id": 1, "category_id": 1, **annotation} for annotation in annotations],
    }


def build_coco_mask(*boxes_xyxy, **fields):
    counts = encode_runs(build_mask(*boxes_xyxy).T.ravel())
    return {"segmentation": {"size": [80, 100], "counts": counts}, "iscrowd": 1, **fields}


@pytest.mark.parametrize(
    "annotation",
    [
        build_coco_mask((15, 20, 25, 40), bbox=[15, 20, 10, 20], attributes={}),
        build_coco_mask((15, 20, 25, 30), (15, 31, 25, 40)),  # an occlusion divides the animal
        {"segmentation": [[15, 20, 20, 25, 18, 22], [22, 30, 25, 40, 23, 31]], "bbox": []},
        {"bbox": [10, 25, 20, 10], "attributes": {"rotation": 270}},
    ],
)
def test_coco_segmentation_gives_its_box(tmp_path, annotation):
    assert_boxes(read_labels(tmp_path, {"c.json": build_coco(annotation)}), [SEAL_BOX])


def test_compressed_coco_mask_matches_pycocotools(tmp_path):
    mask_tools = pytest.importorskip("pycocotools.mask")
    rle = mask_tools.encode(np.asfortranarray(build_mask((15, 20, 19, 40), (19, 30, 23, 33), (23, 22, 25, 39))))
    annotation = {"segmentation": {**rle, "counts": rle["counts"].decode()}, "iscrowd": 1}
    assert_boxes(read_labels(tmp_path, {"c.json": build_coco(annotation)}), [SEAL_BOX])


SMALL_BOXES = [{"bbox": [x, 70, 4, 4]} for x in (0, 20, 40)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"c.json": build_coco(build_coco_mask((0, 0, 9, 9), (30, 30, 39, 39)))}, "has 2 separate parts"),
        ({"c.json": build_coco(build_coco_mask((0, 0, 5, 5)), *SMALL_BOXES)}, "annotation 0: iscrowd is set"),
        ({"c.json": build_coco(build_coco_mask((0, 0, 50, 50), attributes={}), *SMALL_BOXES)}, "is 50 px long"),
        ({"c.json": build_coco({"segmentation": {"size": [80, 100], "counts": [5, 10**12]}})}, "do not fit"),
        ({"e.json": [build_task({"rle": encode_brush(build_mask((0, 0, 9, 9), (30, 30, 39, 39)))})]}, "2 separate"),
        ({"e.json": [build_task({"sequence": []})]}, "task 1, region 1: the region type"),
        (build_cvat('<cuboid label="seal"/>'), "line 1: the shape type cuboid"),
        (build_cvat('<box label="seal" xtl="1"/>'), "line 1: xbr is missing"),
        ({"a.xml": '<!DOCTYPE a [<!ENTITY e "a.jpg">]><annotations><image name="&e;"/></annotations>'}, "entities"),
        ({"a.txt": "0 .5 .5 .1 .1 .5 .5", "data.yaml": "names: [a]\nkpt_shape: [2, 3]"}, "kpt_shape requires 11"),
        ({"p.csv": "image,x,y,score\na.jpg,5,5,85"}, "line 2: the score must be from 0 to 1"),
    ],
)
def test_ambiguous_or_invalid_annotation_is_an_error(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path, files)


def test_coco_results_are_read_only_if_named(tmp_path):
    results = [{"image_id": "a", "category_id": 0, "bbox": [15, 20, 10, 20], "score": 0.4}]
    content = read_labels(tmp_path, {"predictions.json": results, "a.txt": "0 0.15 0.25 0.25 0.3 0.2 0.5 0.25"})
    assert_boxes(content, [SEAL_BOX])
    (file,) = iter_label_files(tmp_path / "predictions.json", ImageIndex([]), [])
    assert [(label.xy, label.score) for label in file.labels_by_image["a"].labels] == [((20, 30), 0.4)]


@pytest.mark.parametrize(
    ("files", "expected_count"),
    [
        ({"p.csv": "image,x,y\na.jpg,5,5"}, 1),
        ({"p.csv": "image,x,y\na.jpg,5,5\nb.jpg,,"}, 0),
        ({"a.txt": "0 .5 .5 .1 .1", "b.txt": ""}, 0),
        ({"c.json": build_coco(*SMALL_BOXES)}, 1),
    ],
)
def test_images_without_a_label_entry_are_counted(tmp_path, files, expected_count):
    read_labels(tmp_path, files, ["a.jpg", "b.jpg"])
    dataset = load_validation_dataset(tmp_path)
    assert dataset.no_entry_image_count == expected_count
    assert any("1 of 2 images have no label entry" in line for line in dataset.describe()) == bool(expected_count)
