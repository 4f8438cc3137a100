"""Trains the peer, YOLO26n, on the penguins, in the peer's environment.

    .venv-peer/bin/python benchmarks/peer_train.py DATA/penguins OUTPUT_DIRECTORY CPU_MINUTES

It writes peer.pt, and detections.csv with the detections on the validation tiles, which versus_sahi.py scores.
"""

import csv
import os
import shutil
import sys
import time
from itertools import product
from pathlib import Path
from types import SimpleNamespace

from PIL import Image

TILE_PX = 448
CROP_PX = 224  # YOLO's label assignment costs boxes × pixels, so it trains faster on quarter tiles
HYPERPARAMETERS = {
    "imgsz": CROP_PX,
    "batch": 8,
    "nbs": 8,
    "mosaic": 0,
    "scale": 0.2,
    "flipud": 0.5,
    "warmup_epochs": 1,
    "optimizer": "AdamW",
    "lr0": 0.004,
}
RUNTIME_OPTIONS = {"device": "cpu", "val": False, "plots": False, "amp": False, "workers": 0, "cache": "ram"}


def write_yolo_dataset(train_directory):
    """Write the quarter tiles, their labels and data.yaml to the working directory."""
    for name in ("images", "labels"):
        Path(name).mkdir()
    for path in train_directory.glob("*.jpg"):
        with Image.open(path) as image:
            for left, top in product(range(0, TILE_PX, CROP_PX), repeat=2):
                image.crop((left, top, left + CROP_PX, top + CROP_PX)).save(f"images/{path.stem}-{left}-{top}.png")
    with (train_directory / "points.csv").open() as points_file:
        for label in csv.DictReader(points_file):
            (column, x), (row, y) = (divmod(min(float(label[axis]), TILE_PX - 0.01), CROP_PX) for axis in "xy")
            label_path = Path(f"labels/{Path(label['image']).stem}-{column * CROP_PX:.0f}-{row * CROP_PX:.0f}.txt")
            with label_path.open("a") as label_file:
                print(0, *(float(value) / CROP_PX for value in (x, y, label["w"], label["h"])), file=label_file)
    # Ultralytics validates after the last epoch. The result is not used, so one image suffices.
    Path("val.txt").write_text(f"./{min(Path('images').iterdir())}\n")
    Path("data.yaml").write_text(f"path: {Path.cwd()}\ntrain: images\nval: val.txt\nnames: [penguin]\n")


def write_detections(model, validation_directory):
    results = model.predict(validation_directory, imgsz=TILE_PX, conf=0.02, max_det=4000, stream=True, verbose=False)
    with Path("detections.csv").open("w") as file:
        for result in results:
            for (x, y, _, _), score in zip(result.boxes.xywh.tolist(), result.boxes.conf.tolist(), strict=True):
                print(Path(result.path).name, x, y, score, sep=",", file=file)


def main():
    data_directory, output_directory = (Path(argument).absolute() for argument in sys.argv[1:3])
    duration_h = float(sys.argv[3]) / 60
    output_directory.mkdir(parents=True, exist_ok=True)
    os.chdir(output_directory)
    # Ultralytics reads these on import.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(output_directory))
    from ultralytics import YOLO
    from ultralytics.data import utils
    from ultralytics.engine import trainer

    trainer.time = SimpleNamespace(time=time.process_time, sleep=time.sleep)  # so that other processes cost no steps
    utils.check_font = lambda *_: None  # it would download a font
    write_yolo_dataset(data_directory / "train")
    model = YOLO("yolo26n.yaml")
    model.train(data="data.yaml", time=duration_h, project=str(output_directory), **HYPERPARAMETERS, **RUNTIME_OPTIONS)
    shutil.copy(model.trainer.last, "peer.pt")
    write_detections(YOLO("peer.pt"), data_directory / "val")


if __name__ == "__main__":
    main()
