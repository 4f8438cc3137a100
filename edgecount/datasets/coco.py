"""Readers of COCO datasets, with boxes, polygons or masks, and of COCO result lists."""

from collections import defaultdict
from dataclasses import replace
from math import nan
from statistics import median
from typing import Any

from edgecount.datasets.label_file import ImageLabels, Label, LabelFile, parse_declared_size, parse_species
from edgecount.datasets.masks import decode_coco_mask

_CROWD_MESSAGE = "iscrowd is set, and a crowd has no count; label each animal separately"
_MAX_MASK_SIZE_RATIO = 3.0  # a mask with iscrowd that is this much longer than its species' median is a crowd


def read_coco_dataset(content: dict[str, Any], file: LabelFile) -> None:
    """Add the annotations to `file`. CVAT sets iscrowd on every mask, so there the mask's shape decides."""
    species_by_id = {category["id"]: parse_species(category["name"]) for category in content["categories"]}
    file.lists_unannotated_images = True
    labels_by_id = {}
    for image in content["images"]:
        image_labels = ImageLabels(declared_size_wh=parse_declared_size(image.get("width"), image.get("height")))
        labels_by_id[image["id"]] = file.labels_by_image.setdefault(str(image["file_name"]), image_labels).labels
    annotations = content["annotations"]
    is_flag_constant = all(isinstance(annotation, dict) and annotation.get("iscrowd") for annotation in annotations)
    flagged_labels = []
    lengths_px = defaultdict(list)
    for index, annotation in enumerate(annotations):
        with file.collect_errors(location := f"annotation {annotation.get('id', index)}"):
            if annotation["image_id"] not in labels_by_id or annotation["category_id"] not in species_by_id:
                raise ValueError("image_id or category_id is not defined in the file")
            label = _parse_annotation(annotation, location, species_by_id[annotation["category_id"]])
            if annotation.get("iscrowd"):
                is_flag_meaningless = is_flag_constant or "attributes" in annotation  # the key is CVAT's extension
                if not (is_flag_meaningless and isinstance(annotation.get("segmentation"), dict)):
                    raise ValueError(_CROWD_MESSAGE)
                try:
                    decode_coco_mask(annotation["segmentation"]).check_single_instance()
                except ValueError as error:
                    raise ValueError(f"iscrowd is set, and {error}") from None
                flagged_labels.append(label)
            if label.is_box:
                lengths_px[label.species].append(max(label.wh))
            labels_by_id[annotation["image_id"]].append(label)
    median_lengths_px = {species: median(lengths) for species, lengths in lengths_px.items()}
    for label in flagged_labels:
        with file.collect_errors(label.location):
            if max(label.wh) > _MAX_MASK_SIZE_RATIO * median_lengths_px[label.species]:
                raise ValueError(f"the mask is {max(label.wh):g} px long, far more than the others; {_CROWD_MESSAGE}")


def is_coco_result_list(content: Any) -> bool:
    """Return True for a detector's output, such as Ultralytics' `predictions.json`."""
    first_result = content[0] if isinstance(content, list) and content else None
    return isinstance(first_result, dict) and first_result.keys() >= {"bbox", "score"}


def read_coco_results(content: list[dict[str, Any]], file: LabelFile) -> None:
    """Add the detections to `file`. Without a `file_name`, the `image_id` must be the image's stem."""
    file.omits_empty_images = True
    for number, result in enumerate(content, 1):
        with file.collect_errors(location := f"result {number}"):
            species = result.get("category_name") or f"class {result['category_id']}"
            image_name = str(result.get("file_name") or result["image_id"])
            image_labels = file.labels_by_image.setdefault(image_name, ImageLabels())
            image_labels.labels.append(_parse_annotation(result, location, species))


def _parse_annotation(annotation: dict[str, Any], location: str, species: str) -> Label:
    segmentation = annotation.get("segmentation")
    if segmentation and not any((annotation.get("bbox") or ())[2:]):
        if isinstance(segmentation, dict):
            label = decode_coco_mask(segmentation).to_label(location, species)
        else:
            xs, ys = ([float(value) for polygon in segmentation for value in polygon[axis::2]] for axis in (0, 1))
            label = Label.from_points(location, species, list(zip(xs, ys, strict=True)))
    else:
        x, y, width, height = map(float, annotation["bbox"])
        size_wh = (width, height) if width or height else (nan, nan)
        label = Label(location, species, (x + width / 2, y + height / 2), size_wh)
        if isinstance(attributes := annotation.get("attributes"), dict):
            label = label.rotate_box(float(attributes.get("rotation") or 0))
    return label if annotation.get("score") is None else replace(label, score=float(annotation["score"]))
