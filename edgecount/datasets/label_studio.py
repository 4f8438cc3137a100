"""Reader of Label Studio's JSON and JSON-MIN exports, whose coordinates are percentages of the image size."""

import cmath
from dataclasses import replace
from math import radians
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from edgecount.datasets.label_file import UNNAMED_SPECIES, ImageLabels, Label, LabelFile
from edgecount.datasets.masks import decode_label_studio_mask
from edgecount.media import IMAGE_SUFFIXES

_Json = dict[str, Any]
_GEOMETRY_KEYS = {"x", "points", "vertices", "rle", "sequence", "imageDataURL"}


def is_label_studio_export(content: Any) -> bool:
    """Return True for one task or a list of tasks."""
    tasks = (task for task in (content if isinstance(content, list) else [content]) if isinstance(task, dict))
    return any(task.keys() >= {"data", "annotations"} or "annotation_id" in task for task in tasks)


def read_label_studio_tasks(content: Any, file: LabelFile) -> None:
    """Add the submitted annotations to `file`. Drafts, predictions and skipped tasks are not labels.

    Of several annotations of one image, the ground truth is used, or else the most recent one.
    """
    file.is_normalized = True
    annotations_by_image: dict[str, list[tuple[str, _Json]]] = {}
    for number, task in enumerate(content if isinstance(content, list) else [content], 1):
        with file.collect_errors(location := f"task {task.get('id', number)}"):
            is_minimal = "data" not in task
            annotations = _expand_minimal_task(task) if is_minimal else task.get("annotations") or []
            for annotation in annotations:
                if not annotation.get("was_cancelled"):
                    name = _parse_image_name(task if is_minimal else task["data"])
                    annotations_by_image.setdefault(name, []).append((location, annotation))
    for name, candidates in annotations_by_image.items():
        location, annotation = max(reversed(candidates), key=lambda candidate: _rank_annotation(candidate[1]))
        with file.collect_errors(location):
            file.labels_by_image[name] = ImageLabels(_parse_results(annotation["result"], location, file))
    if names := [name for name, candidates in annotations_by_image.items() if len(candidates) > 1]:
        file.notes.append(
            f"{file.path}: {len(names):,} images have several annotations, such as {names[0]}; "
            "the ground truth is used, or else the most recent one"
        )


def _rank_annotation(annotation: _Json) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), annotation.get("updated_at") or annotation.get("created_at") or ""


def _expand_minimal_task(task: _Json) -> list[_Json]:
    """JSON-MIN has one object per annotation, with a list of region values for each control."""
    if not task.get("annotation_id"):
        return []
    values = (value for values in task.values() if isinstance(values, list) for value in values)
    # A geometry control and a separate label control each repeat the region, and there is no region id.
    id_keys = "x", "y", "width", "height", "points", "rle"
    results = [{**value, "id": repr([*map(value.get, id_keys)])} for value in values if isinstance(value, dict)]
    return [{**task, "result": results}]


def _parse_image_name(data: _Json) -> str:
    """Return the path in an upload path, a storage URL, or a local files URL (`/data/local-files/?d=path`)."""
    for value in (data.get("image"), *data.values()):
        if isinstance(value, str):
            url = urlsplit(value)
            for path in (*parse_qs(url.query).get("d", ()), unquote(url.path), value):
                if PurePosixPath(path).suffix.lower() in IMAGE_SUFFIXES:
                    return path
    raise ValueError("no field of the task's data names an image")


def _parse_results(results: list[_Json], task_location: str, file: LabelFile) -> list[Label]:
    regions: dict[object, _Json] = {}
    for index, result in enumerate(results):  # a region's geometry and its label may be separate results
        region = regions.setdefault(result.get("id", index), {})
        region.update({**result, **result.get("value", {})})
    labels = []
    for number, region in enumerate(regions.values(), 1):
        parent = regions.get(region.get("parentID"), {})
        is_body_keypoint = "height" in parent and region.get("type", "").startswith("keypoint")
        if _GEOMETRY_KEYS & region.keys() and not is_body_keypoint:
            with file.collect_errors(location := f"{task_location}, region {number}"):
                labels.append(_parse_region(region, location))
    return labels


def _parse_region(region: _Json, location: str) -> Label:
    """Return the label in fractions of the image size. Rotations apply to pixels, which percentages distort."""
    keys = [*(key for key in region if key.endswith("labels")), "choices"]
    species = next((str(region[key][0]) for key in keys if region.get(key)), UNNAMED_SPECIES)
    width, height = (round(float(region[f"original_{side}"])) for side in ("width", "height"))

    def convert_to_pixels(x: float, y: float) -> tuple[float, float]:
        return float(x) * width / 100, float(y) * height / 100

    rotation_deg = float(region.get("rotation") or 0)
    if "rle" in region:
        mask = decode_label_studio_mask(region["rle"], (width, height))
        mask.check_single_instance()
        label = mask.to_label(location, species)
    elif "points" in region:
        label = Label.from_points(location, species, [convert_to_pixels(*point) for point in region["points"]])
    elif "x" not in region:
        raise ValueError(f"the region type {region.get('type')} is not supported")
    elif "radiusX" in region:
        size_wh = convert_to_pixels(2 * float(region["radiusX"]), 2 * float(region["radiusY"]))
        label = Label(location, species, convert_to_pixels(region["x"], region["y"]), size_wh)
        label = label.rotate_box(rotation_deg, is_ellipse=True)
    elif "height" in region:  # a rectangle rotates about its top left corner
        size_wh = convert_to_pixels(region["width"], region["height"])
        corner = complex(*convert_to_pixels(region["x"], region["y"]))
        centre = corner + complex(*size_wh) / 2 * cmath.rect(1, radians(rotation_deg))
        label = Label(location, species, (centre.real, centre.imag), size_wh).rotate_box(rotation_deg)
    else:
        label = Label(location, species, convert_to_pixels(region["x"], region["y"]))
    xy, wh = ((x / width, y / height) for x, y in (label.xy, label.wh))
    return replace(label, xy=xy, wh=wh)
