"""The checkpoint and the data that a run starts from: new, fine-tuned or resumed."""

import hashlib
import json
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from edgecount.datasets import Dataset, concatenate_labels, measure_animal_sizes_px
from edgecount.detection import get_decoder_class
from edgecount.inference import ModelInfo
from edgecount.options import TrainOptions
from edgecount.pipeline import measure_animal_m, measure_animal_px
from edgecount.utils import InputError, Progress
from edgecount_training.checkpoint import Checkpoint, TrainingState, load_checkpoint, transfer_weights
from edgecount_training.data.mixture import Mixture, TrainingSet
from edgecount_training.data.mixture_reader import load_mixture
from edgecount_training.engine.distillation import compute_teacher_sha256
from edgecount_training.migrations import format_legacy_settings, restore_legacy_recipe
from edgecount_training.models.base import Network
from edgecount_training.models.registry import DEFAULT_ANIMAL_PX, NETWORK_CLASSES, build_network
from edgecount_training.recipe import Recipe


def start_run(
    recipe: Recipe, mixture: Mixture, options: TrainOptions, progress: Progress
) -> tuple[Checkpoint, Mixture]:
    """Return the checkpoint at step 0, and `mixture` with its animal sizes and with boxes around its point labels."""
    family = NETWORK_CLASSES[recipe.network.kind].family
    if family != "heatmap" and any(member.has_unlabelled_borders for member in mixture.sets):
        raise InputError(f"unlabelled_borders needs a heat map recipe, and the family of {recipe.name} is {family}")
    mixture = _resolve_animal_sizes(recipe, mixture, progress)
    animal_px = mixture.animal_px
    state = TrainingState(_compute_run_id(_serialize_settings(recipe, options), mixture, options))
    first, *others = mixture.labelled_sets
    # Several sets may be of species that differ in length, so no one length in metres is assumed for them.
    should_measure = not (recipe.animal_m or others)
    if should_measure and first.animal_px and (animal_m := measure_animal_m(first.dataset.train, first.animal_px)):
        progress.note(f"From the images' GSD, the animals are {animal_m:g} m long; to override, give --animal-m")
        recipe = recipe.model_copy(update={"animal_m": animal_m})
    if mixture.credit not in recipe.credit:
        recipe = recipe.model_copy(update={"credit": f"{recipe.credit} {mixture.credit}".strip()})
    torch.manual_seed(options.seed)
    source = load_checkpoint(options.init) if options.init else None
    if source:
        if (kind := source.recipe.network.kind) != recipe.network.kind:
            raise InputError(f"{options.init}: is a {kind}; fine-tune it with its recipe, {source.recipe.name}")
        # The source's weights determine the architecture, and the attribution of its training data is inherited.
        credit = source.info.credit
        if recipe.credit not in credit:
            credit = f"{recipe.credit} {credit}".strip()
        recipe = recipe.model_copy(update={"network": source.recipe.network, "credit": credit})
    input_scale = min(1.0, recipe.crops.max_animal_px / animal_px) if animal_px else 1.0
    network = build_network(recipe, len(mixture.species), animal_px, input_scale, should_download=source is None)
    _check_grid_sizes(recipe, network)
    if source:
        transfer_weights(source, network, mixture.species)
    label_wh = [
        image.labels.wh * mixture.get_scale_factor(member, image) for member, image in mixture.list_training_images()
    ]
    network.fit_priors(np.concatenate(label_wh) * input_scale)
    info = ModelInfo(
        recipe=recipe.name,
        family=network.family,
        species=mixture.species,
        tiling=network.tiling,
        animal_px=animal_px,
        input_scale=input_scale,
        animal_m=recipe.animal_m,
        thresholds={"fp32": (network.initial_threshold,) * len(mixture.species)},
        credit=recipe.credit,
        is_general=mixture.is_general,
    )
    return Checkpoint(recipe, info, network, state), mixture


def resume_run(
    checkpoint: Checkpoint, recipe: Recipe, mixture: Mixture, options: TrainOptions, progress: Progress
) -> tuple[Checkpoint, Mixture]:
    """Return `checkpoint`, an unfinished run's `last.pt`, and the mixture that it was trained on.

    Raises:
        InputError: The run was started with other labels or settings.
    """
    recipe = restore_legacy_recipe(recipe, checkpoint.recipe)
    settings = _serialize_settings(recipe, options)
    legacy_settings = format_legacy_settings(recipe, checkpoint.recipe, _select_run_options(options))
    for keep_duplicates in (False, True):  # release 0.2.0 trained on duplicate labels
        if keep_duplicates:
            mixture = load_mixture(options.data, options.background, keep_duplicates=True)
        mixture = _resolve_animal_sizes(recipe, mixture, progress, checkpoint.info)
        run_id = _compute_run_id(settings, mixture, options)
        state = checkpoint.training_state
        if state and state.run_id in (run_id, _compute_run_id(legacy_settings, mixture, options)):
            state.run_id = run_id
            is_changed = checkpoint.recipe.augmentation.model_dump() != recipe.augmentation.model_dump()
            progress.note(f"Resuming from step {state.step}{', with its original augmentation' if is_changed else ''}")
            return checkpoint, mixture
    raise InputError(
        f"{options.out}: contains an unfinished run with other labels or settings; "
        "repeat its command to resume it, or choose another directory"
    )


def _check_grid_sizes(recipe: Recipe, network: Network) -> None:
    crop_px, align_px = recipe.crops.size_px, network.tiling.align_px
    for grid_size in set(recipe.crops.grid_sizes) - {1}:
        if network.family != "heatmap" or crop_px % (grid_size * align_px):
            expected = f"a heat map network, and crops.size_px to be a multiple of {grid_size * align_px}"
            raise InputError(f"recipe {recipe.name}: the value {grid_size} of crops.grid_sizes needs {expected}")


def _resolve_animal_sizes(
    recipe: Recipe, mixture: Mixture, progress: Progress, stored_info: ModelInfo | None = None
) -> Mixture:
    """Measure each labelled set whose size is not given. By default, all sets are resized to the size of the first."""

    def resolve_set(member: TrainingSet) -> TrainingSet:
        if stored_info and _is_plain_dataset(mixture):
            animal_px = stored_info.animal_px  # earlier releases measured it differently
        else:
            animal_px = member.animal_px or _determine_animal_px(recipe, member.dataset, progress)
        if not animal_px and (len(mixture.labelled_sets) > 1 or mixture.animal_px or member.has_unlabelled_borders):
            raise InputError(f"{member.name}: its animal size is unknown; give its animal_px in a YAML list of sets")
        return replace(
            member.convert_points_to_boxes(recipe.animal_px or animal_px or DEFAULT_ANIMAL_PX), animal_px=animal_px
        )

    resolved = mixture.map_labelled_sets(resolve_set)
    resolved = replace(resolved, animal_px=mixture.animal_px or resolved.labelled_sets[0].animal_px)
    for member in resolved.sets:
        if (factor := resolved.get_scale_factor(member)) != 1:
            progress.note(f"{member.name}: resized by {factor:.2f}, from animals of {member.animal_px:g} px")
    return resolved


def _is_plain_dataset(mixture: Mixture) -> bool:
    """Return True for one directory with no settings, which is all that earlier releases could train on."""
    first, *others = mixture.sets
    return not (others or first.animal_px_by_path or first.has_unlabelled_borders) and mixture.animal_px in (
        None,
        first.animal_px,
    )


def _determine_animal_px(recipe: Recipe, dataset: Dataset, progress: Progress) -> float | None:
    images = dataset.train or dataset.val
    if len(sizes_px := measure_animal_sizes_px(images)):
        return round(float(np.median(sizes_px)), 2)
    if recipe.animal_px:
        return recipe.animal_px
    if get_decoder_class(NETWORK_CLASSES[recipe.network.kind].family).has_boxes:
        raise InputError(f"the labels are points, and {recipe.name} predicts boxes; give their side with --animal-px")
    if animal_px := measure_animal_px(images):
        progress.note(f"The labels are points; the animals measure {animal_px:g} px. To override, give --animal-px")
    else:
        progress.note(
            f"The labels are points, and the animal size could not be measured. Unless it is about "
            f"{DEFAULT_ANIMAL_PX:g} px, train again with --animal-px"
        )
    return animal_px


def _select_run_options(options: TrainOptions) -> dict[str, Any]:
    return {"minutes": options.minutes, "seed": options.seed, "init": options.init and str(options.init)}


def _serialize_settings(recipe: Recipe, options: TrainOptions) -> str:
    """Omit the augmentation, which a resumed run keeps, and default values, so that a new recipe key changes no ID."""
    recipe_values = recipe.model_dump(exclude={"augmentation"}, exclude_defaults=True)
    return json.dumps({"recipe": recipe_values, **_select_run_options(options)}, sort_keys=True)


def _compute_run_id(settings: str, mixture: Mixture, options: TrainOptions) -> str:
    digest = hashlib.sha256(f"{settings} {mixture.species}".encode())
    for member in mixture.sets:
        for images in (member.dataset.train, member.dataset.val):
            labels = concatenate_labels(images)
            digest.update(ascii([image.path.name for image in images]).encode())
            digest.update(labels.xyxy.tobytes() + labels.species.tobytes())
        if not _is_plain_dataset(mixture):
            sizes_px = [mixture.animal_px, *member.animal_px_by_path.values()]
            digest.update(
                json.dumps([member.weight, member.positive_share, member.has_unlabelled_borders, sizes_px]).encode()
            )
    return digest.hexdigest() + (compute_teacher_sha256(options.teacher) if options.teacher else "")
