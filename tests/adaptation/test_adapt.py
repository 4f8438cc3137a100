import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest

import edgecount
from builders import write_image
from discs import SPECIES, generate_discs, write_labelled_discs
from edgecount.adaptation import adapt_model, read_examples
from edgecount.adaptation.proposals import adapt_proposal_stage
from edgecount.cli.formatting import format_adaptation
from edgecount.detection import MIN_PROPOSAL_THRESHOLD, Detector
from edgecount.evaluation import compute_point_metrics
from edgecount.inference import load_model
from edgecount.structures import Detections
from edgecount.utils import SILENT_PROGRESS
from edgecount_export.parity import open_exact_backend


@pytest.fixture(scope="module")
def adapted(parent_path, tmp_path_factory):
    directory = write_labelled_discs(tmp_path_factory.mktemp("discs"), range(4))
    write_image(directory / "unlisted.png", generate_discs(50)[0])
    (directory / "truncated.png").write_bytes((directory / "unlisted.png").read_bytes()[:2000])
    return edgecount.adapt(directory, tmp_path_factory.mktemp("adapted"), model=parent_path, animal_m=2)


def score_new_images(detector):
    images = [generate_discs(seed) for seed in range(100, 105)]
    labels = [discs[discs.species < len(SPECIES)] for _, discs in images]
    return compute_point_metrics([detector.detect(pixels) for pixels, _ in images], labels, 12)


def test_adapted_model_finds_each_species_once_and_ignores_unlabelled_objects(adapted):
    assert adapted.info.species == SPECIES
    with edgecount.open_detector(adapted.model) as detector:
        assert score_new_images(detector)["f1"] > 0.94


def test_fp16_graph_keeps_the_species_apart(adapted):
    model = load_model(adapted.model).replace_info(thresholds={"fp32": (0.5, 0.5), "fp16": (0.5, 0.5)})
    with Detector(model.info, open_exact_backend(model.convert_if_validated("fp16"))) as detector:
        assert score_new_images(detector)["f1"] > 0.94


def test_model_records_its_parent_scale_and_validation(adapted, parent_path):
    info = load_model(adapted.model).info
    assert info.parent_sha256 == hashlib.sha256(parent_path.read_bytes()).hexdigest()
    assert (info.animal_px, info.animal_m, info.is_general) == (24, 2, False)
    assert info.tested_px[0] <= 24 <= info.tested_px[1] and info.imagery
    assert (info.validation["fp32"]["labelled"], info.validation["fp32"]["folds"]) == (16, 4)


def test_image_without_a_label_entry_is_suggested_instead_of_taken_as_empty(adapted):
    assert adapted.validation.metrics["images"] == 4
    assert adapted.uncertain_images == ["unlisted.png"]
    assert adapted.needs_more_labels and "blue has 8 labels" in adapted.validation.deficiencies[0]


def test_printed_interval_is_limited_to_the_labelled_ground(adapted):
    text = "\n".join(format_adaptation(adapted))
    assert text.count("% on the labelled ground") == len(SPECIES) and "On other ground" in text
    assert "unvalidated" not in text
    failed = replace(adapted, info=adapted.info.model_copy(update={"is_general": True}))
    assert "unvalidated" in "\n".join(format_adaptation(failed))


def test_cross_validation_does_not_credit_random_labels(parent_path, tmp_path):
    examples = read_examples(write_labelled_discs(tmp_path, range(3), names=["red"] * 5))
    rng = np.random.default_rng(0)
    labelled = [
        replace(example, labels=replace(example.labels, xy=rng.uniform(10, 134, (5, 2))))
        for example in examples.labelled
    ]
    adaptation = adapt_model(load_model(parent_path), replace(examples, labelled=labelled), SILENT_PROGRESS, 3000)
    assert adaptation.report.metrics["f1"] < 0.3
    assert adaptation.model.info.is_general  # so that runs are marked as unvalidated


def test_a_common_species_does_not_validate_one_that_is_never_found(parent_path, tmp_path):
    examples = read_examples(write_labelled_discs(tmp_path, range(3), names=["red"] * 5))
    first, *others = examples.labelled
    first = replace(first, labels=replace(first.labels, species=np.array([1, 0, 0, 0, 0])))
    examples = replace(examples, species=("red", "rare"), labelled=[first, *others])
    adaptation = adapt_model(load_model(parent_path), examples, SILENT_PROGRESS, 3000)
    assert adaptation.report.metrics["f1"] > 0.7 and adaptation.report.by_species["rare"]["f1"] == 0
    assert adaptation.model.info.is_general


def test_one_large_image_is_sampled_and_validated_in_strips(parent_path, tmp_path, monkeypatch):
    from edgecount.adaptation.adapter import extract_features

    token_counts = []

    def count_tokens(*arguments):
        feature_maps = extract_features(*arguments)
        token_counts.extend(np.prod(feature_map.tokens.shape[:2]) for feature_map in feature_maps)
        return feature_maps

    monkeypatch.setattr("edgecount.adaptation.adapter.extract_features", count_tokens)
    examples = read_examples(write_labelled_discs(tmp_path, [0], names=["red"] * 100, side_px=816))
    report = adapt_model(load_model(parent_path), examples, SILENT_PROGRESS, token_budget=4000).report
    assert sum(token_counts) < 4500  # the whole image has over 10,000
    assert report.is_spatial and report.metrics["f1"] > 0.9
    assert report.metrics["labelled"] == pytest.approx(100, rel=0.3)


def test_command_prints_only_json_and_keeps_foreign_files(parent_path, tmp_path, run_cli):
    data = write_labelled_discs(tmp_path / "data", range(2), side_px=96, names=["red"] * 3)
    arguments = "adapt", "--data", data, "--model", parent_path, "--out"
    status, output, _ = run_cli(*arguments, tmp_path / "out", "--json")
    assert status == 0 and json.loads(output)["species"] == ["red"]

    (tmp_path / "model.onnx").write_text("the user's")
    status, _, error = run_cli(*arguments, tmp_path)
    assert status == 2 and "would be overwritten" in error
    assert (tmp_path / "model.onnx").read_text() == "the user's"


def test_unsuitable_parents_are_refused(adapted, tmp_path):
    data = write_labelled_discs(tmp_path, range(2))
    for model, message in ("penguin", "is not a vit-heatmap model"), (adapted.model, "is already adapted"):
        with pytest.raises(edgecount.InputError, match=message):
            edgecount.adapt(data, tmp_path / "out", model=model)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("proposal_score", [0.05, 0.01])
def test_proposal_threshold_is_lowered_or_the_stage_is_removed(parent_path, tmp_path, monkeypatch, proposal_score):
    examples = read_examples(write_labelled_discs(tmp_path, [0], names=["red"] * 6, side_px=960))
    proposals = [Detections.from_arrays(examples.labelled[0].labels.xy, score=proposal_score)]
    monkeypatch.setattr("edgecount.adaptation.proposals.detect_proposals", lambda *_: proposals)
    stage = load_model("penguin")
    fit = adapt_proposal_stage(stage, load_model(parent_path).info, examples.labelled, SILENT_PROGRESS)
    assert fit.scenes[0].is_proposed.all()
    if proposal_score < MIN_PROPOSAL_THRESHOLD:
        assert fit.model is None and "removed" in fit.note
    else:
        assert all(threshold < proposal_score for (threshold,) in fit.model.info.thresholds.values())
        assert sum(np.prod(window.size_wh) for window in fit.scenes[0].windows) < 0.2 * 960**2
