"""Reading the data sets that `--data` and `--background` name: directories, or a YAML file that lists them."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat, model_validator

from edgecount.datasets import (
    Dataset,
    LabelledImage,
    infer_source_names,
    infer_split_name,
    load_dataset,
    load_validation_dataset,
    read_labelled_directory,
)
from edgecount.media import find_images, read_image_size, read_photo
from edgecount.sources import get_recorded_gsd_m
from edgecount.structures import Detections
from edgecount.utils import InputError, StrictModel, read_yaml, validate_settings
from edgecount_training.data.mixture import Mixture, TrainingSet, reindex_species
from edgecount_training.recipe import Fraction

_DEFAULT_BACKGROUND_WEIGHT = 0.25
_HOLDOUT_INTERVAL = 5  # every fifth site or photo of a background set
_MIN_ANIMAL_PX = 2
_MAX_ANIMAL_PX = 2000


def _expand_scalar(value: Any) -> Any:
    return {"*": value} if isinstance(value, str) else value


_Name = Annotated[str, Field(min_length=1)]
_Positive = Annotated[float, Field(gt=0)]
_ByImage = Annotated[dict[str, _Positive], BeforeValidator(_expand_scalar)]  # one value, or one for each pattern
_Patterns = Annotated[list[_Name], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_SpeciesMapping = Annotated[dict[str, _Name], BeforeValidator(_expand_scalar)]


class _SetConfig(StrictModel):
    directory: Path
    weight: NonNegativeFloat | None = None  # 0 for a set that is only validated on
    positive_share: Fraction | None = None
    animal_px: _ByImage | None = None
    animal_m: _Positive | None = None
    gsd_cm: _ByImage | None = None
    species: _SpeciesMapping | None = None
    background: bool = False
    unlabelled_borders: bool = False
    holdout: _Patterns | None = None

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        if self.animal_px and (self.animal_m or self.gsd_cm):
            raise ValueError("give either animal_px, or animal_m with gsd_cm")
        if self.gsd_cm and not self.animal_m:
            raise ValueError("gsd_cm needs animal_m")
        if self.background and (self.species or self.unlabelled_borders):
            raise ValueError("a background set has no labels, so species and unlabelled_borders do not apply")
        if self.weight == 0 and self.holdout is not None:
            raise ValueError("a set with weight 0 is held out entirely, so holdout does not apply")
        return self


class _MixtureConfig(StrictModel):
    root: Path = Path()
    animal_px: float | None = Field(default=None, ge=_MIN_ANIMAL_PX, le=_MAX_ANIMAL_PX)
    species: _Name | None = None  # of every label in the sets that have no mapping of their own
    general: bool = False
    credit: str = ""
    sets: list[dict[str, Any]] = Field(min_length=1)  # validated one by one, so that an error names its set


def load_mixture(paths: Sequence[Path], backgrounds: Sequence[Path] = (), keep_duplicates: bool = False) -> Mixture:
    """Read labelled directories and YAML lists of data sets (`paths`), and directories without animals.

    Raises:
        InputError: A setting or a label is invalid, the sets share an image, or no labels are left for a split.
    """
    configs = []
    files = []
    for path in paths:
        if path.suffix.lower() in (".yaml", ".yml") and not path.is_dir():
            file, file_configs = _read_configs(path)
            files.append(file)
            configs += file_configs
        else:
            configs.append(_SetConfig(directory=path))
    configs += [_SetConfig(directory=path, background=True) for path in backgrounds]
    names = [Path(os.path.abspath(config.directory)).name for config in configs]
    sets = [
        _load_set(config, name if names.count(name) == 1 else str(config.directory), keep_duplicates)
        for config, name in zip(configs, names, strict=True)
    ]
    for split_name, split in (("training", "train"), ("validation", "val")):
        if not any(len(image.labels) for member in sets for image in getattr(member.dataset, split)):
            raise InputError(
                f"no data set has a labelled animal for {split_name}; check weight, holdout and background"
            )
    if len(sets) > 1:
        _check_disjoint(sets)
        species = _merge_names([name for member in sets for name in member.dataset.species])
        sets = [
            replace(member, dataset=reindex_species(member.dataset, species, member.dataset.species)) for member in sets
        ]
    animal_px = next((file.animal_px for file in files if file.animal_px), None)
    credit = " ".join(file.credit for file in files if file.credit)
    return Mixture(tuple(sets), animal_px, any(file.general for file in files), credit)


def _read_configs(path: Path) -> tuple[_MixtureConfig, list[_SetConfig]]:
    values = read_yaml(path)
    if "sets" not in values and values.keys() & {"names", "train"}:
        raise InputError(f"{path}: a YOLO data set's file, not a list of sets; give its directory, {path.parent}")
    config = validate_settings(_MixtureConfig, _drop_empty_values(values), path)
    set_configs = []
    for number, set_values in enumerate(config.sets, 1):
        set_config = validate_settings(_SetConfig, _drop_empty_values(set_values), f"{path}, set {number}")
        root, directory = (_expand_path(part, path) for part in (config.root, set_config.directory))
        species = set_config.species or (config.species and not set_config.background and {"*": config.species}) or None
        set_configs.append(
            set_config.model_copy(update={"directory": path.parent / root / directory, "species": species})
        )
    return config, set_configs


def _drop_empty_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _expand_path(path: Path, source: Path) -> Path:
    expanded = os.path.expanduser(os.path.expandvars(path))
    if expanded.startswith("$"):
        raise InputError(f"{source}: the environment variable in {path} is not set")
    return Path(expanded)


def _load_set(config: _SetConfig, name: str, keep_duplicates: bool) -> TrainingSet:
    directory = Path(os.path.abspath(config.directory))
    if config.background:
        dataset = _load_background(directory, config)
    elif config.weight == 0:
        dataset = replace(load_validation_dataset(config.directory), train=())
    elif config.holdout is None:
        dataset = load_dataset(config.directory, keep_duplicates)
    else:
        content = read_labelled_directory(config.directory)
        images = [*content.splits.get("train", ()), *content.splits.get(None, ())]
        train, val = _split_by_patterns(images, directory, config.holdout)
        dataset = Dataset(content.species, train, (*content.splits.get("val", ()), *val), tuple(content.notes))
    if config.species:
        dataset = _rename_species(dataset, config.species, directory)
    for key, patterns in (("animal_px", config.animal_px), ("gsd_cm", config.gsd_cm)):
        for pattern in patterns or ():  # the images of a misspelled pattern would get the value of a later one
            _find_matches(dataset.train + dataset.val, directory, key, pattern)
    sizes_px = {image.path: _get_animal_px(image.path, directory, config) for image in dataset.train + dataset.val}
    animal_px_by_path = {path: size_px for path, size_px in sizes_px.items() if size_px}
    default_weight = _DEFAULT_BACKGROUND_WEIGHT if config.background else 1.0
    weight = default_weight if config.weight is None else config.weight
    if weight and not dataset.train:
        raise InputError(f"{directory}: has no training images; to only validate on it, set weight: 0")
    animal_px = round(float(np.median(list(animal_px_by_path.values()))), 2) if animal_px_by_path else None
    return TrainingSet(
        name,
        dataset,
        weight,
        config.background,
        config.unlabelled_borders,
        config.positive_share,
        animal_px,
        animal_px_by_path,
    )


def _load_background(directory: Path, config: _SetConfig) -> Dataset:
    """Hold out the validation split, or else whole subdirectories (sites), or else whole source images."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    split_by_path = {
        path: infer_split_name(path.relative_to(directory).parent.parts) for path in find_images([directory])
    }
    paths = [path for path, split in split_by_path.items() if split != "test"]
    images = tuple(LabelledImage(path, read_image_size(path), Detections.from_arrays()) for path in paths)
    if config.weight == 0:
        return Dataset((), (), images)
    if config.holdout is not None:
        return Dataset((), *_split_by_patterns(images, directory, config.holdout))
    notes = []
    if "val" in split_by_path.values():
        groups, held_out = [str(split_by_path[path]) for path in paths], ["val"]
    else:
        groups = [str(path.relative_to(directory).parent) for path in paths]
        groups = groups if len(set(groups)) > 1 else infer_source_names(paths)
        shuffled = sorted(set(groups), key=lambda group: zlib.crc32(group.encode(errors="replace")))
        held_out = shuffled[1::_HOLDOUT_INTERVAL]
        notes.append(f"Held out: {', '.join(sorted(held_out)[:5]) or 'nothing'}{', ...' * (len(held_out) > 5)}")
    train = tuple(image for image, group in zip(images, groups, strict=True) if group not in held_out)
    val = tuple(image for image, group in zip(images, groups, strict=True) if group in held_out)
    return Dataset((), train, val, tuple(notes))


def _is_match(path: Path, directory: Path, pattern: str) -> bool:
    """Return True if `pattern` matches the image's name, its stem, or a relative path to it or to a parent."""
    relative = path.relative_to(directory)
    names = [relative.name, relative.stem, *(part.as_posix() for part in (relative, *relative.parents[:-1]))]
    pattern = pattern.replace("\\", "/").rstrip("/").casefold()
    return any(name.casefold() == pattern or fnmatchcase(name.casefold(), pattern) for name in names)


def _find_matches(images: Sequence[LabelledImage], directory: Path, key: str, pattern: str) -> list[Path]:
    if not (paths := [image.path for image in images if _is_match(image.path, directory, pattern)]):
        raise InputError(f"{directory}: {key} = {pattern} matches no image or subdirectory that is used")
    return paths


def _split_by_patterns(
    images: Sequence[LabelledImage], directory: Path, patterns: Sequence[str]
) -> tuple[tuple[LabelledImage, ...], tuple[LabelledImage, ...]]:
    held_out = {path for pattern in patterns for path in _find_matches(images, directory, "holdout", pattern)}
    train = tuple(image for image in images if image.path not in held_out)
    return train, tuple(image for image in images if image.path in held_out)


def _get_animal_px(path: Path, directory: Path, config: _SetConfig) -> float | None:
    def find_value(key: str, values: Mapping[str, float]) -> float:
        for pattern, value in values.items():
            if _is_match(path, directory, pattern):
                return value
        raise InputError(f"{path}: matches no pattern of {key}; add one, or a last pattern '*'")

    if config.animal_px:
        animal_px = find_value("animal_px", config.animal_px)
    elif config.animal_m:
        gsd_m = (
            find_value("gsd_cm", config.gsd_cm) / 100 if config.gsd_cm else get_recorded_gsd_m(read_photo(path).frame)
        )
        if not gsd_m:
            raise InputError(f"{path}: records no GSD, so animal_m needs gsd_cm")
        animal_px = config.animal_m / gsd_m
    else:
        return None
    if not _MIN_ANIMAL_PX <= animal_px <= _MAX_ANIMAL_PX:
        expected = f"expected {_MIN_ANIMAL_PX} to {_MAX_ANIMAL_PX} px"
        raise InputError(f"{path}: its animals would be {animal_px:g} px long ({expected}); check the set's units")
    return animal_px


def _rename_species(dataset: Dataset, mapping: Mapping[str, str], directory: Path) -> Dataset:
    mapping = {name.casefold(): new_name for name, new_name in mapping.items()}
    new_names = [mapping.get(name.casefold(), mapping.get("*", name)) for name in dataset.species]
    if unknown := mapping.keys() - {"*", *map(str.casefold, dataset.species)}:
        raise InputError(f"{directory}: species names {min(unknown)}, but its labels are {', '.join(dataset.species)}")
    return reindex_species(dataset, _merge_names(new_names), new_names)


def _merge_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return the sorted species. Of names that differ only in case, the first is kept."""
    return tuple(sorted({name.casefold(): name for name in reversed(names)}.values(), key=str.casefold))


def _check_disjoint(sets: Sequence[TrainingSet]) -> None:
    """An image in two sets could be trained on and validated on, or be both labelled and background."""
    set_by_path: dict[Path, TrainingSet] = {}
    for member in sets:
        for image in member.dataset.train + member.dataset.val:
            if (first := set_by_path.setdefault(image.path.resolve(), member)) is not member:
                raise InputError(f"{image.path}: is in two data sets, {first.name} and {member.name}")
