"""Reader of YOLO label files: boxes, oriented boxes, polygons and poses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import dist
from pathlib import Path

from edgecount.datasets.label_file import ImageLabels, Label, LabelFile
from edgecount.utils import InputError, read_text, read_yaml

_CONFIG_SEARCH_DEPTH = 3  # from dataset/labels/train/ or dataset/train/labels/ up to dataset/
_MIN_POSE_DISTANCE_RATIO = 1.5


@dataclass(frozen=True)
class YoloConfig:
    """What a dataset's `data.yaml` or `classes.txt` declares."""

    class_names: dict[int, str] | None = None
    keypoint_value_count: int | None = None  # the product of kpt_shape


def find_yolo_config(directory: Path) -> YoloConfig:
    """Read the nearest `data.yaml` or `classes.txt`, in `directory` or above."""
    for parent in (directory, *directory.parents)[:_CONFIG_SEARCH_DEPTH]:
        for path in sorted(parent.glob("*.[yY]*[mM][lL]"), key=lambda path: (not path.name.startswith("data"), path)):
            if path.is_file() and not path.name.startswith(".") and "names" in read_text(path):
                content = read_yaml(path)
                if isinstance(names := content.get("names"), list | dict):
                    pairs = names.items() if isinstance(names, dict) else enumerate(names)
                    class_names = {int(index): str(name) for index, name in pairs if str(index).isdigit()}
                    return YoloConfig(class_names, _parse_keypoint_shape(content.get("kpt_shape"), path))
        for path in (parent / "classes.txt", parent / "obj.names"):
            if path.is_file():
                return YoloConfig(dict(enumerate(read_text(path).strip().splitlines())))
    return YoloConfig()


def _parse_keypoint_shape(shape: object, path: Path) -> int | None:
    match shape:
        case None:
            return None
        case [str(keypoint_count), "2" | "3" as dimension_count] if keypoint_count.isdecimal():
            return int(keypoint_count) * int(dimension_count)
    raise InputError(f"{path}: kpt_shape = {shape}; expected [keypoint count, 2 or 3]")


def read_yolo_labels(path: Path, config: YoloConfig) -> LabelFile:
    """Without `config.class_names`, the species are "class 0", "class 1" and so on."""
    labels: list[Label] = []
    labels_by_image = {path.stem: ImageLabels(labels)}
    file = LabelFile(path, "YOLO", labels_by_image, is_normalized=True, omits_empty_images=True, is_sidecar=True)
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        with file.collect_errors(location := f"line {line_number}"):
            if values := [float(token.replace(",", ".")) for token in line.split()]:
                labels.append(_parse_label(location, values, config))
    return file


def _parse_label(location: str, values: list[float], config: YoloConfig) -> Label:
    class_index, *coordinates = values
    class_names = config.class_names
    if not class_index.is_integer() or class_index < 0 or (class_names is not None and class_index not in class_names):
        raise ValueError(f"class {class_index:g} is not among the class names")
    species = f"class {int(class_index)}" if class_names is None else class_names[int(class_index)]
    if len(coordinates) < 4:
        raise ValueError(f"the line has {len(values)} numbers; expected class, x, y, w, h")
    keypoint_value_count = config.keypoint_value_count or _infer_keypoint_value_count(coordinates)
    if keypoint_value_count or len(coordinates) < 6:
        geometry_count = 4 if len(coordinates) < 6 else 4 + keypoint_value_count
        if len(coordinates) - geometry_count not in (0, 1):
            raise ValueError(f"the line has {len(values)} numbers, but kpt_shape requires {1 + geometry_count}")
        label = Label(location, species, (coordinates[0], coordinates[1]), (coordinates[2], coordinates[3]))
    else:
        geometry_count = len(coordinates) // 2 * 2
        label = Label.from_outline(location, species, coordinates[0:geometry_count:2], coordinates[1:geometry_count:2])
    return replace(label, score=coordinates[-1]) if len(coordinates) > geometry_count else label


def _infer_keypoint_value_count(coordinates: Sequence[float]) -> int:
    """Return the number of keypoint values after the box if the line is a pose, and 0 if it is a polygon.

    The keypoints of a pose lie in its box, and its (w, h) does not. A polygon's second vertex is as near as the others.
    """
    centre_x, centre_y, width, height, *values = coordinates

    def is_in_box(x: float, y: float) -> bool:
        return abs(x - centre_x) <= 0.75 * width and abs(y - centre_y) <= 0.75 * height

    if len(values) >= 3 and len(values) % 3 < 2 and {*values[2::3]} <= {0, 1, 2} and 2 in values[2::3]:
        return len(values) // 3 * 3  # no normalized coordinate equals the visibility flag 2
    for dimension_count in (2, 3):
        keypoints = list(zip(*[iter(values)] * dimension_count, strict=False))
        is_pose = all(is_in_box(x, y) or x == y == 0 for x, y, *_ in keypoints) and not is_in_box(width, height)
        # Near the image's left or top edge, a polygon's vertices are small enough to pass that test.
        distances = [dist(point[:2], (centre_x, centre_y)) for point in keypoints if any(point[:2])]
        is_pose &= dist((width, height), (centre_x, centre_y)) > _MIN_POSE_DISTANCE_RATIO * max(distances, default=0)
        if keypoints and is_pose and len(values) % dimension_count < 2:
            return len(keypoints) * dimension_count
    return 0
