"""Recognition of JSON and XML label formats, and the readers of CSV, LabelMe, DotDotGoose and Pascal VOC."""

import json
from dataclasses import replace
from math import dist
from pathlib import Path
from typing import Any

from lxml import etree

from edgecount.datasets.coco import is_coco_result_list, read_coco_dataset, read_coco_results
from edgecount.datasets.cvat import read_cvat_labels
from edgecount.datasets.label_file import (
    UNNAMED_SPECIES,
    ImageLabels,
    Label,
    LabelFile,
    parse_declared_size,
    parse_species,
)
from edgecount.datasets.label_studio import is_label_studio_export, read_label_studio_tasks
from edgecount.media import is_video
from edgecount.utils import CsvRow, CsvTable, InputError, is_number, read_csv_table, read_text

_CSV_ALIASES = {
    "image": ("image", "images", "imagepath", "imagename", "filename", "file", "photo"),
    "frame": ("frame",),
    "x": ("x", "xpx", "cx", "xcenter", "xcentre"),
    "y": ("y", "ypx", "cy", "ycenter", "ycentre"),
    "w": ("w", "wpx"),
    "h": ("h", "hpx"),
    "width": ("width",),
    "xmin": ("xmin", "x1"),
    "ymin": ("ymin", "y1"),
    "xmax": ("xmax", "x2"),
    "ymax": ("ymax", "y2"),
    "species": ("species", "label", "labels", "class", "classname", "category"),
    "score": ("dscores", "score", "scores", "confidence", "conf", "probability"),  # HerdNet's scores is the class's
}
_POINT_FIELDS = {"image", "x", "y"}
_FRAME_FIELDS = {"frame", "x", "y"}
_BOX_FIELDS = {"image", "xmin", "ymin", "xmax", "ymax"}


def read_csv_labels(path: Path) -> LabelFile:
    """Read points and boxes with the columns of edgecount, HerdNet, DeepForest or the Aerial Elephant Dataset.

    Raises:
        UnknownTableError: The table has no label columns.
        InputError: The table is invalid or ambiguous.
    """
    table = read_csv_table(path, _CSV_ALIASES, (_POINT_FIELDS, _BOX_FIELDS, _FRAME_FIELDS), _infer_elephant_header)
    file = LabelFile(path, "CSV", omits_empty_images=True)
    if "width" in table.fields and not table.fields >= _BOX_FIELDS:
        raise InputError(
            f"{path}: with a width column, x and y may be a box's corner or its centre; "
            "give the centre as x, y, w, h, or the corners as xmin, ymin, xmax, ymax"
        )
    has_species = any(row.cells.get("species") for row in table.rows)
    for row in table.rows:
        with file.collect_errors(location := f"line {row.line_number}"):
            row.check_cell_count()
            labels = file.labels_by_image.setdefault(_get_image_name(table, row), ImageLabels()).labels
            if any(row.cells.get(field) for field in (_POINT_FIELDS | _BOX_FIELDS) - {"image"}):
                species = row.cells["species"] if has_species else UNNAMED_SPECIES
                label = _parse_csv_label(table, row, location, species)
                has_score = is_number(row.cells.get("score", ""))  # an observer's confidence may be a word
                labels.append(replace(label, score=table.parse_number(row, "score")) if has_score else label)
    points = [label.xy for image_labels in file.labels_by_image.values() for label in image_labels.labels]
    if points and max(map(max, points)) <= 1:
        file.errors.append(f"{path}: all coordinates are between 0 and 1; give them in pixels")
    return file


def _get_image_name(table: CsvTable, row: CsvRow) -> str:
    """A video frame is named `video.mp4#12`, or `#12` if the table does not name the video."""
    name = row.cells.get("image", "")
    if row.cells.get("frame") and (not name or is_video(Path(name))):
        return f"{name}#{table.parse_number(row, 'frame'):.0f}"
    if not name:
        raise ValueError("the image name is empty")
    return name


def _parse_csv_label(table: CsvTable, row: CsvRow, location: str, species: str) -> Label:
    if table.fields >= _BOX_FIELDS and (row.cells["xmin"] or "x" not in table.fields):
        xs, ys = ([table.parse_number(row, f"{axis}{bound}") for bound in ("min", "max")] for axis in "xy")
        return Label.from_outline(location, species, xs, ys)
    xy = table.parse_number(row, "x"), table.parse_number(row, "y")
    if table.fields >= {"w", "h"} and (row.cells["w"] or row.cells["h"]):
        return Label(location, species, xy, (table.parse_number(row, "w"), table.parse_number(row, "h")))
    return Label(location, species, xy)


def _infer_elephant_header(cells: list[str]) -> tuple[str, ...] | None:
    return ("image", "x", "y") if len(cells) == 3 and is_number(cells[1]) and is_number(cells[2]) else None


def read_json_labels(path: Path, accept_results: bool = False) -> LabelFile | None:
    """Select the format by the content. Return None if none matches. Raise InputError for invalid JSON.

    Args:
        accept_results: Also read a COCO result list, which a detector may have left in a dataset's directory.
    """
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply for a label file") from None
    keys = content.keys() if isinstance(content, dict) else set()
    for is_match, format_name, read_content in (
        (keys >= {"images", "annotations"}, "COCO", read_coco_dataset),
        (keys >= {"shapes"}, "LabelMe", _read_labelme),
        (keys >= {"classes", "points"}, "DotDotGoose", _read_dotdotgoose),
        (is_label_studio_export(content), "Label Studio", read_label_studio_tasks),
        (accept_results and is_coco_result_list(content), "COCO results", read_coco_results),
    ):
        if is_match:
            file = LabelFile(path, format_name)
            with file.collect_errors(f"read as {format_name}"):
                read_content(content, file)
            return file
    return None


def _read_labelme(content: dict[str, Any], file: LabelFile) -> None:
    labels: list[Label] = []
    size_wh = parse_declared_size(content.get("imageWidth"), content.get("imageHeight"))
    file.labels_by_image[str(content.get("imagePath") or file.path.stem)] = ImageLabels(labels, size_wh)
    file.is_sidecar = True
    # Shapes with the same label and group_id are parts of one animal.
    outlines: dict[tuple[str, object], tuple[str, list[tuple[float, float]]]] = {}
    for number, shape in enumerate(content["shapes"], 1):
        with file.collect_errors(location := f"shape {number}"):
            points = [(float(x), float(y)) for x, y in shape["points"]]
            if shape.get("shape_type") == "circle":
                x, y = points[0]
                radius = dist(*points)
                points = [(x - radius, y - radius), (x + radius, y + radius)]
            group_id = location if shape.get("group_id") is None else shape["group_id"]
            outlines.setdefault((parse_species(shape["label"]), group_id), (location, []))[1].extend(points)
    for (species, _), (location, points) in outlines.items():
        with file.collect_errors(location):
            xs, ys = zip(*points, strict=True)
            label = Label.from_outline(location, species, xs, ys) if points[1:] else Label(location, species, points[0])
            labels.append(label)


def _read_dotdotgoose(content: dict[str, Any], file: LabelFile) -> None:
    for image_name, points_by_species in content["points"].items():
        image_labels = file.labels_by_image[image_name] = ImageLabels()
        for species, points in points_by_species.items():
            for number, point in enumerate(points, 1):
                with file.collect_errors(location := f"{image_name}, {species}, point {number}"):
                    image_labels.labels.append(Label(location, species, (float(point["x"]), float(point["y"]))))


def read_xml_labels(path: Path) -> LabelFile | None:
    """Select the format by the root element. Return None if none matches. Raise InputError for invalid XML."""
    try:
        root = etree.fromstring(path.read_bytes(), etree.XMLParser(resolve_entities=False, no_network=True))
    except etree.XMLSyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid XML: {error.msg}") from None
    if not (read_root := {"annotation": _read_voc, "annotations": read_cvat_labels}.get(root.tag)):
        return None
    dtd = root.getroottree().docinfo.internalDTD
    if dtd is not None and dtd.entities():  # lxml would expand one in an attribute value
        raise InputError(f"{path}: declares XML entities, which are not expanded; remove the DOCTYPE")
    return read_root(path, root)


def _read_voc(path: Path, root: Any) -> LabelFile:
    image_labels = ImageLabels()
    file = LabelFile(path, "Pascal VOC", {root.findtext("filename") or path.stem: image_labels}, is_sidecar=True)
    with file.collect_errors("size"):
        image_labels.declared_size_wh = parse_declared_size(root.findtext("size/width"), root.findtext("size/height"))
    for element in root.findall("object"):
        with file.collect_errors(location := f"line {element.sourceline}"):
            box = {coordinate.tag: coordinate.text for coordinate in element.findall("bndbox/*")}
            xs, ys = ([float(box[f"{axis}min"]), float(box[f"{axis}max"])] for axis in "xy")
            image_labels.labels.append(Label.from_outline(location, element.findtext("name", ""), xs, ys))
    return file
