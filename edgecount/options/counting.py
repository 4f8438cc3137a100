"""The options of the commands that run or make a model."""

import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Literal

from edgecount.options.declaration import REQUIRED, Options, flag, option
from edgecount.utils import InputError

ModelOrFunction = str | Path | Callable[..., Any]  # only Python can pass a function

_SPECIES_HELP = "The species names, if `model` is a function whose detections have no `class_names`."
_MODEL_HELP = "A model.onnx, a YOLO ONNX export, a TensorRT engine, or a shipped model: animal, penguin, sheep."
_RECIPE_HELP = (
    "unet-fast, heatmap-resnet18, unet-resnet18, unet-efficientnet-b5, yolopd, yolopd-n, animal, "
    "animal-proposal, or a YAML file."
)
_DATA_HELP = "A directory of images and their labels."
_SENSOR_HELP = "The sensor to count, where a camera saves several files of each capture, such as T or NIR."


class InferenceOptions(Options):
    backend: str = option("auto", "NAME", "auto (the fastest), cpu, tensorrt, cuda, openvino or onnxruntime.")
    animal_px: float | None = option(None, "PX", "An animal's length in the images, in pixels.", gt=0)
    animal_m: float | None = option(None, "M", "An animal's length in metres, for images with a known GSD.", gt=0)
    gsd_cm: float | None = option(None, "CM", "The ground sample distance, in centimetres per pixel.", gt=0)
    threshold: float | None = option(None, "SCORE", "The minimum score, in place of the model's.", gt=0, lt=1)

    @property
    def gsd_m(self) -> float | None:
        return self.gsd_cm and self.gsd_cm / 100

    def _check_conflicts(self) -> None:
        super()._check_conflicts()
        if self.animal_px and self.animal_m:
            raise InputError(f"{self.command}: give either --animal-px or --animal-m")


class DetectionOptions(InferenceOptions):
    # The keys of `settings` in flight.db and summary.json. They decide whether a stored run can be resumed.
    stored_keys: ClassVar[tuple[str, ...]] = (
        *("out", "backend", "scout", "overlay"),
        *("animal_px", "animal_m", "gsd_cm", "threshold"),
    )

    out: Path = option(REQUIRED, "DIR", "The output directory.")
    model: str | Path | None = option(None, "MODEL", _MODEL_HELP)
    scout: str | Path | None = option(None, "MODEL", "A small proposal model that selects the tiles for the model.")
    overlay: bool = flag(False, "Draw the detections on each frame, in the output directory's overlays/.")

    def to_json(self) -> dict[str, Any]:
        """Return the settings as they are stored with a run."""
        return dict(json.loads(json.dumps({key: getattr(self, key) for key in self.stored_keys}, default=str)))


class CensusOptions(DetectionOptions):
    stored_keys = (
        *DetectionOptions.stored_keys,
        *("system_id", "hfov", "calibration", "mount_roll", "mount_pitch", "mount_yaw", "gimbal"),
        *("dem", "boundary", "marine", "every_frame"),
    )

    system_id: int | None = option(None, "ID", "The aircraft's MAVLink system ID, if there are several.", ge=1, le=255)
    hfov: float | None = option(None, "DEG", "Field of view across the image's longer side, in degrees.", gt=0, lt=180)
    calibration: Path | None = option(None, "FILE", "An OpenCV camera calibration, in place of the field of view.")
    mount_roll: float = option(0.0, "DEG", "The camera's roll on the airframe, in degrees.")
    mount_pitch: float = option(-90.0, "DEG", "The camera's pitch on the airframe, in degrees; -90 is straight down.")
    mount_yaw: float = option(0.0, "DEG", "The camera's yaw on the airframe, in degrees; 0 has the image top ahead.")
    gimbal: bool = flag(True, "Use the recorded gimbal angles.")
    dem: Path | None = option(None, "FILE", "A GeoTIFF elevation model, in metres.")
    boundary: Path | None = option(None, "FILE", "GeoJSON, KML, .shp or .gpkg polygons; each gets its own total.")
    marine: bool = flag(False, "Make a surface count, of animals that are visible only briefly.")
    every_frame: bool = flag(False, "Run the detector on every video frame, not only on keyframes.")

    def _check_conflicts(self) -> None:
        super()._check_conflicts()
        if self.hfov and self.calibration:
            raise InputError(f"{self.command}: give either --hfov or --calibration")


class CountOptions(DetectionOptions, command="count", positional_names=["paths"]):
    python_only_names = ("species",)
    stored_keys = (*DetectionOptions.stored_keys, "paths", "scheduler", "sensor")

    paths: list[Path] = option(
        REQUIRED, "PATH", "Images, orthomosaics, or directories of them.", is_argument=True, min_length=1
    )
    model: ModelOrFunction = option(REQUIRED, "MODEL", _MODEL_HELP)  # type: ignore[assignment]
    species: list[str] = option((), "NAME", _SPECIES_HELP)
    scheduler: str | None = option(None, "ADDRESS", "A Dask scheduler, whose workers count the images.")
    sensor: str | None = option(None, "SUFFIX", _SENSOR_HELP)

    def _check_conflicts(self) -> None:
        super()._check_conflicts()
        _check_function_options(self)


class ReplayOptions(CensusOptions, command="replay", positional_names=["paths"]):
    python_only_names = ("simulated", "species")
    stored_keys = (*CensusOptions.stored_keys, "paths", "labels", "telemetry", "start", "sensor")

    paths: list[Path] = option(
        REQUIRED, "PATH", "Videos, directories of photos, or flights that run wrote.", is_argument=True, min_length=1
    )
    model: ModelOrFunction | None = option(None, "MODEL", _MODEL_HELP)  # type: ignore[assignment]
    species: list[str] = option((), "NAME", _SPECIES_HELP)
    labels: Path | None = option(None, "PATH", "Labels, or another tool's predictions, in place of a model.")
    telemetry: list[Path] = option((), "LOG", "A flight log, subtitle file or geotag file; one for each flight.")
    start: list[datetime] = option((), "ISO_TIME", "The true time of the first frame; UTC if it has no zone.")
    sensor: str | None = option(None, "SUFFIX", _SENSOR_HELP)
    simulated: bool = flag(False, "Mark the results as those of a simulated flight.")

    def _check_conflicts(self) -> None:
        super()._check_conflicts()
        if (self.model is None) == (self.labels is None):
            raise InputError("give either --model or --labels")
        _check_function_options(self)

    def describe_unused_options(self) -> list[str]:
        """Return a note for each option that is given but has no effect."""
        reasons = {}
        if self.labels:
            reasons = dict.fromkeys(("backend", "scout", "animal_m"), "--labels runs no model")
        if not self.telemetry:
            reasons["system_id"] = "there is no --telemetry"
        unused_names = sorted(self.explicit_names.intersection(reasons))
        return [f"--{name.replace('_', '-')} has no effect: {reasons[name]}" for name in unused_names]


def _check_function_options(options: CountOptions | ReplayOptions) -> None:
    """Raise InputError for an option that needs a model file if `model` is a function, and the reverse."""
    if not callable(options.model):
        if options.species:
            raise InputError("species applies only if model is a function; `import` renames the classes of a file")
    elif names := sorted(options.explicit_names & {"backend", "scout", "scheduler", "animal_m"}):
        raise InputError(f"{names[0]} needs a model file, but model is a function")


class DemoOptions(Options, command="demo", positional_names=["out"]):
    out: Path | None = option(None, "DIR", "The output directory; by default, a new edgecount-demo directory.")


class BenchOptions(Options, command="bench", positional_names=["paths"]):
    paths: list[Path] = option((), "PATH", "Images to time; by default, generated 4K JPEGs.", is_argument=True)
    model: str | Path = option("penguin", "MODEL", _MODEL_HELP)
    frames: int = option(24, "N", "The number of images to generate, if no path is given.", ge=1)


class TrainOptions(Options, command="train", positional_names=["recipe", "data", "out"]):
    recipe: str | Path = option(REQUIRED, "RECIPE", _RECIPE_HELP, is_argument=True)
    data: list[Path] = option(REQUIRED, "PATH", f"{_DATA_HELP} Or a YAML list of data sets. Repeatable.", min_length=1)
    out: Path = option(REQUIRED, "DIR", "The output directory.")
    background: list[Path] = option((), "DIR", "Images without animals, which need no labels. Repeatable.")
    minutes: float | None = option(None, "N", "Fit the training schedule to this duration.", gt=0)
    epochs: float | None = option(None, "N", "The number of epochs, in place of the recipe's.")
    init: str | Path | None = option(None, "MODEL", "A best.pt or a shipped model to fine-tune.")
    teacher: str | Path | None = option(None, "MODEL", "A heat map model or checkpoint to distil.")
    seed: int = option(0, "N", "The random seed of the initial weights and the crops.", ge=0)
    animal_px: float | None = option(None, "PX", "The box side for point labels, in pixels.")
    animal_m: float | None = option(None, "M", "The same size on the ground, in metres.")
    credit: str | None = option(None, "TEXT", "An attribution for the training data, which is stored in the model.")
    device: str = option("auto", "NAME", "auto, cpu or cuda.")


class EvaluateOptions(InferenceOptions, command="eval", positional_names=["model", "data"]):
    model: str | Path = option(REQUIRED, "MODEL", _MODEL_HELP)
    data: Path = option(REQUIRED, "DIR", f"{_DATA_HELP} If it has a validation split, only that is used.")
    radius: float | None = option(None, "PX", "The match radius; by default a third of an animal, at least 5.", gt=0)
    blur: bool = flag(False, "Also evaluate under Gaussian blur of 3, 5 and 7 px.")
    out: Path | None = option(None, "DIR", "Plot the threshold sweep and the worst errors in this directory.")


class ExportOptions(Options, command="export", positional_names=["file", "out"]):
    file: str | Path = option(REQUIRED, "FILE", "A best.pt, a model.onnx, or a shipped model.", is_argument=True)
    out: Path = option(REQUIRED, "FILE", "The output file.")
    format: Literal["onnx", "tensorrt"] = option("onnx", "", "A TensorRT engine is built for this machine's GPU.")
    precision: Literal["fp32", "fp16", "int8"] | None = option(None, "", "Default: fp32 for ONNX, fp16 for TensorRT.")
    data: Path | None = option(None, "DIR", "Sample images, for the parity check and for INT8 calibration.")
    proposal: str | Path | None = option(None, "FILE", "A small model or checkpoint that selects the model's windows.")
