import hashlib
import json
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

import edgecount
import nvidia_doubles
from builders import build_model_info, write_image
from edgecount.detection import Detector
from edgecount.inference import load_model, open_backend
from edgecount.utils import SILENT_PROGRESS, InputError
from edgecount_export import export
from edgecount_export.calibration import measure_activation_ranges, replace_thresholds
from edgecount_export.parity import compute_output_error, open_exact_backend
from edgecount_export.shipping import write_shipped_files
from edgecount_training.checkpoint import Checkpoint, load_checkpoint
from edgecount_training.models.registry import build_network
from edgecount_training.recipe import load_recipe
from encoders import write_encoder


@pytest.fixture(scope="module")
def pixels(colony):
    x, y = np.clip(colony[1][len(colony[1]) // 2].astype(int), 16, (984, 684))
    pixels = np.full((42, 56, 3), 200, np.uint8)
    pixels[5:37, 12:44] = colony[0][y - 16 : y + 16, x - 16 : x + 16]
    return pixels


@pytest.fixture(scope="module")
def tiles():
    return np.random.default_rng(0).integers(0, 256, (3, 84, 112, 3), np.uint8)


@pytest.fixture(scope="module")
def directory(tmp_path_factory, tiles):
    """`best.pt`, a small random transformer, and `packed.onnx`, which has `penguin` as its first stage."""
    directory = tmp_path_factory.mktemp("two-stages")
    spec = {"encoder": str(write_encoder(directory / "encoder", 3)), "blocks": [1, 3], "decoder_widths": [8, 8]}
    recipe = load_recipe("animal", {"network": {**spec, "lora_rank": 2}, "crops": {"size_px": 336}})
    torch.manual_seed(0)
    network = build_network(recipe, 1, 20, 1.0)
    for name, weight in network.named_parameters():
        if name.endswith((".up", "head_species.weight", "head_species.bias")):
            torch.nn.init.normal_(weight, std=0.3)
    info = build_model_info(species=("penguin",), threshold=0.2, tiling=network.tiling, animal_px=5, input_scale=4)
    Checkpoint(recipe, info, network.eval()).save(directory / "best.pt")
    write_shipped_files(directory / "best.pt", "penguin", directory / "packed.onnx", [], 0.15, SILENT_PROGRESS)
    return directory


@pytest.fixture(scope="module")
def model(directory):
    return load_model(directory / "packed.onnx")


def detect_animals(model, pixels, open_model=open_exact_backend):
    with closing(open_model(model)) as backend, Detector(model.info, backend) as detector:
        return detector.detect(pixels)


def test_packed_model_equals_its_checkpoints_and_has_no_encoder_tensor(directory, model, tiles):
    for name in ("best.pt", "packed.pt"):
        network = load_checkpoint(directory / name).network
        expected = network.decode(network(torch.from_numpy(tiles))).detach().numpy()
        assert open_exact_backend(model).infer(tiles) == pytest.approx(expected, abs=2e-3)
    stored = onnx.load(directory / "packed.onnx")
    encoder_names = [tensor.name for tensor in stored.graph.initializer if ".encoder." in tensor.name]
    assert {name.rpartition(".")[2] for name in encoder_names} == {"up", "down"}
    assert json.loads(stored.metadata_props[0].value)["format_version"] == 2  # earlier releases refuse it
    assert model.sha256 == hashlib.sha256((directory / "packed.onnx").read_bytes()).hexdigest()
    assert model.replace_info(credit="other").sha256 != model.sha256


def test_exported_file_has_both_stages_and_needs_no_encoder(directory, model, pixels, tmp_path, monkeypatch):
    export(directory / "packed.onnx", tmp_path / "a.onnx")
    onnx.checker.check_model(tmp_path / "a.onnx")
    monkeypatch.delattr("edgecount.inference.packing.load_encoder_weights")
    exported = load_model(tmp_path / "a.onnx")
    assert exported.proposal.info == model.proposal.info and exported.sha256 == replace(exported).sha256
    assert exported.sha256 != replace(exported, proposal=None).sha256
    expected = detect_animals(model, pixels)
    assert len(expected) > 0
    blank = np.full_like(pixels, 200)  # it has no proposal, but the random transformer has peaks everywhere
    assert len(detect_animals(exported, blank)) == 0 < len(detect_animals(replace(exported, proposal=None), blank))
    assert np.array_equal(detect_animals(exported, pixels).xy, expected.xy)


def test_packed_model_refuses_another_encoder(directory, monkeypatch):
    monkeypatch.setattr("edgecount.inference.encoder.compute_encoder_sha256", lambda _: "0" * 64)
    with pytest.raises(InputError, match="that the model was trained with"):
        load_model(directory / "packed.onnx")


def test_export_attaches_a_proposal_model_and_fits_its_threshold(model, pixels, tmp_path, run_cli):
    replace(model, proposal=None).save(tmp_path / "main.onnx")
    write_image(tmp_path / "samples/a.png", pixels)
    options = "--proposal", "penguin", "--data", tmp_path / "samples"
    status, _, error = run_cli("export", tmp_path / "main.onnx", *options, "--out", tmp_path / "a.onnx")
    assert status == 0, error
    (threshold,) = load_model(tmp_path / "a.onnx").proposal.info.thresholds["fp32"]
    assert "Proposal stage: INT8 counts" in error
    assert f"Proposal threshold {threshold:.3f}" in error and (threshold,) != model.proposal.info.thresholds["fp32"]
    assert edgecount.count(
        tmp_path / "samples", model=tmp_path / "a.onnx", out=tmp_path / "out", animal_px=5
    ).detections
    with pytest.raises(InputError, match="--proposal: the model does not detect penguin"):
        export(tmp_path / "main.onnx", tmp_path / "b.onnx", proposal="sheep")


@pytest.mark.parametrize(
    ("name", "shape"), [("tokens", (3, 128, 6, 8)), ("hidden", (3, 8, 12, 16)), ("logits", (3, 1, 12, 16))]
)
def test_intermediate_tensors_have_stable_names(model, tiles, name, shape):
    assert open_backend(model.select_output(name), "onnxruntime").infer(tiles).shape == shape


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", TensorProto.FLOAT16), ("int8", TensorProto.INT8)])
def test_linear_layers_have_the_reduced_precision(model, tiles, precision, dtype):
    validated = replace_thresholds(model, precision, (0.2,))
    validated = validated.replace_info(int8_ranges=measure_activation_ranges(model.proto, tiles))
    converted = validated.convert_if_validated(precision)
    assert sum(len(tensor.dims) == 2 and tensor.data_type == dtype for tensor in converted.proto.graph.initializer) >= 6
    outputs = [open_exact_backend(variant).infer(tiles) for variant in (model, converted)]
    assert 0 < compute_output_error(model.info, *outputs) < 0.01
    backend = open_backend(validated, "cpu")
    assert (backend.name, backend.precision) == ("onnxruntime", "int8" if precision == "int8" else "fp32")


def test_tensorrt_runs_both_stages_from_the_cache_and_from_an_exported_engine(model, pixels, tmp_path, monkeypatch):
    machine = nvidia_doubles.FakeMachine()
    monkeypatch.setitem(sys.modules, "tensorrt", nvidia_doubles.build_tensorrt_module(machine))
    monkeypatch.setitem(sys.modules, "pycuda.driver", nvidia_doubles.build_pycuda_module(machine))
    monkeypatch.setattr("edgecount.inference.backends.tensorrt.user_cache_path", lambda _: tmp_path / "cache")
    export(model.name, tmp_path / "a.engine", format="tensorrt")
    engine_model = load_model(tmp_path / "a.engine")
    assert engine_model.proposal.engine and engine_model.proposal.info.precision == "fp16"
    expected_count = len(detect_animals(model, pixels))
    assert expected_count > 2
    for variant in (model, engine_model):
        assert len(detect_animals(variant, pixels, open_backend)) == pytest.approx(expected_count, abs=2)
    assert len(list(tmp_path.glob("cache/*.engine"))) == 2 and not machine.memory
