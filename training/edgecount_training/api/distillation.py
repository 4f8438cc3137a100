"""`distil`: an adapted model labels unlabelled photos, and a small network is trained on them."""

import json
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from edgecount.adaptation import MIN_VALIDATED_F1, ExampleSet, read_examples
from edgecount.detection import Detector, iter_evenly_spread, select_scale
from edgecount.evaluation import Metrics, compute_point_metrics, get_match_radius_px
from edgecount.inference import SHIPPED_MODEL_DIRECTORY, Model, ModelInfo, load_model, open_backend
from edgecount.media import encode_jpeg, find_images, read_image, read_photo
from edgecount.options import DistilOptions, accept_options
from edgecount.sources import get_recorded_gsd_m
from edgecount.structures import resize_image
from edgecount.utils import SILENT_PROGRESS, InputError, Progress
from edgecount_training.api.training import train
from edgecount_training.checkpoint import BEST_CHECKPOINT_NAME, LAST_CHECKPOINT_NAME, load_checkpoint

_DIRECTORY_NAME = "distilled"
_INITIAL_CHECKPOINT = SHIPPED_MODEL_DIRECTORY / "animal-proposal.pt"
# The teacher labels a number of photos that is proportional to the training time, so that a repeated call can resume.
_PIXELS_PER_MINUTE = 60_000_000
_LABELS_PER_MINUTE = 2_000
_MIN_PHOTOS = 10
_MAX_PHOTOS = 5_000
_MIN_PSEUDO_LABELS = 20


@dataclass(frozen=True)
class DistilResult:
    """A small one-stage model.

    Attributes:
        model: The path of `model.onnx`, for counting.
        checkpoint: The path of `best.pt`.
        info: The model's metadata. `info.validation["fp32"]` holds its metrics on the labels, which it was not
            trained on. It is absent if no labelled region was searched fully.
        agreement: Its cross-validated metrics on held-out photos, with the teacher's detections as the labels.
    """

    model: Path
    checkpoint: Path
    info: ModelInfo
    agreement: Metrics

    def to_json(self) -> dict[str, Any]:
        """Return the `distilled` object of `adapt --distil --json`."""
        metrics = self.info.validation.get("fp32")
        return {"model": self.model, "checkpoint": self.checkpoint, "metrics": metrics, "agreement": self.agreement}


def check_distillation(photos: Path, output_directory: Path) -> None:
    """Raise InputError if `photos` has no images, or `output_directory` already has a distilled model."""
    find_images([photos])
    directory = output_directory / _DIRECTORY_NAME
    if (directory / BEST_CHECKPOINT_NAME).exists() and not (directory / LAST_CHECKPOINT_NAME).exists():
        raise InputError(f"{directory}: already holds a trained model; choose another --out")


@accept_options(DistilOptions)
def distil(options: DistilOptions, *, progress: Progress = SILENT_PROGRESS) -> DistilResult:
    """Train a small, fast model on the detections of an adapted one. Repeating the call resumes an interrupted run.

    Args:
        progress: Receives the progress of labelling and of training, and messages.

    Returns:
        The paths of the small model, its metrics on the labels, and its agreement with the teacher.

    Raises:
        InputError: An option is invalid, the teacher finds too few animals, or the small model's agreement is below
            an F1 of 0.5.
    """
    check_distillation(options.photos, options.out)
    teacher = load_model(options.teacher)
    if teacher.info.animal_px is None:
        raise InputError(f"{options.teacher}: does not record its animal size; give a model that `adapt` wrote")
    animal_m = None if options.animal_px else teacher.info.animal_m
    examples = read_examples(options.data, (), options.animal_px, animal_m, options.images)
    if (species := examples.species) != teacher.info.species:
        raise InputError(f"{options.data}: has the species {species}, and the teacher {teacher.info.species}")
    labelled_paths = {example.path.resolve() for example in examples.labelled if example.path}
    paths = [path for path in find_images([options.photos]) if path.resolve() not in labelled_paths]
    with TemporaryDirectory(prefix="edgecount-") as directory:
        label_counts = _write_pseudo_labels(teacher, paths, Path(directory), options, progress)
        if label_counts[name := min(species, key=label_counts.__getitem__)] < _MIN_PSEUDO_LABELS:
            raise InputError(
                f"{options.photos}: the adapted model finds {label_counts[name]} of {name} in the unlabelled photos, "
                f"and at least {_MIN_PSEUDO_LABELS} are required; add photos"
            )
        result = train(
            "distilled",
            Path(directory),
            options.out / _DIRECTORY_NAME,
            minutes=options.minutes,
            init=options.init or _INITIAL_CHECKPOINT,
            animal_m=teacher.info.animal_m,
            progress=progress,
        )
    if result is None:
        raise InputError("distil runs in one process; do not start it with torchrun")
    # The figures of `train` measure only the agreement with the teacher, so the model must not carry them.
    student = load_model(result.model)
    metrics = _evaluate_on_examples(student, examples)
    student = student.replace_info(
        validation={"fp32": metrics} if metrics else {},
        is_general=not metrics or (metrics["f1"] or 0) < MIN_VALIDATED_F1,
        parent_sha256=teacher.sha256,
    )
    student.save(result.model)
    replace(load_checkpoint(result.checkpoint), info=student.info).save(result.checkpoint)
    return DistilResult(result.model, result.checkpoint, student.info, result.info.validation["fp32"])


def _write_pseudo_labels(
    teacher: Model, paths: Sequence[Path], directory: Path, options: DistilOptions, progress: Progress
) -> Counter[str]:
    """Write a sample of the photos, at the teacher's animal size, with its detections as COCO. Return their counts."""
    info = teacher.info
    side_px = info.animal_px or 0
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    pixel_count = 0
    with closing(open_backend(teacher)) as backend, Detector(info, backend) as detector:
        for path in islice(iter_evenly_spread(paths), _MAX_PHOTOS):
            try:
                zoom = select_scale(info, options.animal_px, get_recorded_gsd_m(read_photo(path).frame)).scale_factor
                pixels = resize_image(read_image(path), zoom)
            except InputError as error:
                progress.note(f"Skipped {error}")
                continue
            # The name and, where possible, the tags are kept, because they decide the validation split.
            name = Path(str(len(images)), path.name if zoom == 1 else f"{path.stem}.jpg")
            (directory / name).parent.mkdir()
            if zoom == 1:
                shutil.copyfile(path, directory / name)
            else:
                (directory / name).write_bytes(encode_jpeg(pixels, 97))
            height, width = pixels.shape[:2]
            images.append({"id": len(images), "file_name": name.as_posix(), "width": width, "height": height})
            detections = detector.detect(pixels)
            for (x, y), species in zip(detections.xy.round(1).tolist(), detections.species.tolist(), strict=True):
                bbox = [x - side_px / 2, y - side_px / 2, side_px, side_px]
                annotations.append({"image_id": len(images) - 1, "category_id": species + 1, "bbox": bbox})
            pixel_count += width * height
            minutes = max(pixel_count / _PIXELS_PER_MINUTE, len(annotations) / _LABELS_PER_MINUTE)
            progress.advance(max(len(images) / len(paths), min(minutes / options.minutes, 1)), 1, "labelling photos")
            if minutes >= options.minutes and len(images) >= _MIN_PHOTOS:
                break
    categories = [{"id": index, "name": name} for index, name in enumerate(info.species, 1)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(document))
    progress.note(f"Labelled {len(annotations):,} animals in {len(images):,} of {len(paths):,} photos")
    return Counter(info.species[annotation["category_id"] - 1] for annotation in annotations)


def _evaluate_on_examples(model: Model, examples: ExampleSet) -> Metrics | None:
    """Return the metrics in the exhaustively labelled regions, or None if they have no label."""
    species_indices = np.array([examples.species.index(name) for name in model.info.species])
    detections, labels = [], []
    with closing(open_backend(model, "cpu")) as backend, Detector(model.info, backend) as detector:
        for example in (example for example in examples.labelled if example.searched_xyxy):
            zoom = example.zoom * (model.info.animal_px or 1) / examples.animal_px
            points = detector.detect(example.load_pixels(), zoom)
            points = replace(points, species=species_indices[points.species])
            detections.append(points[example.is_searched(points.xy)].scale_coordinates(zoom))
            labels.append(example.labels[example.is_searched(example.labels.xy)].scale_coordinates(zoom))
    if not any(map(len, labels)):
        return None
    return compute_point_metrics(detections, labels, get_match_radius_px(model.info.animal_px))
