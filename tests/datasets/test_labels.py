"""Label formats, directory layouts and splits."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from builders import write_image
from edgecount.datasets import (
    ImageIndex,
    concatenate_labels,
    infer_source_names,
    iter_label_files,
    load_dataset,
    load_validation_dataset,
    read_labelled_directory,
)
from edgecount.utils import InputError

# Every file below labels a.jpg, 100 by 80 px, with a seal at (20.5, 30) that is 11 by 20 where it has a box.
VALID_CSV = "image,x,y,w,h,species\na.jpg,20.5,30,11,20,seal\n"
VOC = (
    "<annotation><filename>old name.jpg</filename><object><name>seal</name>\n"
    "<bndbox><xmin>15</xmin><ymin>20</ymin><xmax>26</xmax><ymax>40</ymax></bndbox></object></annotation>"
)
COCO = {
    "images": [{"id": 7, "file_name": "a", "width": 100, "height": 80}],
    "categories": [{"id": 3, "name": "seal"}],
    "annotations": [{"id": 1, "image_id": 7, "category_id": 3, "bbox": [15, 20, 11, 20]}],
}
LABELME_PARTS = [
    {"label": "seal", "group_id": 1, "points": points}
    for points in ([[15, 20], [20, 25], [18, 22]], [[22, 30], [26, 40]])
]
BOX_FILES = {
    "edgecount": {"p.csv": VALID_CSV},
    "excel": {"p.csv": "\ufeffSurvey 2026;;\r\n\r\n Image ;X;Y;W;H;Species\r\n;;;;;\r\nA.JPG;20,5;30;11;20; seal \r\n"},
    "tabs": {"p.tsv": VALID_CSV.replace(",", "\t")},
    "quoted comma": {"p.csv": VALID_CSV.replace("20.5", '"20,5"')},
    "deepforest": {"p.csv": "image_path,xmin,ymin,xmax,ymax,label\nC:\\survey\\a.tif,15,20,26,40,seal\n"},
    "yolo": {"a.txt": "1 0.205 0.375 0.11 0.25\n", "classes.txt": "gull\nseal\n"},
    "yolo outline": {"labels/a.txt": "0 0.15 0.25 0.26 0.3 0.2 0.5\n", "data.yaml": "names: {0: seal}"},
    "voc": {"a.xml": VOC},
    "coco": {"annotations/all.json": json.dumps(COCO), "notes.json": "[]"},
    "labelme": {"a.json": json.dumps({"shapes": LABELME_PARTS, "imageWidth": "100", "imageHeight": "80"})},
}
POINT_FILES = {
    "herdnet": {"p.csv": "images,labels,x,y,species\na.jpg,1,20.5,30,seal\n"},
    "elephants": {"p.csv": "a,20.5,30\n"},
    "dotdotgoose": {"p.pnt": json.dumps({"classes": ["seal"], "points": {"a.jpg": {"seal": [{"x": 20.5, "y": 30}]}}})},
    "labelme point": {
        "a.json": json.dumps({"shapes": [{"label": "seal", "points": [[20.5, 30]], "shape_type": "point"}]})
    },
}


def write_dataset(directory, files, images=("a.jpg",)):
    for name in images:
        write_image(directory / name)
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return directory


@pytest.mark.parametrize("name", [*BOX_FILES, *POINT_FILES])
def test_every_format_gives_same_label(tmp_path, name):
    dataset = load_validation_dataset(write_dataset(tmp_path, {**BOX_FILES, **POINT_FILES}[name]))
    (image,) = dataset.val
    assert dataset.species == ("animal" if name == "elephants" else "seal",)
    assert image.labels.xy == pytest.approx(np.array([[20.5, 30]]))
    assert image.labels.wh == pytest.approx(np.array([[11, 20] if name in BOX_FILES else [np.nan] * 2]), nan_ok=True)


@pytest.mark.parametrize(
    ("files", "expected_messages"),
    [
        (
            {
                "p.csv": VALID_CSV
                + "a.jpg,5120,3,1,1,seal\n\na.jpg,two,3,1,1,seal\na.jpg,2,3,0,1,seal\na.jpg,2,3,1,1,\n"
            },
            [
                "p.csv, line 3: x = 5120 is outside a.jpg (100 px wide)",
                "line 5: x = 'two'",
                "line 6: the box size must be positive",
                "line 7: the species is empty",
            ],
        ),
        ({"p.csv": "image,x,y\na.jpg,20,5,30\n"}, ["line 2: the row has more cells"]),
        ({"p.csv": "image;x;y\na.jpg;1.234;30\n"}, ["line 2: x = 1.234 may be a decimal or thousands"]),
        ({"p.csv": "image,x,y\na.jpg,0.2,0.3\n"}, ["between 0 and 1"]),
        ({"p.csv": "image,x,y,width,height\na.jpg,2,3,4,5\n"}, ["corner or its centre"]),
        ({"p.csv": "image,x,x,y\na.jpg,2,3,4\n"}, ["two columns are named x"]),
        ({"p.csv": 'image,x,y\n"a.jpg,2,3\na.jpg,4,5\n'}, ["quote"]),
        ({"p.csv": "photo,east,north,n\na.jpg,2,3,1\n"}, ["no header with the columns image, x, y"]),
        ({"p.csv": VALID_CSV.encode("utf-16")}, ["p.csv: not UTF-8"]),
        ({"p.csv": VALID_CSV, "copy.csv": VALID_CSV}, ["a.jpg is labelled in both"]),
        (
            {"a.txt": "0 0.1 0.1 0.1 0.1\n3 0.1 0.1 0.1 0.1\n0 20 30 5 5\n0 1\n", "classes.txt": "seal"},
            ["a.txt, line 2: class 3", "line 3: x = 20", "line 4"],
        ),
        ({"a.xml": VOC.replace("<xmin>15</xmin>", "")}, ["a.xml, line 1: xmin is missing"]),
        ({"a.xml": VOC[:50]}, ["a.xml, line 1: not valid XML"]),
        ({"c.json": json.dumps(COCO).replace('"width": 100', '"width": 4000')}, ["were the images resized?"]),
        ({"c.json": json.dumps(COCO).replace('"bbox"', '"iscrowd": 1, "bbox"')}, ["annotation 1: iscrowd is set"]),
        ({"c.json": json.dumps(COCO).replace('"seal"', "null")}, ["annotation 1: the species is empty"]),
        ({"a.json": '{"shapes": [{"label": null, "points": [[5, 5]]}]}'}, ["shape 1: the species is empty"]),
        ({"c.json": json.dumps(COCO).replace('"width": 100', '"width": 1e999')}, ["c.json, read as COCO"]),
        ({"c.json": '{"images": 1, "annotations": 2, "categories": 3}'}, ["c.json, read as COCO"]),
        ({"p.csv": VALID_CSV.replace("a.jpg", "b.jpg")}, ["line 2: no image named b.jpg"]),
    ],
)
def test_every_invalid_label_is_reported_with_location(tmp_path, files, expected_messages):
    with pytest.raises(InputError) as error:
        load_validation_dataset(write_dataset(tmp_path, files))
    assert [message for message in expected_messages if message not in str(error.value)] == []


@pytest.mark.parametrize("cell", ['"1,109.5"', '"1.109,5"', '"1\xa0109,5"', "1'109.5", "1.1095e3"])
def test_spreadsheet_number_formats_are_parsed(tmp_path, cell):
    write_image(tmp_path / "a.jpg", size_wh=(1200, 40))
    dataset = load_validation_dataset(write_dataset(tmp_path, {"p.csv": f"image,x,y,species\na.jpg,{cell},9,"}, ()))
    assert (dataset.val[0].labels.xy.tolist(), dataset.species) == ([[1109.5, 9]], ("animal",))


def test_species_names_are_normalized(tmp_path):
    names = ("Ad\u00e9lie penguin", "ade\u0301lie\xa0penguin", " ADÉLIE  PENGUIN")
    table = "image,x,y,species\n" + "".join(f"a.jpg,5,5,{name}\n" for name in names)
    assert len(load_validation_dataset(write_dataset(tmp_path, {"p.csv": table})).species) == 1


def test_labels_refer_to_exif_oriented_image(tmp_path):
    write_image(tmp_path / "a.jpg", orientation=6)
    (image,) = load_validation_dataset(write_dataset(tmp_path, {"a.txt": "0 0.5 0.9 0.1 0.1"}, ())).val
    assert (image.size_wh, image.labels.xy.tolist()) == ((80, 100), [[40, 90]])


@pytest.mark.parametrize(
    ("name", "expected_count"), [("edgecount", 2), ("yolo", 2), ("voc", 1), ("coco", 1), ("labelme", 1)]
)
def test_unlisted_image_is_empty_only_if_format_omits_empty_images(tmp_path, name, expected_count):
    assert (
        len(load_validation_dataset(write_dataset(tmp_path, BOX_FILES[name], ("a.jpg", "b.jpg"))).val) == expected_count
    )


@pytest.mark.parametrize(
    ("images", "files"),
    [
        (("train/a.jpg", "valid/a.jpg"), {"train/p.csv": "a,10,10", "valid/p.csv": "a,50,40"}),
        (
            ("images/train/a.jpg", "images/val/a.jpg"),
            {"labels/train/a.txt": "0 .1 .125 .1 .1", "labels/val/a.txt": "0 .5 .5 .1 .1"},
        ),
        (("a.jpg", "b.jpg", "c.jpg"), {"train.csv": "a,10,10", "gt_val.csv": "b,50,40", "test.csv": "c,9,9"}),
        (("train/a.jpg", "val/a.jpg"), {"all.csv": "train/a.jpg,10,10\nval\\a.jpg,50,40"}),
        (
            ("train2026/a.jpg", "val2026/a.jpg"),
            {"notes/of_train2026.csv": "a,10,10", "notes/of_val2026.csv": "a,50,40"},
        ),
    ],
)
def test_splits_are_inferred_from_layout(tmp_path, images, files):
    dataset = load_dataset(write_dataset(tmp_path, files, images))
    assert (concatenate_labels(dataset.train).xy.tolist(), concatenate_labels(dataset.val).xy.tolist()) == (
        [[10, 10]],
        [[50, 40]],
    )


@pytest.mark.parametrize(
    "pattern",
    [
        "Bas_0{source}~030_rg.chop.x{tile}0.y448.jpg",
        "flight_{source}_{tile}0_640.jpg",
        "site{source}[4][{tile}].jpg",
        "DJI_000{source}_{tile}.jpg",
        "s{source}_jpg.rf.ab{tile}.jpg",
    ],
)
def test_flat_directory_is_split_by_source_image(tmp_path, pattern):
    sources_by_name = {pattern.format(source=source, tile=tile): source for source in range(5) for tile in range(4)}
    dataset = load_dataset(
        write_dataset(tmp_path, {"p.csv": "".join(f"{name},5,5\n" for name in sources_by_name)}, sources_by_name)
    )
    train, val = ({sources_by_name[image.path.name] for image in split} for split in (dataset.train, dataset.val))
    assert (len(train), len(val), train & val) == (4, 1, set())


def test_numbered_photos_are_distinct_sources(tmp_path):
    for names in (["DJI_0001", "DJI_0002"], ["IMG_20260115_103000", "IMG_20260115_103001"]):
        assert infer_source_names([tmp_path / f"{name}.jpg" for name in names]) == names


def test_flight_and_photo_numbers_are_not_parsed_as_tile_boxes():
    names = [
        f"s2_{flight}_{photo}_{640 * photo}_{tile}" for flight in (1, 2) for photo in range(5) for tile in (0, 640)
    ]
    assert len(set(infer_source_names([Path(f"{name}.jpg") for name in names]))) == 10
    boxes = [f"site{site}_{x}_0_{x + 640}_640" for site in range(2) for x in range(0, 6000, 600)]
    assert set(infer_source_names([Path(f"{name}.jpg") for name in boxes])) == {"site0", "site1"}


@pytest.mark.parametrize("name", ["a.jpg", "b/a.jpg", "b\\a.jpg"])
def test_ambiguous_name_resolves_relative_to_label_file(tmp_path, name):
    content = read_labelled_directory(write_dataset(tmp_path, {"labels b.csv": f"{name},5,5\n"}, ["a.jpg", "b/a.jpg"]))
    assert [image.path for image in content.splits[None] if image.labels] == [tmp_path / name.replace("\\", "/")]


def test_single_source_cannot_be_split(tmp_path):
    with pytest.raises(InputError, match="all the animals are in one source image"):
        load_dataset(
            write_dataset(tmp_path, {"p.csv": "m.x0.y0.jpg,5,5\nm.x448.y0.jpg,5,5"}, ["m.x0.y0.jpg", "m.x448.y0.jpg"])
        )


@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [  # the published numbers of labels, minus the duplicates among them
        ("penguins", [393, 74249 - 33, 127, 22136 - 7]),
        ("sheep", [165, 6733 - 35, 40, 1173 - 9]),
        ("seals", [169, 786, 45, 83]),
    ],
)
def test_real_datasets_have_published_counts(real_data_directory, name, expected_counts):
    dataset = load_dataset(real_data_directory / name)
    assert [
        count for split in (dataset.train, dataset.val) for count in (len(split), len(concatenate_labels(split)))
    ] == expected_counts
    assert len(concatenate_labels(load_validation_dataset(real_data_directory / "elephants").val)) == 37


@pytest.mark.parametrize(
    ("file_name", "marker"),
    [
        ("coco_usfws.json", '"bbox"'),
        ("deepforest_boxes.csv", "Tree"),
        ("deepforest_points.csv", "POINT"),
        ("deepforest_voc.xml", "<bndbox>"),
        ("dotdotgoose_silvergull.pnt", '"x"'),
        ("herdnet_detections.csv", ".tif,"),
        ("labelimg_voc.xml", "<bndbox>"),
        ("labelme_polygons_embedded_image.json", '"label"'),
    ],
)
def test_real_files_of_labelling_tools_are_read(real_data_directory, tmp_path, file_name, marker):

    path = shutil.copyfile(real_data_directory / "label-formats" / file_name, tmp_path / file_name)
    (label_file,) = iter_label_files(path, ImageIndex([]), [])
    assert label_file.errors == []
    assert sum(
        len(image_labels.labels) for image_labels in label_file.labels_by_image.values()
    ) == path.read_text().count(marker)
