"""The training loop: optimization steps, validation, hard negative mining and checkpoints."""

import logging
import time
from dataclasses import replace
from math import ceil

import numpy as np

from edgecount.detection import get_decoder_class
from edgecount.evaluation import ThresholdFitter, cross_validate, detect_images, get_match_radius_px, is_far_from_labels
from edgecount.options import TrainOptions
from edgecount.utils import Progress
from edgecount_training.checkpoint import BEST_CHECKPOINT_NAME, LAST_CHECKPOINT_NAME, Checkpoint
from edgecount_training.data.batch_transforms import BatchAugmenter
from edgecount_training.data.mixture import Mixture
from edgecount_training.data.sampler import CropSampler
from edgecount_training.engine.distillation import Teacher
from edgecount_training.engine.distributed import DistributedContext
from edgecount_training.engine.train_step import ScheduledOptimizer, TrainStep
from edgecount_training.engine.validation import Validator, average_set_metrics, format_set_metrics
from edgecount_training.models.base import TorchBackend
from edgecount_training.models.registry import DEFAULT_ANIMAL_PX

logger = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL_S = 60
_VALIDATION_PASS_FRACTION = 0.015  # of the run, for one pass over the validation images or one round of mining
_MAX_VALIDATION_TIME_RATIO = 0.3  # to the time in optimization steps
# Inference throughput relative to training. The CUDA value is an assumption: one image does not saturate a GPU.
_INFERENCE_SPEEDUP = {"cpu": 3.5, "cuda": 0.5}


class Trainer:
    """Trains the network of `checkpoint` in place, from its `training_state`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        mixture: Mixture,
        validator: Validator,
        options: TrainOptions,
        context: DistributedContext,
        progress: Progress,
    ) -> None:
        assert checkpoint.training_state
        self.state = checkpoint.training_state
        self._checkpoint = checkpoint
        self._mixture = mixture
        self._validator = validator
        self._options = options
        self._context = context
        recipe = checkpoint.recipe
        input_scale = checkpoint.info.input_scale
        self._optimizer = ScheduledOptimizer(checkpoint.network.to(context.device), recipe.schedule)
        if self.state.optimizer_states:
            self._optimizer.load_state_dict(self.state.optimizer_states)
        self._train_step = TrainStep(checkpoint.network, self._optimizer, context)
        self._teacher = None
        if options.teacher:
            self._teacher = Teacher(options.teacher, checkpoint, context.device, self._train_step.use_bf16, progress)
        animal_px = (checkpoint.info.animal_px or DEFAULT_ANIMAL_PX) * input_scale
        self._augmenter = BatchAugmenter(mixture, recipe, animal_px, options.seed, context.device)
        self._sampler = CropSampler(mixture, input_scale, recipe, options.seed, context.device.type == "cuda")
        self._sampler.hard_negatives = self.state.hard_negatives
        self._total_steps = ceil(recipe.schedule.epochs * self._sampler.crops_per_epoch / recipe.schedule.batch)
        self._local_batch_size = ceil(recipe.schedule.batch / context.world_size)
        # The pixels of unscaled images that inference processes in the time that one crop trains.
        self._inference_px_per_crop = _INFERENCE_SPEEDUP[context.device.type] * recipe.crops.size_px**2 / input_scale**2
        self._checkpoint_time = time.monotonic()

    def run(self, progress: Progress) -> None:
        """Train until the schedule ends, and write `best.pt` and `last.pt` to the output directory."""
        state = self.state
        start_time = time.monotonic() - state.elapsed_s
        if not state.micro_batch_size:
            state.micro_batch_size = self._train_step.measure_micro_batch_size(self._sampler.sample_batch(0, 1))
        precision = "bf16" if self._train_step.use_bf16 else "FP32"
        message = f"Training on {self._context.device.type} in {precision}, batch size {self._local_batch_size}"
        if state.micro_batch_size < self._local_batch_size:
            message += f", micro-batch size {state.micro_batch_size}"
        progress.note(message)

        completed_fraction = self._get_completed_fraction()
        while completed_fraction < 1:
            completed_fraction = self._train_until_validation(completed_fraction, start_time, progress)
            if self._context.is_main_process:
                self._validate_and_mine(completed_fraction >= 1, progress)
            self._sampler.hard_negatives = self._context.broadcast_object(state.hard_negatives)
            self._save_last_checkpoint()

    def estimate_inference_px(self, duration_s: float) -> float:
        """Return how many pixels of the unscaled images the network can process in `duration_s`."""
        crops_per_s = self.state.step * self._local_batch_size / self.state.step_time_s
        return duration_s * crops_per_s * self._inference_px_per_crop

    def _train_until_validation(self, completed_fraction: float, start_time: float, progress: Progress) -> float:
        state = self.state
        validation_count = self._checkpoint.recipe.schedule.validations
        next_validation = (int(completed_fraction * validation_count + 1e-9) + 1) / validation_count
        for batch in self._sampler.iter_batches(state.step, self._local_batch_size, self._context.rank):
            step_start_time = time.monotonic()
            batch = self._augmenter.augment_batch(batch, state.step, self._context.rank)
            if self._teacher:
                batch = self._teacher.add_logits(batch)
            state.losses.append(self._train_step.run(batch, state.micro_batch_size, state.step, completed_fraction))
            state.step_time_s += time.monotonic() - step_start_time
            state.step += 1
            state.elapsed_s = time.monotonic() - start_time
            completed_fraction = self._get_completed_fraction()
            progress.advance(completed_fraction, 1, f"step {state.step}, loss {np.mean(state.losses[-50:]):.4f}")
            if completed_fraction >= next_validation:
                break
            if time.monotonic() - self._checkpoint_time > _CHECKPOINT_INTERVAL_S:
                self._save_last_checkpoint()
        return completed_fraction

    def _get_completed_fraction(self) -> float:
        """Return the value of rank 0, because the clocks of the processes differ."""
        minutes = self._options.minutes
        fraction = self.state.elapsed_s / (60 * minutes) if minutes else self.state.step / self._total_steps
        return self._context.broadcast_object(min(1, fraction))

    def _get_validation_budget_px(self) -> float:
        """The budget is constant over the run, so that every validation uses the same images."""
        if self.state.history:
            return float(self.state.history[0]["budget_px"])
        if self._options.minutes:
            return self.estimate_inference_px(_VALIDATION_PASS_FRACTION * 60 * self._options.minutes)
        total_crops = self._total_steps * self._checkpoint.recipe.schedule.batch
        return _VALIDATION_PASS_FRACTION * total_crops * self._inference_px_per_crop

    def _validate_and_mine(self, is_final: bool, progress: Progress) -> None:
        state = self.state
        # Inference on one full frame can take longer than the interval between the validations of a short run.
        is_over_budget = state.validation_time_s > _MAX_VALIDATION_TIME_RATIO * state.step_time_s
        if self._options.minutes and is_over_budget and not is_final:
            logger.info("skipping validation at step %d: it has taken %.0f s", state.step, state.validation_time_s)
            return
        start_time = time.monotonic()
        backend = TorchBackend(self._checkpoint.network, self._train_step.use_bf16)
        thresholds = self._validate_network(backend, progress)
        if self._checkpoint.recipe.crops.hard_share and not is_final:
            self._mine_hard_negatives(backend, thresholds)
        state.validation_time_s += time.monotonic() - start_time

    def _validate_network(self, backend: TorchBackend, progress: Progress) -> tuple[float, ...]:
        """Append to the history, save `best.pt` if the network is the best so far, and return the fitted thresholds."""
        state = self.state
        info = self._checkpoint.info
        budget_px = self._get_validation_budget_px()
        sample = self._validator.sample_images(budget_px)
        images = sample.dataset.val
        fitter = ThresholdFitter(info, backend, images)
        thresholds = fitter.fit()
        metrics = cross_validate(fitter, sample.dataset.train)
        by_set = {}
        if len(self._mixture.sets) > 1:
            by_set = self._validator.score_sets(sample, fitter.detect(thresholds), info, backend, thresholds)
            metrics |= average_set_metrics(by_set)
        f1 = metrics["f1"] or 0.0
        mae = metrics["mae"] or 0.0
        row = {"step": state.step, "minutes": state.elapsed_s / 60, "loss": float(np.mean(state.losses))}
        state.history.append({**row, "f1": f1, "mae": mae, "budget_px": budget_px})
        state.losses = []
        progress.note(f"Step {state.step}: F1 {f1:.3f}, MAE {mae:.1f} on {len(images)} validation images")
        for line in format_set_metrics(by_set):
            progress.note(line)

        # A subset of the validation images cannot rank two good checkpoints, so then the later one is kept.
        metric = f1 if get_decoder_class(info.family).has_scores else -mae
        if metric >= state.best_metric or not sample.is_complete:
            state.best_metric = metric
            info = info.model_copy(update={"thresholds": {"fp32": thresholds}})
            replace(self._checkpoint, info=info, training_state=None).save(self._options.out / BEST_CHECKPOINT_NAME)
        return thresholds

    def _mine_hard_negatives(self, backend: TorchBackend, thresholds: tuple[float, ...]) -> None:
        """Replace the hard negatives of a sample of the training images, and keep those of the other images."""
        info = self._checkpoint.info
        mixture = self._mixture
        index_by_path = {image.path: index for index, (_, image) in enumerate(mixture.list_training_images())}
        budget_px = self._get_validation_budget_px() / sum(member.weight for member in mixture.sets)
        images = [
            (member, image)
            for member in mixture.sets
            for image in mixture.sample_images(member, member.dataset.train, member.weight * budget_px, self.state.step)
        ]
        previous = self.state.hard_negatives
        rows = [previous[~np.isin(previous[:, 0], [index_by_path[image.path] for _, image in images])]]
        for member, image in images:
            input_scale = info.input_scale * mixture.get_scale_factor(member, image)
            [detections] = detect_images(
                info.model_copy(update={"input_scale": input_scale}), backend, [image], thresholds
            )
            border_px = member.get_border_px(image)
            detections = detections.select_within((border_px, border_px, *np.subtract(image.size_wh, border_px)))
            min_distance_px = 3 * get_match_radius_px(member.get_animal_px(image))
            xy = detections.xy[is_far_from_labels(detections, image.labels, min_distance_px)]
            rows.append(np.column_stack([np.full(len(xy), index_by_path[image.path]), xy]))
        self.state.hard_negatives = np.concatenate(rows)
        logger.info("%d hard negatives after mining %d images", len(self.state.hard_negatives), len(images))

    def _save_last_checkpoint(self) -> None:
        if self._context.is_main_process:
            self.state.optimizer_states = self._optimizer.state_dict()
            self._checkpoint.save(self._options.out / LAST_CHECKPOINT_NAME)
        self._checkpoint_time = time.monotonic()
