"""`adapt`: from a few labelled images, or a review's decisions, to `model.onnx`."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from edgecount.adaptation import ValidationReport, adapt_model, check_parent, read_examples
from edgecount.inference import ModelInfo, load_model, resolve_model_path
from edgecount.options import AdaptOptions, accept_options
from edgecount.utils import SILENT_PROGRESS, Progress, check_outputs, record_outputs

MODEL_NAME = "model.onnx"


@dataclass(frozen=True)
class AdaptResult:
    """An adapted model and its cross-validation.

    Attributes:
        model: The path of `model.onnx`, for counting.
        info: The model's metadata.
        validation: The cross-validated `metrics`, the `worst_images`, and the `deficiencies` of the labels.
        uncertain_images: The unlabelled images whose counts are least certain, of those that were sampled.
        notes: What was found, assumed or skipped while reading the labels.
    """

    model: Path
    info: ModelInfo
    validation: ValidationReport
    uncertain_images: list[str]
    notes: list[str]

    @property
    def needs_more_labels(self) -> bool:
        return bool(self.validation.deficiencies)

    def to_json(self) -> dict[str, Any]:
        """Return the output of `adapt --json`."""
        keys = ("species", "animal_px", "animal_m", "tested_px", "parent_sha256")
        return {
            "model": self.model,
            **{key: getattr(self.info, key) for key in keys},
            **asdict(self.validation),
            "needs_more_labels": self.needs_more_labels,
            "uncertain_images": self.uncertain_images,
            "notes": self.notes,
        }


@accept_options(AdaptOptions)
def adapt(options: AdaptOptions, *, progress: Progress = SILENT_PROGRESS) -> AdaptResult:
    """Adapt the general model to the species and the ground of a few labelled images. It needs no GPU and no torch.

    The computation has a fixed budget, whatever the number and the size of the images. Any thread may call this
    function, also while a review of `data` is open. Repeating the call replaces the model.

    Args:
        progress: Receives each stage's progress, and notes on the labels. An exception from it cancels the call.

    Returns:
        The path of the model, its cross-validated F1 and count error, and the images that are best labelled next.

    Raises:
        InputError: An option, a label or the parent model is invalid, there are fewer than 5 labels, or `out` has a
            `model.onnx` that `adapt` did not write.
    """
    check_outputs(options.out, [MODEL_NAME], "adapt", inputs=[resolve_model_path(options.model)])
    examples = read_examples(options.data, options.background, options.animal_px, options.animal_m, options.images)
    for note in examples.notes:
        progress.note(note)
    parent = load_model(options.model)
    check_parent(parent)
    adaptation = adapt_model(parent, examples, progress)
    path = options.out / MODEL_NAME
    with record_outputs(options.out, [MODEL_NAME], "adapt"):
        adaptation.model.save(path)
    return AdaptResult(path, adaptation.model.info, adaptation.report, adaptation.uncertain_images, [*examples.notes])
