"""Knowledge distillation from another heat map model, whose stride, animal size and tiles may differ."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgecount.detection import plan_tiles
from edgecount.inference import ModelInfo, load_model, open_backend, resolve_model_path
from edgecount.utils import InputError, Progress
from edgecount_training.checkpoint import BEST_CHECKPOINT_NAME, Checkpoint, load_checkpoint
from edgecount_training.data.sampler import Batch
from edgecount_training.models.base import InferenceNetwork, TorchBackend

_DISTILLATION_LOSS_WEIGHT = 200
_MAX_INFERENCE_PIXELS = 4_000_000  # of one forward pass of the teacher

_InferFunction = Callable[[Tensor], Tensor]  # from (N, H, W, 3) uint8 to (N, species, rows, columns) logits


def compute_teacher_sha256(path_or_name: str | Path) -> str:
    path = resolve_model_path(path_or_name)
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.suffix == ".pt" else load_model(path).sha256


class Teacher:
    """A model or a checkpoint that predicts the student's heat map. Of a two-stage model, only the main stage runs."""

    def __init__(
        self, path_or_name: str | Path, student: Checkpoint, device: torch.device, use_bf16: bool, progress: Progress
    ) -> None:
        info, self._infer = _open_teacher(path_or_name, device, use_bf16, progress)
        if (families := (info.family, student.info.family)) != ("heatmap", "heatmap"):
            raise InputError(f"{path_or_name}: the teacher and the student must be heat map models, not {families}")
        self._species_indices = _match_species(path_or_name, info, student.info)
        self._device = device
        scale_factor = info.input_scale / student.info.input_scale
        if info.animal_px and student.info.animal_px:
            scale_factor *= info.animal_px / student.info.animal_px
        crop_px = student.recipe.crops.size_px
        self._side_px = max(1, round(crop_px * scale_factor))
        self._tiles = plan_tiles((self._side_px, self._side_px), info.tiling)
        self._shape = TorchBackend(student.network).infer(np.zeros((1, crop_px, crop_px, 3), np.uint8)).shape[1:]
        self._cell_centres_px = (torch.arange(self._shape[1], device=device) + 0.5) * self._side_px / self._shape[1]

    def add_logits(self, batch: Batch) -> Batch:
        """Crops without labels get NaN logits, which the loss ignores, because the teacher has false positives too."""
        logits = torch.full((len(batch), *self._shape), torch.nan, device=self._device)
        positive_indices = [index for index, labels in enumerate(batch.labels) if len(labels)]
        pixels = torch.as_tensor(batch.clean_pixels, device=self._device)
        batch_size = max(1, _MAX_INFERENCE_PIXELS // self._tiles[0].size_wh[0] ** 2)
        for start in range(0, len(positive_indices), batch_size):
            indices = positive_indices[start : start + batch_size]
            logits[indices] = self._predict_logits(pixels[indices])
        return replace(batch, teacher_logits=logits)

    def _predict_logits(self, pixels: Tensor) -> Tensor:
        """Resize the crops to the teacher's animal size, and sample its tiles' maps at the student's cell centres."""
        if self._side_px != pixels.shape[1]:
            resized = functional.interpolate(
                pixels.permute(0, 3, 1, 2).float(), self._side_px, mode="bicubic", antialias=True
            )
            pixels = resized.clamp(0, 255).round().byte().permute(0, 2, 3, 1)
        padding_px = self._tiles[-1].xyxy[2] - self._side_px
        pixels = functional.pad(pixels, (0, 0, 0, padding_px, 0, padding_px))
        y, x = torch.meshgrid(self._cell_centres_px, self._cell_centres_px, indexing="ij")
        logits = torch.zeros((len(pixels), *self._shape), device=self._device)
        for tile in self._tiles:  # in row-major order, so each tile overwrites the cells from its interior's start on
            left, top, right, bottom = tile.xyxy
            output = self._infer(pixels[:, top:bottom, left:right].contiguous())[:, self._species_indices]
            grid = 2 * torch.stack([(x - left) / (right - left), (y - top) / (bottom - top)], dim=2) - 1
            sampled = functional.grid_sample(output, grid.expand(len(pixels), -1, -1, -1), "bilinear", "border", False)
            logits = torch.where((x >= tile.interior_xyxy[0]) & (y >= tile.interior_xyxy[1]), sampled, logits)
        return logits


def _open_teacher(
    path_or_name: str | Path, device: torch.device, use_bf16: bool, progress: Progress
) -> tuple[ModelInfo, _InferFunction]:
    """A checkpoint runs on `device`. On a GPU it replaces the exported model, whose backend is often a CPU's."""
    path = resolve_model_path(path_or_name)
    if path.suffix == ".pt":
        return _wrap_checkpoint(load_checkpoint(path), device, use_bf16)
    model = replace(load_model(path), proposal=None)
    if device.type != "cpu" and (checkpoint := find_source_checkpoint(path_or_name, model.info)):
        return _wrap_checkpoint(checkpoint, device, use_bf16)
    backend = open_backend(model)
    progress.note(f"The teacher runs on {backend.name}")

    def infer_batch(pixels: Tensor) -> Tensor:
        chunks = pixels.cpu().split(backend.max_batch_size)
        return torch.cat([torch.tensor(backend.infer(chunk.numpy())) for chunk in chunks]).to(device)

    return model.info, infer_batch


def find_source_checkpoint(path_or_name: str | Path, info: ModelInfo) -> Checkpoint | None:
    """Return a shipped model's checkpoint, or the `best.pt` beside a model file if its metadata equals `info`."""
    path = resolve_model_path(path_or_name, ".pt")
    if path.suffix == ".pt":
        return load_checkpoint(path)
    source_path = path.with_name(BEST_CHECKPOINT_NAME)
    checkpoint = load_checkpoint(source_path) if source_path.is_file() else None
    return checkpoint if checkpoint and checkpoint.info.to_dict() == info.to_dict() else None


def _wrap_checkpoint(checkpoint: Checkpoint, device: torch.device, use_bf16: bool) -> tuple[ModelInfo, _InferFunction]:
    network = InferenceNetwork(checkpoint.network).to(device)

    def infer_batch(pixels: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=use_bf16):
            return torch.as_tensor(network(pixels)).float()

    return checkpoint.info, infer_batch


def _match_species(path_or_name: str | Path, teacher: ModelInfo, student: ModelInfo) -> list[int]:
    """Return the teacher's output channel for each of the student's species."""
    if teacher.is_general and len(teacher.species) == len(student.species) == 1:
        return [0]
    names = [name.casefold() for name in teacher.species]
    if missing := [name for name in student.species if name.casefold() not in names]:
        raise InputError(f"{path_or_name}: has other species ({', '.join(teacher.species)}), and not {missing[0]}")
    return [names.index(name.casefold()) for name in student.species]


def compute_distillation_loss(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """The squared error of the scores. A teacher gives soft targets, which labels with a pixel of noise cannot."""
    residual = student_logits.float().sigmoid() - teacher_logits.nan_to_num().sigmoid()
    return _DISTILLATION_LOSS_WEIGHT * (residual.square() * teacher_logits.isfinite()).mean()
