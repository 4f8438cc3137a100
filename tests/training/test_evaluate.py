import json

import pytest

import edgecount_export
import edgecount_training
from edgecount.inference import load_model
from edgecount_training import evaluate


@pytest.fixture(scope="module")
def penguin_result(real_data_directory):
    return evaluate("penguin", real_data_directory / "penguins", radius=5, blur=True)


def test_blur_lowers_recall_on_real_penguins(penguin_result):
    assert penguin_result.metrics["recall"] > penguin_result.by_blur[3]["recall"] > penguin_result.by_blur[7]["recall"]


def test_penguin_model_meets_its_model_card(penguin_result):
    metrics = penguin_result.metrics
    assert metrics["f1"] >= 0.82 and metrics["mae"] <= 30 and abs(metrics["total_error"]) <= 0.03


def test_sheep_model_meets_its_model_card(real_data_directory):
    metrics = evaluate("sheep", real_data_directory / "sheep/valid", radius=10).metrics
    assert metrics["f1"] >= 0.94 and metrics["mae"] <= 3 and abs(metrics["total_error"]) <= 0.03


def test_eval_prints_json_with_the_blur_metrics(run_cli, labelled_directory):
    options = ("--radius", 3, "--blur", "--json")
    status, output, _ = run_cli("eval", "--model", "penguin", "--data", labelled_directory, *options)
    result = json.loads(output)
    assert status == 0 and result.keys() >= {"precision", "recall", "f1", "mae", "rmse", "total_error"}
    assert result.keys() >= {"by_species", "by_width", "frames_by_scale", "backend", "is_fitted", "held_out"}
    assert list(result["by_blur"]) == ["3", "5", "7"] and result["by_blur"]["7"]["radius_px"] == 3


def test_threshold_replaces_the_models_own(labelled_directory):
    default, strict = (evaluate("penguin", labelled_directory, threshold=value).metrics for value in (None, 0.99))
    assert default["detected"] > 50 and strict["detected"] == 0


def test_general_model_is_scored_on_every_species_at_the_stated_size(data_directory, tmp_path):
    table_path = data_directory / "val/points.csv"
    table_path.write_text(table_path.read_text().replace("penguin", "shag", 30))
    load_model("penguin").replace_info(species=("animal",), is_general=True).save(tmp_path / "general.onnx")
    result = evaluate(tmp_path / "general.onnx", data_directory, animal_px=6)
    assert list(result.by_species) == ["animal"] and result.metrics["f1"] > 0.9
    metrics = evaluate(tmp_path / "general.onnx", data_directory, animal_m=0.9, gsd_cm=3).metrics
    assert metrics["radius_px"] == 10


def test_packages_list_their_public_names():
    assert {"train", "evaluate", "TrainResult", "EvaluationResult"} <= set(dir(edgecount_training))
    assert "export" in dir(edgecount_export)
