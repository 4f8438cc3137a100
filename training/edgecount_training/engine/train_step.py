"""The optimizer and one optimization step, with mixed precision, gradient accumulation and DDP."""

from contextlib import nullcontext
from math import ceil, cos, pi
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from edgecount.utils import InputError
from edgecount_training.data.sampler import Batch
from edgecount_training.engine.distillation import compute_distillation_loss
from edgecount_training.engine.distributed import DistributedContext
from edgecount_training.models.base import Network
from edgecount_training.recipe import ScheduleConfig

_MAX_CPU_ACTIVATION_BYTES = 4e9  # a container's limit is often far below the memory that the host reports as available
_MAX_GRADIENT_NORM = 10.0
_IGNORED_LOGIT = -20.0  # a heat map cell with this constant has no gradient, and no loss as background


class ScheduledOptimizer:
    """Only hidden kernels get weight decay and Muon. With Muon, AdamW updates the heads, biases and normalizations."""

    def __init__(self, network: nn.Module, schedule: ScheduleConfig) -> None:
        self._schedule = schedule
        weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        kernels = [weight for name, weight in weights.items() if weight.ndim > 1 and not name.startswith("head")]
        others = [weight for name, weight in weights.items() if weight.ndim <= 1 or name.startswith("head")]
        groups: list[dict[str, Any]] = [
            {"params": others, "weight_decay": 0.0},
            {"params": kernels, "weight_decay": schedule.weight_decay},
        ]
        # Muon accepts only matrices, so it updates 2-D views of the kernels.
        self._views = [(kernel, _view_as_matrix(kernel.detach())) for kernel in kernels if schedule.optimizer == "muon"]
        if schedule.optimizer == "muon":
            views = [view for _, view in self._views]
            muon = torch.optim.Muon(views, weight_decay=schedule.weight_decay, adjust_lr_fn="match_rms_adamw")
            self._optimizers: list[torch.optim.Optimizer] = [muon, torch.optim.AdamW(groups[:1], fused=True)]
        elif schedule.optimizer == "adamw":
            self._optimizers = [torch.optim.AdamW(groups, fused=True)]
        else:
            self._optimizers = [torch.optim.SGD(groups, momentum=0.937, nesterov=True)]

    def step(self, completed_fraction: float) -> None:
        for kernel, view in self._views:
            view.grad = None if kernel.grad is None else _view_as_matrix(kernel.grad)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = compute_learning_rate(self._schedule, completed_fraction)
            optimizer.step()

    def state_dict(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self._optimizers]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(state)


def compute_learning_rate(schedule: ScheduleConfig, completed_fraction: float) -> float:
    """Linear warm-up and cosine decay. `completed_fraction` runs from 0 to 1."""
    warmup_factor = min(1.0, 0.05 + completed_fraction / schedule.warmup_share) if schedule.warmup_share else 1.0
    amplitude = schedule.learning_rate - schedule.final_learning_rate
    return warmup_factor * (schedule.final_learning_rate + amplitude * (1 + cos(pi * min(completed_fraction, 1))) / 2)


def _view_as_matrix(kernel: torch.Tensor) -> torch.Tensor:
    """Return a view with one row per output channel. Convolution kernels are in channels-last memory format."""
    return (kernel.permute(0, 2, 3, 1) if kernel.ndim == 4 else kernel).view(len(kernel), -1)


class TrainStep:
    def __init__(self, network: Network, optimizer: ScheduledOptimizer, context: DistributedContext) -> None:
        self._network = network
        self._optimizer = optimizer
        self._context = context
        self._ddp: DistributedDataParallel | None = None
        self._batch_norms = [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
        # bf16 has the range of FP32, so it needs no loss scaling. Without hardware support it is slower than FP32.
        if context.device.type == "cuda":
            self.use_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            self.use_bf16 = torch.cpu._is_avx512_bf16_supported()

    def measure_micro_batch_size(self, batch: Batch) -> int:
        """Return how many crops fit in memory, from the activations that one crop saves for the backward pass."""
        bytes_by_storage: dict[int, int] = {}

        def record_size(tensor: torch.Tensor) -> torch.Tensor:
            bytes_by_storage[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        self._network.eval()  # leaves the batch normalization statistics unchanged
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            self._compute_loss(batch[:1])
        if self._context.device.type == "cuda":
            max_bytes = torch.cuda.mem_get_info(self._context.device)[0] / 2
        else:
            max_bytes = min(psutil.virtual_memory().available / 3 / self._context.world_size, _MAX_CPU_ACTIVATION_BYTES)
        return max(1, int(max_bytes / sum(bytes_by_storage.values())))

    def run(self, batch: Batch, max_micro_batch_size: int, step: int, completed_fraction: float) -> float:
        """Update the weights once, and return the loss. Gradient accumulation keeps the recipe's batch size."""
        if self._context.world_size > 1 and self._ddp is None:
            self._ddp = self._wrap_network(batch)
        self._network.train().zero_grad()
        # Crops differ widely, so the running statistics average over more batches as the weights converge.
        for batch_norm in self._batch_norms:
            batch_norm.momentum = max(0.01, 4 / (step + 20))
        micro_batch_size = ceil(len(batch) / ceil(len(batch) / max_micro_batch_size))
        total_loss = 0.0
        for start in range(0, len(batch), micro_batch_size):
            micro_batch = batch[start : start + micro_batch_size]
            with self._ddp.no_sync() if self._ddp and start + micro_batch_size < len(batch) else nullcontext():
                loss = self._compute_loss(micro_batch) * len(micro_batch) / len(batch)
                loss.backward()
            total_loss += loss.item()
        if not clip_grad_norm_(self._network.parameters(), _MAX_GRADIENT_NORM, foreach=True).isfinite():
            raise InputError(f"training diverged at step {step}; lower schedule.learning_rate in the recipe")
        self._optimizer.step(completed_fraction)
        return total_loss

    def _wrap_network(self, batch: Batch) -> DistributedDataParallel:
        # A timm encoder may have unused parameters. DDP fails unless it searches for them, and warns if it finds none.
        self._network.eval()
        self._compute_loss(batch[:1]).backward()
        has_unused = any(weight.requires_grad and weight.grad is None for weight in self._network.parameters())
        return DistributedDataParallel(self._network, find_unused_parameters=has_unused, forward_sync_buffers=False)

    def _compute_loss(self, batch: Batch) -> torch.Tensor:
        device = self._context.device
        pixels, targets = batch.to_tensors(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=self.use_bf16):
            output = _run_on_windows(self._ddp or self._network, pixels, batch.grid_size)
        supervised_output = output
        if batch.ignore_masks is not None:
            masks = functional.interpolate(torch.from_numpy(batch.ignore_masks).to(device)[:, None], output.shape[2:])
            supervised_output = output.masked_fill(masks > 0, _IGNORED_LOGIT)
        loss = self._network.compute_loss(supervised_output, targets)
        if batch.teacher_logits is None:
            return loss
        return loss + compute_distillation_loss(self._network.decode(output), batch.teacher_logits)


def _run_on_windows(network: nn.Module, pixels: torch.Tensor, grid_size: int) -> Any:
    """Run `network` on each cell of a square grid over the crops, and join the cells' heat maps."""
    if grid_size == 1:
        return network(pixels)
    windows = pixels.unflatten(2, (grid_size, -1)).unflatten(1, (grid_size, -1)).transpose(2, 3).flatten(0, 2)
    maps = network(windows).unflatten(0, (len(pixels), grid_size, grid_size))  # (N, row, column, species, y, x)
    return maps.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)
