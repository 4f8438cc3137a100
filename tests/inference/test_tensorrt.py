"""The TensorRT backend's logic, against test doubles. No GPU is used."""

import inspect
import json
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import cKDTree

import edgecount
import nvidia_doubles
from builders import write_image
from edgecount.detection import Detector
from edgecount.inference import TilingConfig, load_model, open_backend
from edgecount.utils import GpuError, InputError
from edgecount_export import export
from edgecount_export.parity import open_exact_backend

RELEASES = {"10.3": "10.3.0", "10.16": "10.16.1.11", "11": "11.4.0.106"}


def load_real_api(name):
    if not os.environ.get("EDGECOUNT_NVIDIA_API"):
        pytest.skip("EDGECOUNT_NVIDIA_API does not name the directory that .ci/nvidia_api.py wrote")
    return json.loads(Path(os.environ["EDGECOUNT_NVIDIA_API"], f"{name}.json").read_text())


@pytest.fixture
def install_doubles(monkeypatch, tmp_path):
    def install_doubles(machine):
        monkeypatch.setitem(sys.modules, "tensorrt", nvidia_doubles.build_tensorrt_module(machine))
        monkeypatch.setitem(sys.modules, "pycuda.driver", nvidia_doubles.build_pycuda_module(machine))
        monkeypatch.setattr("edgecount.inference.backends.tensorrt.user_cache_path", lambda _: tmp_path / "cache")
        return machine

    return install_doubles


@pytest.fixture
def machine(install_doubles):
    return install_doubles(nvidia_doubles.FakeMachine())


@pytest.fixture
def model(tmp_path):
    """The penguin model on small tiles, so that a frame takes several batches."""
    small_tile_model = load_model("penguin").replace_info(tiling=TilingConfig(tile_px=320, margin_px=80, align_px=16))
    small_tile_model.save(tmp_path / "small.onnx")
    return load_model(tmp_path / "small.onnx")


def detect_animals(model, backend, pixels):
    with Detector(model.info, backend) as detector:
        return detector.detect(pixels)


def has_matching_overload(docstring, arguments):
    """Whether one of the overloads in a pybind11 docstring takes exactly these arguments, `self` aside."""
    for overload in re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", docstring, re.MULTILINE):
        parameters = [part for part in re.split(r", (?=\w+: )", overload) if part and not part.startswith("self:")]
        if sum(" = " not in part for part in parameters) <= len(arguments) <= len(parameters):
            return True
    return False


@pytest.mark.parametrize("release", RELEASES)
def test_backend_uses_only_api_of_each_tensorrt_release(install_doubles, model, colony, release):
    real_api = load_real_api(f"tensorrt-{release}")
    machine = install_doubles(nvidia_doubles.FakeMachine(RELEASES[release]))
    for name, owner, attribute in list(nvidia_doubles.iter_public_names(sys.modules["tensorrt"])):
        member = getattr(owner, attribute)
        assert name in real_api
        if isinstance(real_api[name], int):
            setattr(owner, attribute, real_api[name])
        elif inspect.isfunction(member):
            assert has_matching_overload(real_api[name], list(inspect.signature(member).parameters)[1:]), name
        elif attribute in ("Builder", "Logger", "OnnxParser", "Runtime"):
            assert has_matching_overload(real_api[f"{name}.__init__"], inspect.signature(member).parameters), name

    with closing(open_backend(model)) as backend:
        assert len(detect_animals(model, backend, colony[0][:300, :400])) > 20
    ((network, _),) = machine.builds
    assert network._flags == 1 << real_api["NetworkDefinitionCreationFlag.STRONGLY_TYPED"]


def test_pycuda_double_is_subset_of_real_api():
    real_api = load_real_api("pycuda")
    for name, owner, attribute in nvidia_doubles.iter_public_names(nvidia_doubles.build_pycuda_module(None)):
        assert name in real_api
        assert not isinstance(real_api[name], int) or real_api[name] == getattr(owner, attribute)
    assert "mem_flags=0" in real_api["pagelocked_empty"]  # the one keyword that is used


@pytest.mark.parametrize("is_integrated", [False, True], ids=["desktop", "jetson"])
def test_batches_match_single_tiles_and_buffers_are_allocated_once(install_doubles, model, colony, is_integrated):
    machine = install_doubles(nvidia_doubles.FakeMachine(is_integrated=is_integrated))
    fp16_model = model.convert_if_validated("fp16")
    with closing(open_backend(model)) as backend:
        allocation_count = machine.allocation_count
        assert (backend.name, backend.precision) == ("tensorrt", "fp16")
        for pixels in (colony[0], colony[0][:200, :250]):
            detections = detect_animals(model, backend, pixels)
            expected = detect_animals(fp16_model, open_exact_backend(fp16_model), pixels)
            assert len(detections) == len(expected) > 10
            assert cKDTree(detections.xy).query(expected.xy)[0].max() < 0.5
    assert sorted(machine.batch_sizes) == [1, 8, 8, 8]
    assert machine.allocation_count == allocation_count == (4 if is_integrated else 8)
    assert machine.copy_count == (0 if is_integrated else 8)
    assert (machine.memory, machine.context_depth) == ({}, 0)


def test_partial_batch_excludes_stale_buffer_content(machine, model, colony):
    with closing(open_backend(model)) as backend:
        tiles = np.stack([colony[0][top : top + 64, :96] for top in range(0, 512, 64)])
        full_batch = backend.infer(tiles)
        partial_batch = backend.infer(tiles[5:])
        backend.infer(0 * tiles)
    assert np.allclose(partial_batch, full_batch[5:], atol=0.02) and np.ptp(full_batch) > 1
    with pytest.raises(GpuError, match="closed"):
        backend.infer(tiles)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("parse", "No importer for Magic"),
        ("build", "could not build"),
        ("deserialize", "cannot load"),
        ("memory", "too little free memory"),
        ("enqueue", "could not run a batch"),
        ("crash", "illegal memory access"),
        ("overflow", "output is not finite (backend=tensorrt, precision=fp16)"),
    ],
)
def test_gpu_fault_gives_one_error_line_and_no_count(run_cli, machine, model, colony, tmp_path, fault, message):
    machine.fault = fault
    photo = write_image(tmp_path / "a.jpg", colony[0])
    status, stdout, stderr = run_cli("count", photo, "--model", model.name, "--out", tmp_path / "out")
    assert (status, stdout) == (2, "") and message in stderr.splitlines()[-1]
    assert (machine.memory, machine.context_depth) == ({}, 0)
    assert not (tmp_path / "out/summary.json").exists()


def test_engine_is_built_once_per_model_gpu_and_version(install_doubles, model, tmp_path):
    def list_build_timings(model, **changes):
        machine = install_doubles(nvidia_doubles.FakeMachine(changes.pop("version", "10.3.0")))
        vars(machine).update(changes)
        open_backend(model).close()
        return [config._timings for _, config in machine.builds]

    assert list_build_timings(model) == [b""] and list_build_timings(model) == []
    (cached_engine,) = (tmp_path / "cache").glob("*.engine")
    cached_engine.write_bytes(cached_engine.read_bytes()[:100])
    assert list_build_timings(model) == [b"timing "] and list_build_timings(model) == []
    next((tmp_path / "cache").glob("*.timings")).write_bytes(b"damage")
    assert list_build_timings(model.replace_info(tiling=TilingConfig(tile_px=256, margin_px=80, align_px=16))) == [b""]
    assert list_build_timings(model, name="Other") == list_build_timings(model, version="10.16.1") == [b""]


def test_exported_engine_is_plain_and_rejected_on_other_gpu(machine, model, labelled_directory, tmp_path):
    path = tmp_path / "model.engine"
    assert export(model.name, path, format="tensorrt", data=labelled_directory).precision == "fp16"
    assert path.read_bytes().startswith(b"ftrt")
    assert edgecount.count(labelled_directory / "val", model=path, out=tmp_path / "out").detections > 100
    assert len(machine.builds) == 1

    machine.name = "Orin"
    with pytest.raises(InputError, match=r"built for Double \(compute 8.7\) with TensorRT 10.3.0, but this is Orin"):
        open_backend(load_model(path))
    with pytest.raises(InputError, match="runs only on TensorRT"):
        open_backend(load_model(path), "cpu")
    path.write_bytes(b"another engine")
    with pytest.raises(InputError, match=r"not the engine that model\.engine\.json describes"):
        load_model(path)


@pytest.mark.parametrize("has_data", [True, False])
def test_engine_that_fails_parity_is_not_written(machine, model, labelled_directory, tmp_path, has_data):
    machine.fault = "drift"
    with pytest.raises(InputError, match="nothing was written"):
        export(model.name, tmp_path / "a.engine", format="tensorrt", data=labelled_directory if has_data else None)
    assert not list(tmp_path.glob("*a.engine*"))


def test_stored_model_with_shape_node_on_input_is_built(machine, colony):
    stored = load_model(Path(__file__).parent.parent / "stored/model-1.onnx")
    assert "Shape" in {node.op_type for node in stored.proto.graph.node if "pixels" in node.input}
    with closing(open_backend(stored, "tensorrt")) as backend:
        tiles = colony[0][None, :64, :96].copy()
        assert np.allclose(backend.infer(tiles), open_exact_backend(stored).infer(tiles), atol=0.05)


def test_building_from_onnx_needs_no_torch(model, tmp_path):
    script = f"""
import sys, nvidia_doubles as doubles
machine = doubles.FakeMachine()
sys.modules.update(torch=None, tensorrt=doubles.build_tensorrt_module(machine))
sys.modules["pycuda.driver"] = doubles.build_pycuda_module(machine)
from edgecount.cli import main
main(["export", {model.name!r}, "--format", "tensorrt", "--out", "a.engine"])
"""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(Path(nvidia_doubles.__file__).parent), *sys.path]),
        "XDG_CACHE_HOME": str(tmp_path),
    }
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert load_model(tmp_path / "a.engine").engine.gpu_name.startswith("Double")


def test_cpu_fallback_is_reported(run_cli, machine, labelled_directory, tmp_path):
    machine.fault = "no device"
    status, stdout, stderr = run_cli(
        "count", labelled_directory / "val", "--model", "penguin", "--out", tmp_path / "a", "--json"
    )
    assert status == 0 and "no CUDA-capable device" in stderr
    assert "no CUDA-capable device is detected. Running on" in json.loads(stdout)["warnings"][0]
    assert (
        run_cli(
            "count", labelled_directory / "val", "--model", "penguin", "--out", tmp_path / "b", "--backend", "tensorrt"
        )[0]
        == 2
    )


def test_jetson_without_tensorrt_is_reported(monkeypatch):
    monkeypatch.setattr("platform.release", lambda: "5.15.148-tegra")
    monkeypatch.setattr("edgecount.inference.backends.selection.list_available_backends", lambda: ["onnxruntime"])
    assert "This is a Jetson, but TensorRT is not installed" in open_backend(load_model("penguin")).notes[0]


def test_onnxruntime_cpu_fallback_is_detected(monkeypatch):
    from edgecount.inference.backends.onnxruntime import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has CUDA")
    monkeypatch.setattr(
        "edgecount.inference.backends.selection.list_available_backends", lambda: ["cuda", "onnxruntime"]
    )
    backend = open_backend(load_model("penguin"))
    assert backend.name == "onnxruntime" and "cannot use the GPU" in backend.notes[0]


def test_tensorrt_older_than_10_3_is_rejected_with_version(install_doubles, model):
    install_doubles(nvidia_doubles.FakeMachine("8.6.1"))
    with pytest.raises(InputError, match=r"TensorRT 8\.6\.1 is too old; 10\.3 or later"):
        open_backend(model, "tensorrt")
