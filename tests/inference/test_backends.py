import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from scipy.spatial import cKDTree

import edgecount
from edgecount.detection import Detector
from edgecount.inference import (
    SHIPPED_MODEL_DIRECTORY,
    list_available_backends,
    list_shipped_models,
    load_model,
    open_backend,
)
from edgecount.inference.backends.selection import GPU_BACKENDS
from edgecount.utils import InputError

needs_openvino = pytest.mark.skipif("openvino" not in list_available_backends(), reason="OpenVINO is for x86")


@pytest.mark.parametrize("backend", [name for name in list_available_backends() if name not in GPU_BACKENDS])
def test_penguin_model_detects_generated_birds(backend, colony):
    pixels, expected_xy = colony
    with edgecount.open_detector("penguin", backend) as detector:
        detections = detector.detect(pixels)
    assert len(detections) == pytest.approx(len(expected_xy), rel=0.05)
    assert np.mean(cKDTree(detections.xy).query(expected_xy)[0] < 2) > 0.95


@pytest.mark.parametrize("backend", [name for name in list_available_backends() if name not in GPU_BACKENDS])
@pytest.mark.parametrize("name", ["penguin", "sheep"])  # a transformer's receptive field is the whole tile
def test_tile_size_does_not_change_detections(name, backend, colony):
    model = load_model(name)
    runtime = open_backend(model, backend)
    results = []
    for tile_px in (2304, 400, 288, 336, 512):  # more shapes than a backend compiles
        info = model.info.model_copy(update={"tiling": model.info.tiling.model_copy(update={"tile_px": tile_px})})
        with Detector(info, runtime, thresholds=[0.02]) as detector:
            results.append(detector.detect(colony[0][:693, :987]))
    assert len(results[0]) > 20
    for detections in results[1:]:
        assert len(detections) == len(results[0])
        assert cKDTree(detections.xy).query(results[0].xy)[0].max() < 0.01


@needs_openvino
def test_cpu_default_is_openvino_int8_with_same_count_without_vnni(colony, tmp_path):
    np.save(tmp_path / "pixels.npy", colony[0])
    script = """
import edgecount, numpy
with edgecount.open_detector("penguin", "cpu") as detector:
    print(len(detector.detect(numpy.load("pixels.npy"))))
"""
    avx2_count = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env={**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    )
    with edgecount.open_detector("penguin", "cpu") as detector:
        assert (detector.backend.name, detector.backend.precision) == ("openvino", "int8")
        assert int(avx2_count) == pytest.approx(len(detector.detect(colony[0])), rel=0.003)


@needs_openvino
def test_no_usage_telemetry_is_sent_and_torch_is_not_imported(tmp_path):
    script = """
import os, sys
def exit_on_network_access(event, _):
    if event.startswith(("socket.connect", "socket.getaddrinfo", "urllib")):
        os._exit(9)
sys.addaudithook(exit_on_network_access)
import edgecount
with edgecount.open_detector("penguin", "openvino"), edgecount.open_detector("penguin", "onnxruntime"):
    pass
assert not any(name.startswith(("openvino_telemetry.", "torch")) for name in sys.modules)
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    environment = {name: value for name, value in os.environ.items() if name not in ("CI", "ORT_DISABLE_TELEMETRY")}
    assert subprocess.run([sys.executable, "-c", script], env={**environment, "HOME": str(tmp_path)}).returncode == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", list_shipped_models())
def test_shipped_models_are_small_portable_and_credited(name):
    model = load_model(name)
    assert (SHIPPED_MODEL_DIRECTORY / f"{name}.onnx").stat().st_size < 3_000_000
    assert (model.proto.ir_version, model.proto.opset_import[0].version) == (8, 17)
    assert model.info.credit and "fp16" in model.info.thresholds


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "not a model that edgecount exported"),
        ({"format_version": 99}, "format 99 is newer"),
        ({"species": []}, "damaged"),
    ],
)
def test_invalid_model_metadata_is_rejected_with_path(tmp_path, metadata, message):
    proto = load_model("penguin").proto
    onnx.helper.set_model_props(proto, {"edgecount": json.dumps(metadata)} if metadata else {})
    onnx.save(proto, tmp_path / "other.onnx")
    with pytest.raises(InputError, match=rf"other\.onnx: .*{message}"):
        load_model(tmp_path / "other.onnx")
