"""`train`: from a recipe and labelled images to `best.pt` and `model.onnx`."""

from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory

from edgecount.evaluation import Metrics, detect_images, summarize_imagery
from edgecount.inference import Model, ModelInfo
from edgecount.options import TrainOptions, accept_options
from edgecount.utils import SILENT_PROGRESS, InputError, Progress, check_outputs, record_outputs
from edgecount_export.calibration import calibrate_model
from edgecount_export.parity import open_exact_backend
from edgecount_export.tracing import convert_checkpoint
from edgecount_training.checkpoint import BEST_CHECKPOINT_NAME, LAST_CHECKPOINT_NAME, TrainingState, load_checkpoint
from edgecount_training.data.mixture import Mixture
from edgecount_training.data.mixture_reader import load_mixture
from edgecount_training.engine.distributed import init_distributed
from edgecount_training.engine.initialization import resume_run, start_run
from edgecount_training.engine.trainer import Trainer
from edgecount_training.engine.validation import ValidationSample, Validator, average_set_metrics, format_set_metrics
from edgecount_training.plots import plot_samples, plot_training_curves
from edgecount_training.recipe import load_recipe

_MODEL_NAME = "model.onnx"
_CURVES_NAME = "curves.png"
_SAMPLES_NAME = "samples.png"
_MIN_F1 = 0.5


@dataclass(frozen=True)
class TrainResult:
    """The files of a finished training run.

    Attributes:
        checkpoint: The path of `best.pt`, for `init` and for `export`.
        model: The path of `model.onnx`, for counting.
        info: The model's metadata. `info.validation["fp32"]` holds the cross-validated metrics, such as `f1`.
        by_set: With several data sets, the FP32 metrics of each by name. A background set has
            `false_positives_per_20mp`.
        no_entry_image_count: The images of labelled sets that no label file mentions, which count as empty.
    """

    checkpoint: Path
    model: Path
    info: ModelInfo
    by_set: dict[str, Metrics]
    no_entry_image_count: int


@accept_options(TrainOptions)
def train(options: TrainOptions, *, progress: Progress = SILENT_PROGRESS) -> TrainResult | None:
    """Train a model, fit its thresholds and export it. Repeating the call resumes an interrupted run.

    Args:
        progress: Receives the completed fraction and messages.

    Returns:
        The paths and the metadata of the model. Under `torchrun`, None on every rank but 0.

    Raises:
        InputError: An option or a label is invalid, `out` holds another run, or the validation F1 is below 0.5.
            In the last case `best.pt` is kept.
    """
    if options.minutes and options.epochs:
        raise InputError("give minutes or epochs, not both")
    overrides = {key: getattr(options, key) for key in ("animal_px", "animal_m", "credit")}
    overrides["schedule"] = None if options.epochs is None else {"epochs": options.epochs}
    recipe = load_recipe(options.recipe, {key: value for key, value in overrides.items() if value is not None})
    last_path = options.out / LAST_CHECKPOINT_NAME
    if not last_path.exists() and any((options.out / name).exists() for name in (BEST_CHECKPOINT_NAME, _MODEL_NAME)):
        raise InputError(f"{options.out}: already holds a trained model; choose another directory")
    check_outputs(options.out, [_CURVES_NAME, _SAMPLES_NAME], "train")

    with TemporaryDirectory(prefix="edgecount-") as temporary_directory:
        with init_distributed(options.device) as context:
            progress = progress if context.is_main_process else SILENT_PROGRESS
            mixture = load_mixture(options.data, options.background)
            for line in mixture.describe():
                progress.note(line)
            if last_path.exists():
                checkpoint, mixture = resume_run(load_checkpoint(last_path), recipe, mixture, options, progress)
            else:
                checkpoint, mixture = start_run(recipe, mixture, options, progress)
            validator = Validator(mixture, Path(temporary_directory))
            trainer = Trainer(checkpoint, mixture, validator, options, context, progress)
            trainer.run(progress)
        if not context.is_main_process:
            return None
        # The limit keeps the calibration after a short run of a large network from taking longer than the run.
        max_pixels = trainer.estimate_inference_px(max(5, 3 * options.minutes)) if options.minutes else inf
        return _finalize_run(
            options.out, mixture, validator, validator.sample_images(max_pixels), trainer.state, progress
        )


def _score_sets(
    model: Model, validator: Validator, sample: ValidationSample, progress: Progress
) -> tuple[Model, dict[str, Metrics]]:
    """Return `model` with the means over the sets as its metrics, and the FP32 metrics of each set."""
    validation = dict(model.info.validation)
    by_precision = {}
    for precision, metrics in model.info.validation.items():
        backend = open_exact_backend(model.convert_if_validated(precision))
        thresholds = model.info.thresholds[precision]
        detections = detect_images(model.info, backend, sample.dataset.val, thresholds)
        by_precision[precision] = by_set = validator.score_sets(sample, detections, model.info, backend, thresholds)
        validation[precision] = metrics | average_set_metrics(by_set)
        progress.note("\n".join([f"{precision.upper()}, by data set:", *format_set_metrics(by_set)]))
    return model.replace_info(validation=validation), by_precision["fp32"]


def _summarize_mixture(mixture: Mixture, info: ModelInfo) -> str | None:
    pairs = [(member, image) for member in mixture.labelled_sets for image in member.dataset.train + member.dataset.val]
    return summarize_imagery([image for _, image in pairs], info, [mixture.get_scale_factor(*pair) for pair in pairs])


def _finalize_run(
    directory: Path,
    mixture: Mixture,
    validator: Validator,
    sample: ValidationSample,
    state: TrainingState,
    progress: Progress,
) -> TrainResult:
    dataset = sample.dataset
    checkpoint_path = directory / BEST_CHECKPOINT_NAME
    model_path = directory / _MODEL_NAME
    checkpoint = load_checkpoint(checkpoint_path)
    model = calibrate_model(convert_checkpoint(checkpoint, str(model_path), dataset.val, progress), dataset, progress)
    by_set: dict[str, Metrics] = {}
    if len(sample.labelled) + len(sample.backgrounds) > 1:
        model, by_set = _score_sets(model, validator, sample, progress)
    model = model.replace_info(imagery=_summarize_mixture(mixture, model.info))
    f1 = model.info.validation["fp32"]["f1"] or 0
    if f1 >= _MIN_F1:
        model.save(model_path)
    replace(checkpoint, info=model.info).save(checkpoint_path)
    with record_outputs(directory, [_CURVES_NAME, _SAMPLES_NAME], "train"):
        plot_training_curves(state.history, directory / _CURVES_NAME)
        plot_samples(model, dataset.val, directory / _SAMPLES_NAME)
    (directory / LAST_CHECKPOINT_NAME).unlink()
    if f1 < _MIN_F1:
        raise InputError(
            f"{directory}: the model failed validation with F1 {f1:.3f} (minimum {_MIN_F1}) on {len(dataset.val)} "
            f"images, so {_MODEL_NAME} was not written. See {_SAMPLES_NAME}; then label more images, check "
            f"--animal-px, or train for longer with --init {checkpoint_path}"
        )
    no_entry_image_count = sum(member.dataset.no_entry_image_count for member in mixture.labelled_sets)
    return TrainResult(checkpoint_path, model_path, model.info, by_set, no_entry_image_count)
