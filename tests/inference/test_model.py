"""The model file's metadata and hash, by which unfinished runs resume and engines are cached."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edgecount.inference import ModelInfo, load_model, resolve_model_path
from edgecount.inference.model import TensorRtEngine

STORED_MODEL = Path(__file__).parents[1] / "stored" / "model-1.onnx"


@pytest.mark.parametrize(
    ("name", "expected_sha256"),
    [
        ("penguin", "793004f405783102e5e85e6511a81d475e7e8c345f0f9e9de2f68dcca9f6a18c"),
        ("sheep", "74998c6534b904c407f3ddf52236f6faaa6864328004bfd9509b3a9524f1452e"),
        (STORED_MODEL, "3d58bec53079ef3ceb5d372a8c9cda6ee2fe4739b580df4af2d9a9d4d0f01783"),
    ],
)
def test_model_hash_is_fixed_and_equals_file_hash(name, expected_sha256):
    assert (
        load_model(name).sha256 == expected_sha256 == hashlib.sha256(resolve_model_path(name).read_bytes()).hexdigest()
    )


def test_new_metadata_field_does_not_change_hash():
    class ExtendedInfo(ModelInfo):
        added_field: str | None = None

    model = load_model(STORED_MODEL)
    assert replace(model, info=ExtendedInfo(**dict(model.info))).sha256 == model.sha256


def test_every_metadata_field_is_stored():
    info = load_model(STORED_MODEL).info
    optional = {"imagery": "encoded", "is_general": True, "parent_sha256": "ab", "nms_iou": 0.7, "max_detections": 300}
    exclude = {**dict.fromkeys(optional, True), "tiling": {"is_batched", "has_windows"}}
    assert info.to_dict() == info.model_dump(mode="json", exclude=exclude)
    tiling = info.tiling.model_copy(update={"is_batched": False, "has_windows": True})
    info = info.model_copy(update={**optional, "tiling": tiling})
    assert info.to_dict() == info.model_dump(mode="json")


def test_hash_survives_save_and_load(tmp_path):
    validation = {"fp32": {"images": 2, "f1": np.float64(1e-7), "mae": None, "rmse": float("nan")}}
    model = load_model(STORED_MODEL).replace_info(animal_px=6, validation=validation)
    model.save(tmp_path / "model.onnx")
    assert load_model(tmp_path / "model.onnx").sha256 == model.sha256


def test_engine_metadata_has_fixed_keys(tmp_path):
    model = load_model(STORED_MODEL)
    replace(model, engine=TensorRtEngine(b"plan", "Orin (compute 8.7)", "10.3.0")).save(tmp_path / "model.engine")
    assert json.loads((tmp_path / "model.engine.json").read_text()) == {
        "sha256": hashlib.sha256(b"plan").hexdigest(),
        "gpu": "Orin (compute 8.7)",
        "tensorrt": "10.3.0",
        "model": json.loads(model.proto.metadata_props[0].value),
    }
    assert load_model(tmp_path / "model.engine").info == model.info
