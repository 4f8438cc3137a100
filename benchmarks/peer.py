"""SAHI over YOLO26n on OpenVINO, from JPEG files to CSV rows.

    .venv-peer/bin/python benchmarks/peer.py [WEIGHTS [CONFIDENCE]]

The benchmarks run this in the peer's environment. It loads the model, and then, for each directory named on standard
input, prints the wall time and the CPU time in seconds. A tab and a confidence threshold may follow the directory.
Without WEIGHTS the network is untrained. With them, it also writes fixed.onnx and dynamic.onnx.
"""

import contextlib
import csv
import os
import shutil
import sys
import time
from pathlib import Path

TILE_PX = 640
OVERLAP_FRACTION = 0.2
DEFAULT_CONFIDENCE = 0.3


def load_model(weights_path, confidence_threshold):
    from sahi import AutoDetectionModel
    from ultralytics import YOLO

    network = YOLO(shutil.copy(weights_path, ".") if weights_path else "yolo26n.yaml")
    for name in ("fixed", "dynamic") if weights_path else ():
        Path(network.export(format="onnx", imgsz=TILE_PX, dynamic=name == "dynamic")).rename(f"{name}.onnx")
    exported_path = network.export(format="openvino", imgsz=TILE_PX)
    return AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=str(exported_path), device="cpu", confidence_threshold=confidence_threshold
    )


def detect_directory(model, directory):
    from sahi.predict import get_sliced_prediction

    with open("peer.csv", "w", newline="") as file:
        for image_path in sorted(directory.glob("*.jpg")):
            result = get_sliced_prediction(
                str(image_path),
                model,
                slice_height=TILE_PX,
                slice_width=TILE_PX,
                overlap_height_ratio=OVERLAP_FRACTION,
                overlap_width_ratio=OVERLAP_FRACTION,
                perform_standard_pred=False,
                verbose=0,
            )
            boxes = result.object_prediction_list
            csv.writer(file).writerows([image_path, box.score.value, *box.bbox.to_xyxy()] for box in boxes)


def main():
    # These must be set before Ultralytics and OpenVINO are imported.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=os.getcwd())
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # OpenVINO reports usage if it can import this
    timing_output = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        import sahi.predict  # noqa: F401  # so that the import is not timed

        weights_path = sys.argv[1] if sys.argv[1:] else None
        model = load_model(weights_path, float(sys.argv[2]) if sys.argv[2:] else DEFAULT_CONFIDENCE)
        for line in sys.stdin:
            directory, _, confidence = line.strip().partition("\t")
            model.confidence_threshold = float(confidence or model.confidence_threshold)
            start_s, start_cpu_s = time.perf_counter(), time.process_time()
            detect_directory(model, Path(directory))
            print(time.perf_counter() - start_s, time.process_time() - start_cpu_s, file=timing_output, flush=True)


if __name__ == "__main__":
    main()
