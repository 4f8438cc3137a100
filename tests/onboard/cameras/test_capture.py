"""Capture from GStreamer, and from an RTSP server that the tests start on 127.0.0.1."""

import os
import socket
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from autopilot import RunProcess, find_free_port
from edgecount.onboard.cameras.capture import build_gstreamer_pipeline
from edgecount.options import RunOptions
from peers import is_runnable, require_dependency, start_process

# Debian 12, on which CI runs, has OpenCV 4.6. Its GStreamer backend rejects the timeout parameters.
OPENCV_4_6_PATCH = """
import cv2
if cv2.__version__.startswith("4.6."):
    open_capture = cv2.VideoCapture
    cv2.VideoCapture = lambda source, backend, timeouts: open_capture(source, backend)
"""


@pytest.fixture(scope="module")
def start_rtsp_server():
    probe = "import gi; gi.require_version('GstRtspServer', '1.0')"
    is_installed = is_runnable("/usr/bin/python3", "-c", probe) and is_runnable("gst-inspect-1.0", "x264enc")
    packages = "python3-gi, gir1.2-gst-rtsp-server-1.0, gstreamer1.0-tools and gstreamer1.0-plugins-ugly"
    require_dependency(is_installed, packages)
    return partial(start_process, "/usr/bin/python3", Path(__file__).with_name("rtsp_server.py"))


@pytest.fixture(scope="module")
def gstreamer_runtime(tmp_path_factory):
    """The `RunProcess` keywords for an interpreter whose OpenCV has GStreamer."""
    python = os.environ.get("EDGECOUNT_GSTREAMER_PYTHON", sys.executable)
    probe = r"import cv2, re; assert re.search(r'GStreamer:\s+YES', cv2.getBuildInformation())"
    description = "EDGECOUNT_GSTREAMER_PYTHON: the Python that deploy/install.sh --root creates"
    require_dependency(is_runnable(python, "-c", probe), description)
    site_directory = tmp_path_factory.mktemp("site")
    (site_directory / "sitecustomize.py").write_text(OPENCV_4_6_PATCH)
    python_path = os.pathsep.join(filter(None, [str(site_directory), os.environ.get("PYTHONPATH")]))
    return {"python": python, "env": {**os.environ, "PYTHONPATH": python_path}}


def check_reconnection(run, start_rtsp_server, port):
    with start_rtsp_server(port, 320, 240):
        run.wait_for_rows("frames WHERE width_px = 320")
    run.wait_for_rows("events WHERE kind = 'camera lost' AND frame > 0")
    with start_rtsp_server(port, 480, 270):
        run.wait_for_rows("frames WHERE width_px = 480")
        summary = run.finish()
    assert summary["events"]["camera lost"]["seconds"] > 2 and summary["events"]["resolution changed"]["count"] == 1
    # The test pattern's bars are white, yellow, cyan, green, magenta, red and blue.
    bars = np.asarray(Image.open(max((run.output_directory / "flight-0001/frames").iterdir())))[50, 34::68]
    assert (bars[[1, 5, 6]] > 128).tolist() == [[True, True, False], [True, False, False], [False, False, True]]


def test_rtsp_reconnects_at_another_resolution_and_never_stores_its_password(tmp_path, start_rtsp_server):
    port = find_free_port(socket.SOCK_STREAM)
    with RunProcess(
        tmp_path / "out", f"rtsp://crew:s3cret@127.0.0.1:{port}/camera", "--save-frames", "--verbose"
    ) as run:
        check_reconnection(run, start_rtsp_server, port)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


def test_jetson_rtsp_pipeline_runs_with_a_software_decoder(tmp_path, start_rtsp_server, gstreamer_runtime):
    port = find_free_port(socket.SOCK_STREAM)
    options = RunOptions(source=f"rtsp://127.0.0.1:{port}/camera", out=tmp_path)
    pipeline = build_gstreamer_pipeline(options, is_jetson=True)
    pipeline = pipeline.replace("nvv4l2decoder", "avdec_h264 max-threads=1").replace("nvvidconv", "videoconvert")
    with RunProcess(tmp_path / "out", pipeline, "--save-frames", **gstreamer_runtime) as run:
        check_reconnection(run, start_rtsp_server, port)


def test_custom_gstreamer_pipeline_is_counted(tmp_path, hover_video, gstreamer_runtime):
    pipeline = f"filesrc location={hover_video.path} ! decodebin ! appsink"
    with RunProcess(tmp_path / "out", pipeline, **gstreamer_runtime) as run:
        run.wait_for_rows("frames WHERE count AND frame > 8")
        assert run.finish()["animals"] == pytest.approx(hover_video.animal_count, rel=0.05)
