"""Reader of CVAT's XML formats, "CVAT for images 1.1" and "CVAT for video 1.1"."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgecount.datasets.label_file import ImageLabels, Label, LabelFile, merge_instance_parts, parse_declared_size
from edgecount.datasets.masks import Mask
from edgecount.media import is_video

_Element = Any  # of lxml


def read_cvat_labels(path: Path, root: _Element) -> LabelFile:
    """Read the `annotations` element. Shapes with the same label and group are one animal, unless all are points."""
    file = LabelFile(path, "CVAT", lists_unannotated_images=True)
    for image in root.findall("image"):
        with file.collect_errors(f"line {image.sourceline}"):
            size_wh = parse_declared_size(image.get("width"), image.get("height"))
            image_labels = file.labels_by_image.setdefault(image.attrib["name"], ImageLabels([], size_wh))
            image_labels.labels += _parse_shapes(((shape, shape) for shape in image.iterchildren("*")), file)

    source = root.findtext("meta//source") or ""
    video_name = source if is_video(Path(source)) else ""
    if len({track.get("task_id") for track in root.findall("track")}) > 1:
        file.errors.append(f"{path}: has the tracks of several tasks; export each task separately")
    shapes_by_frame = defaultdict(list)
    for track in root.findall("track"):
        for shape in track.iterchildren("*"):
            with file.collect_errors(f"line {shape.sourceline}"):
                if shape.tag != "attribute" and shape.get("outside") != "1":
                    shapes_by_frame[int(shape.attrib["frame"])].append((shape, track))
    for frame_index, shapes in shapes_by_frame.items():
        file.labels_by_image[f"{video_name}#{frame_index}"] = ImageLabels(_parse_shapes(shapes, file))
    return file


def _parse_shapes(shapes: Iterable[tuple[_Element, _Element]], file: LabelFile) -> list[Label]:
    """Parse pairs of a shape and the element that has its label and group: the shape itself, or its track."""
    groups: dict[tuple[str, object], list[Label]] = defaultdict(list)
    for index, (shape, owner) in enumerate(shapes):
        with file.collect_errors(location := f"line {shape.sourceline}"):
            if shape.tag != "tag":  # a tag classifies the whole image
                species = owner.attrib["label"]
                group_id = owner.get("group_id", "0")
                groups[species, index if group_id == "0" else group_id] += _parse_shape(shape, location, species)
    if not file.notes and any(sum(part.is_box for part in parts) > 1 for parts in groups.values()):
        file.notes.append(f"{file.path}: grouped shapes with the same label are one animal; ungroup separate animals")
    return [label for parts in groups.values() for label in merge_instance_parts(parts)]


def _parse_shape(shape: _Element, location: str, species: str) -> list[Label]:
    def parse_attributes(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    match shape.tag:
        case "points":
            return [Label(location, species, point) for point in _parse_points(shape)]
        case "polygon" | "polyline":
            return [Label.from_points(location, species, _parse_points(shape))]
        case "skeleton":
            joints = [joint for joint in shape.findall("points") if joint.get("outside") != "1"]
            points = [point for joint in joints for point in _parse_points(joint)]
            return [Label.from_points(location, species, points)] if points else []
        case "box":
            xs, ys = parse_attributes("xtl", "xbr"), parse_attributes("ytl", "ybr")
            label = Label.from_outline(location, species, xs, ys)
        case "ellipse":
            x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
            label = Label(location, species, (x, y), (2 * radius_x, 2 * radius_y))
        case "mask":
            left, top, width, height = map(round, parse_attributes("left", "top", "width", "height"))
            mask = Mask.from_runs([int(length) for length in shape.attrib["rle"].split(",")], (width, height))
            mask.check_single_instance()
            label = replace(mask, left_px=left + mask.left_px, top_px=top + mask.top_px).to_label(location, species)
        case _:
            raise ValueError(f"the shape type {shape.tag} is not supported; use boxes, points, polygons or masks")
    return [label.rotate_box(float(shape.get("rotation", 0)), is_ellipse=shape.tag == "ellipse")]


def _parse_points(shape: _Element) -> list[tuple[float, float]]:
    pairs = (pair.split(",") for pair in shape.attrib["points"].split(";"))
    return [(float(x), float(y)) for x, y in pairs]
