"""The format of `best.pt` and `last.pt`: only tensors and plain values, so that loading one executes no code."""

import json
import pickle
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from edgecount.inference import ModelInfo, parse_model_info, resolve_model_path
from edgecount.utils import InputError, replace_file, validate_settings
from edgecount_training.models.base import Network
from edgecount_training.models.registry import build_network
from edgecount_training.recipe import Recipe

BEST_CHECKPOINT_NAME = "best.pt"
LAST_CHECKPOINT_NAME = "last.pt"
_FORMAT_VERSION = 1
_STATE_FIELD_BY_STORED_KEY = {
    "identity": "run_id",
    "crops_at_once": "micro_batch_size",
    "step": "step",
    "elapsed_s": "elapsed_s",
    "stepping_s": "step_time_s",
    "checking_s": "validation_time_s",
    "losses": "losses",
    "history": "history",
    "best": "best_metric",
}


@dataclass
class TrainingState:
    """What an interrupted run needs, in addition to the weights, to resume."""

    run_id: str = ""  # a hash of the labels and the settings
    micro_batch_size: int = 0
    step: int = 0
    elapsed_s: float = 0.0
    step_time_s: float = 0.0
    validation_time_s: float = 0.0  # includes hard negative mining
    losses: list[float] = field(default_factory=list)  # since the last validation
    history: list[dict[str, Any]] = field(default_factory=list)  # one row per validation
    best_metric: float = -inf
    optimizer_states: list[dict[str, Any]] = field(default_factory=list)
    hard_negatives: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 3)))  # image index, x, y


def _serialize_state(state: TrainingState) -> dict[str, Any]:
    values = {key: getattr(state, name) for key, name in _STATE_FIELD_BY_STORED_KEY.items()}
    return {"state": values, "optimizer": state.optimizer_states, "false_alarms": torch.tensor(state.hard_negatives)}


def _parse_state(stored: dict[str, Any]) -> TrainingState:
    values = {_STATE_FIELD_BY_STORED_KEY[key]: value for key, value in stored["state"].items()}
    return TrainingState(**values, optimizer_states=stored["optimizer"], hard_negatives=stored["false_alarms"].numpy())


@dataclass(frozen=True)
class Checkpoint:
    recipe: Recipe
    info: ModelInfo
    network: Network
    training_state: TrainingState | None = None  # only in `last.pt`

    def save(self, path: Path) -> None:
        """Write the file atomically. Frozen weights are omitted, because they can be downloaded again."""
        frozen = _get_frozen_weights(self.network)
        content = {
            "format_version": _FORMAT_VERSION,
            "recipe": self.recipe.model_dump(mode="json"),
            "info": json.loads(json.dumps(self.info.to_dict())),  # NumPy scalars would be pickled as objects
            "weights": {name: tensor.cpu() for name, tensor in self.network.state_dict().items() if name not in frozen},
            "progress": self.training_state and _serialize_state(self.training_state),
        }
        with replace_file(path) as file:
            torch.save(content, file)


def load_checkpoint(path_or_name: str | Path) -> Checkpoint:
    """Load a checkpoint file, or the checkpoint of a shipped model. The network is on the CPU, in eval mode.

    Raises:
        InputError: The file is missing, corrupt, not a checkpoint, or in a newer format.
    """
    path = resolve_model_path(path_or_name, ".pt")
    if path.suffix == ".onnx":
        raise InputError(f"{path}: an exported model cannot be trained; use the best.pt that it was exported from")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        if (version := content["format_version"]) > _FORMAT_VERSION:
            raise InputError(f"{path}: checkpoint format {version} is newer than {_FORMAT_VERSION}; upgrade edgecount")
        recipe = validate_settings(Recipe, content["recipe"], path)
        info = parse_model_info(content["info"], path)
        network = build_network(recipe, len(info.species), info.animal_px, info.input_scale)
        network.load_state_dict(_get_frozen_weights(network) | content["weights"])
        return Checkpoint(recipe, info, network.eval(), content["progress"] and _parse_state(content["progress"]))
    except (pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError, TypeError, UnicodeError):
        raise InputError(f"{path}: not a checkpoint that edgecount wrote, or a corrupt one") from None


def _get_frozen_weights(network: Network) -> dict[str, torch.Tensor]:
    return {name: weight for name, weight in network.named_parameters() if not weight.requires_grad}


def transfer_weights(source: Checkpoint, network: Network, species: tuple[str, ...]) -> None:
    """Initialize `network` from `source`. The head of a new species starts as the mean of the source's heads."""
    source_indices = {name.casefold(): index for index, name in enumerate(source.info.species)}
    indices = [source_indices.get(name.casefold()) for name in species]
    weights = source.network.state_dict()
    for name, tensor in weights.items():
        if name.startswith("head_species"):
            heads = tensor.unflatten(0, (len(source.info.species), -1))
            weights[name] = torch.cat([heads.mean(0) if index is None else heads[index] for index in indices])
    network.load_state_dict(weights)
