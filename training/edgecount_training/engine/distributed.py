"""Device selection, and the process group of a run that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import distributed

from edgecount.utils import InputError

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. Without `torchrun`, it is rank 0 of 1."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def broadcast_object(self, value: _Value) -> _Value:
        """Return the `value` of rank 0."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values, device=self.device)
        return values[0]


@contextmanager
def init_distributed(device_name: str) -> Iterator[DistributedContext]:
    if device_name not in ("auto", "cpu", "cuda"):
        raise InputError(f"device = {device_name}: choose auto, cpu or cuda")
    has_gpu = device_name != "cpu" and torch.cuda.is_available()
    if device_name == "cuda" and not has_gpu:
        raise InputError("device = cuda, but PyTorch finds no GPU")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if has_gpu else torch.device("cpu")
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield DistributedContext(device)
        return
    if has_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if has_gpu else "gloo")
    try:
        yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
        distributed.barrier()  # a process that exits with a pending broadcast aborts, which terminates the others
    finally:
        distributed.destroy_process_group()
