import numpy as np
import pytest

import edgecount
from builders import write_image
from discs import generate_discs, write_labelled_discs
from edgecount.adaptation import adapt_model, read_examples
from edgecount.inference import load_model
from edgecount.results import open_results
from edgecount.review import ReviewService, update_annotation_database
from edgecount.storage import FlightDatabase
from edgecount.structures import Detections
from edgecount.utils import SILENT_PROGRESS


def test_background_directory_declares_unlisted_images_empty(tmp_path):
    write_image(write_labelled_discs(tmp_path, range(2)) / "ground.png")
    assert [example.name for example in read_examples(tmp_path).unlabelled] == ["ground.png"]
    examples = read_examples(tmp_path, [tmp_path])
    assert [len(example.labels) for example in examples.labelled] == [4, 4, 0] and not examples.unlabelled
    assert examples.labelled[2].searched_xyxy == [(0, 0, 100, 80)]


def test_too_few_labels_are_refused(tmp_path):
    with pytest.raises(edgecount.InputError, match="has 4 labelled or confirmed animals, and at least 5"):
        read_examples(write_labelled_discs(tmp_path, [0]))


def test_a_run_in_a_subdirectory_does_not_hide_the_label_files(tmp_path):
    data = write_labelled_discs(tmp_path / "data", range(2))
    for out in data / "results", tmp_path / "flights/first":
        edgecount.count(data, model=lambda _: Detections.from_arrays([(9, 9)]), species=["rock"], out=out, overlay=True)
    examples = read_examples(data)
    assert [len(example.labels) for example in examples.labelled] == [4, 4] and not examples.unlabelled
    with pytest.raises(edgecount.InputError, match="specify one flight"):
        read_examples(tmp_path / "flights")


def test_labelling_directory_joins_clicks_and_label_files(tmp_path):
    write_image(write_labelled_discs(tmp_path, [0]) / "z.png", generate_discs(1)[0])
    with FlightDatabase.open(update_annotation_database(tmp_path, SILENT_PROGRESS)) as database:
        service = ReviewService(tmp_path, database)
        service.add_animal(service.results.frames[1].row.frame_index, (50, 60), "Red")
    clicked, listed = (examples := read_examples(tmp_path)).labelled
    assert examples.species == ("Red", "blue") and examples.animal_px == 24
    assert clicked.labels.xy.tolist() == [[50, 60]] and not clicked.searched_xyxy
    assert listed.labels.species.tolist() == [0, 0, 1, 1] and listed.searched_xyxy


@pytest.fixture
def reviewed_run(tmp_path):
    """Five frames with a detection on each disc. In the first three, two are confirmed and the rock is rejected."""
    images = [generate_discs(seed, names=["red", "red", "rock", "red"]) for seed in range(5)]
    paths = [write_image(tmp_path / f"site{index}.png", pixels) for index, (pixels, _) in enumerate(images)]
    detections = {pixels.tobytes(): Detections.from_arrays(discs.xy) for pixels, discs in images}
    edgecount.count(paths, model=lambda pixels: detections[pixels.tobytes()], species=["red"], out=tmp_path / "run")
    with open_results(tmp_path / "run") as database:
        service = ReviewService(tmp_path / "run", database)
        for frame, (_, discs) in zip(service.results.frames[:3], images, strict=False):
            frame_xy = service.results.detection_xy[frame.detection_ids]
            ids = [frame.first_detection_id + int(np.hypot(*(frame_xy - xy).T).argmin()) for xy in discs.xy]
            service.set_verdicts([(ids[0], "red"), (ids[1], "red"), (ids[2], None)])
    return tmp_path / "run", [discs.xy for _, discs in images]


def test_review_gives_positives_hard_negatives_and_searched_regions(reviewed_run):
    directory, discs_xy = reviewed_run
    with open_results(directory) as database:
        service = ReviewService(directory, database)
        service.mark_searched(service.results.frames[0].row.frame_index, None)
    examples = read_examples(directory, animal_px=24)
    assert [len(example.labels) for example in examples.labelled] == [3, 2, 2]  # a search accepts the undecided
    assert [bool(example.searched_xyxy) for example in examples.labelled] == [True, False, False]
    for example, xy in zip(examples.labelled, discs_xy, strict=False):
        assert example.rejected_xy.tolist() == [xy[2].tolist()]
    assert sorted(example.name for example in examples.unlabelled) == ["site3.png", "site4.png"]


def test_verdicts_without_a_searched_frame_leave_the_model_unvalidated(reviewed_run, parent_path):
    examples = read_examples(reviewed_run[0], animal_px=24)
    adaptation = adapt_model(load_model(parent_path), examples, SILENT_PROGRESS, 4000)
    assert (
        not adaptation.report.is_exhaustive and "missed animals were not measured" in adaptation.report.deficiencies[0]
    )
    assert adaptation.report.metrics["precision"] == 1  # the undecided animal of each frame is no false positive
    assert adaptation.model.info.is_general and not adaptation.model.info.validation
