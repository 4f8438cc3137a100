"""The options of `adapt`, and of the distillation that can follow it."""

from pathlib import Path

from edgecount.options.declaration import REQUIRED, Options, option
from edgecount.utils import InputError

_IMAGES_HELP = "The directory of a reviewed run's photos or videos, if they were moved."
_MINUTES_HELP = "The training time of the small network, in minutes; by default 10."


class AdaptOptions(Options, command="adapt", positional_names=["data", "out"]):
    data: Path = option(REQUIRED, "DIR", "A few images and their labels, or the output directory of a reviewed run.")
    out: Path = option(REQUIRED, "DIR", "The output directory.")
    model: str | Path = option("animal", "MODEL", "The general model to adapt.")
    background: list[Path] = option((), "DIR", "Images without animals, which need no labels. Repeatable.")
    animal_px: float | None = option(None, "PX", "An animal's length in pixels; by default, measured.", ge=2, le=2000)
    animal_m: float | None = option(None, "M", "An animal's length in metres, for images with a known GSD.", gt=0)
    images: Path | None = option(None, "DIR", _IMAGES_HELP)


class AdaptCommandOptions(AdaptOptions, command="adapt", positional_names=["data", "out"]):
    """The command also distils, which the runtime's `adapt` function cannot do without torch."""

    distil: Path | None = option(None, "PHOTOS", "Also train a small, fast model on these unlabelled photos.")
    minutes: float | None = option(None, "N", _MINUTES_HELP, gt=0)

    def _check_conflicts(self) -> None:
        if self.minutes and not self.distil:
            raise InputError("adapt: --minutes is the training time of --distil, which is not given")


class DistilOptions(Options, command="distil", positional_names=["teacher", "photos", "data", "out"]):
    teacher: Path = option(REQUIRED, "MODEL", "The model.onnx that `adapt` wrote.")
    photos: Path = option(REQUIRED, "DIR", "Unlabelled photos of the survey.")
    data: Path = option(REQUIRED, "DIR", "The labels that `teacher` was adapted on. The small model is scored on them.")
    out: Path = option(REQUIRED, "DIR", "The output directory. The small model goes to its subdirectory `distilled`.")
    animal_px: float | None = option(None, "PX", "An animal's length in all images; by default the teacher's.", gt=0)
    images: Path | None = option(None, "DIR", _IMAGES_HELP)
    minutes: float = option(10.0, "N", _MINUTES_HELP, gt=0)
    init: str | Path | None = option(None, "MODEL", "A best.pt to start from; by default `animal`'s proposal stage.")
