"""For a machine with an NVIDIA GPU: `pytest -m gpu -s`. It prints the measurements to report.

Each family runs on each GPU backend and on the CPU. Recipes with no shipped model run on random weights, and
need torch.
"""

import time
from contextlib import closing

import numpy as np
import pytest

from builders import build_untrained_model
from edgecount.detection import Detector
from edgecount.inference import (
    GpuUnavailableError,
    list_available_backends,
    list_shipped_models,
    load_model,
    open_backend,
)
from edgecount.inference.backends.selection import GPU_BACKENDS
from edgecount.simulation import generate_colony
from edgecount_export.parity import check_tensor_parity, open_exact_backend

pytestmark = pytest.mark.gpu
RECIPES = ["heatmap-resnet18", "unet-resnet18", "unet-efficientnet-b5", "yolopd-n", "yolopd"]


@pytest.fixture(params=GPU_BACKENDS)
def backend_name(request):
    if request.param not in list_available_backends():
        pytest.skip(f"the {request.param} backend is not installed")
    try:
        open_backend(load_model("penguin"), request.param).close()
    except GpuUnavailableError as error:
        pytest.skip(str(error))
    return request.param


@pytest.fixture(scope="module")
def frame():
    return generate_colony((3840, 2160))[0]


def test_penguin_count_matches_cpu(backend_name, frame):
    model = load_model("penguin")
    counts = []
    for backend in (open_exact_backend(model), open_backend(model, backend_name)):
        with closing(backend), Detector(model.info, backend, [0.2]) as detector:
            counts.append(len(detector.detect(frame)))
    print(f"\n{backend_name}: {counts[1]:,} penguins, and {counts[0]:,} in FP32 on the CPU")
    assert counts[1] == pytest.approx(counts[0], rel=0.005)


@pytest.mark.parametrize("name", [*list_shipped_models(), *RECIPES])
def test_every_family_matches_cpu(backend_name, frame, name):
    if name in RECIPES:
        pytest.importorskip("timm")
    model = build_untrained_model(name) if name in RECIPES else load_model(name)
    side_px = model.info.tiling.tile_px if model.info.tiling.fixed else min(512, model.info.tiling.tile_px)
    tiles = np.stack([frame[:side_px, :side_px], frame[-side_px:, -side_px:]])
    with closing(open_backend(model, backend_name)) as backend, Detector(model.info, backend) as detector:
        parity = check_tensor_parity(model.info, open_exact_backend(model).infer(tiles), backend, tiles)
        detector.detect(frame)
        start_s = time.perf_counter()
        for _ in range(5):
            detector.detect(frame)
        frame_ms = 1000 * (time.perf_counter() - start_s) / 5
        print(f"\n{backend_name} {name}: {frame_ms:.1f} ms per 4K frame in memory. {parity.report}")
    assert parity.has_passed, parity.report
