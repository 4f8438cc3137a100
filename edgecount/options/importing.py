"""The options of `import`."""

from pathlib import Path

from edgecount.options.declaration import REQUIRED, Options, option

_FILE_HELP = "An ONNX export of Ultralytics YOLO, RF-DETR, HerdNet, OWL or RetinaNet."
_SPECIES_HELP = "Repeat it to name each class in order, with - for one to ignore; or name only the classes to count."
_DATA_HELP = "Labelled images that the model was not trained on, to fit its scale and thresholds, and to test it."
_SCALE_HELP = "The factor by which those images are resized for the network; by default 1, or fitted with --data."


class ImportOptions(Options, command="import", positional_names=["file", "out"]):
    file: str | Path = option(REQUIRED, "FILE", _FILE_HELP, is_argument=True)
    out: Path = option(REQUIRED, "FILE", "The model file to write.")
    species: list[str] = option((), "NAME", _SPECIES_HELP)
    data: Path | None = option(None, "DIR", _DATA_HELP)
    animal_px: float | None = option(None, "PX", "An animal's length in the training or labelled images.", gt=0)
    animal_m: float | None = option(None, "M", "The same length on the ground, in metres.", gt=0)
    input_scale: float | None = option(None, "FACTOR", _SCALE_HELP, gt=0, le=8)
    threshold: float | None = option(None, "SCORE", "The minimum score, in place of a fitted one.", gt=0, lt=1)
    nms_iou: float | None = option(None, "IOU", "The overlap above which NMS suppresses a box; 1 for none.", ge=0, le=1)
    tile_px: int | None = option(None, "PX", "The tile side, for a graph with a dynamic input size.", ge=64, le=4096)
    credit: str | None = option(None, "TEXT", "An attribution for the model and its data, which is stored in it.")
