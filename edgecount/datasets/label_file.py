"""The content of one label file, before its image names are matched to image files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import cos, hypot, isfinite, nan, radians, sin
from pathlib import Path
from typing import Any

from edgecount.utils import normalize_name

UNNAMED_SPECIES = "animal"


@dataclass(frozen=True, slots=True)
class Label:
    """A point or a box, in the units of its file. Invalid values raise ValueError."""

    location: str  # in the file, such as "line 41"
    species: str
    xy: tuple[float, float]  # the centre
    wh: tuple[float, float] = (nan, nan)
    score: float = nan  # a detector's confidence; NaN for a manual label

    def __post_init__(self) -> None:
        if not all(map(isfinite, self.xy)):
            raise ValueError(f"the position {self.xy} is not finite")
        if self.wh[0] <= 0 or self.wh[1] <= 0:
            raise ValueError(f"the box size must be positive, not {self.wh[0]:g} by {self.wh[1]:g}")
        if self.score < 0 or self.score > 1:
            raise ValueError(f"the score must be from 0 to 1, not {self.score:g}; remove it from a manual label")
        object.__setattr__(self, "species", normalize_name(self.species))
        if not self.species:
            raise ValueError("the species is empty")

    @classmethod
    def from_outline(cls, location: str, species: str, xs: Sequence[float], ys: Sequence[float]) -> Label:
        """Return the bounding box of two corners or of a polygon."""
        centre_xy = (min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2
        return cls(location, species, centre_xy, (max(xs) - min(xs), max(ys) - min(ys)))

    @classmethod
    def from_points(cls, location: str, species: str, points: Sequence[tuple[float, float]]) -> Label:
        """Return the bounding box of `points`, or their centre as a point label if that box has no area."""
        xs, ys = zip(*points, strict=True)
        if min(xs) < max(xs) and min(ys) < max(ys):
            return cls.from_outline(location, species, xs, ys)
        return cls(location, species, ((min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2))

    @property
    def is_box(self) -> bool:
        return isfinite(self.wh[0])

    def rotate_box(self, angle_deg: float, is_ellipse: bool = False) -> Label:
        """Return the axis-aligned bounding box of this box, or of its inscribed ellipse, rotated about its centre."""
        if not angle_deg:
            return self
        cosine, sine = abs(cos(radians(angle_deg))), abs(sin(radians(angle_deg)))
        projections = [(self.wh[0] * a, self.wh[1] * b) for a, b in ((cosine, sine), (sine, cosine))]
        width, height = (hypot(*pair) if is_ellipse else sum(pair) for pair in projections)
        return replace(self, wh=(width, height))


def merge_instance_parts(parts: list[Label]) -> list[Label]:
    """Return the union of a group's boxes as one label, without its points. A group with no box is unchanged."""
    if not (boxes := [part for part in parts if part.is_box]):
        return parts
    xs, ys = ([box.xy[axis] + sign * box.wh[axis] / 2 for box in boxes for sign in (-1, 1)] for axis in (0, 1))
    return [Label.from_outline(boxes[0].location, boxes[0].species, xs, ys)]


def parse_declared_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return None if either side is missing or zero."""
    size_wh = round(float(width or 0)), round(float(height or 0))
    return size_wh if all(size_wh) else None


def parse_species(name: object) -> str:
    return "" if name is None else str(name)


@dataclass
class ImageLabels:
    """The labels that one file has for one image."""

    labels: list[Label] = field(default_factory=list)
    declared_size_wh: tuple[int, int] | None = None  # the image size according to the label file


@dataclass
class LabelFile:
    """What a reader returns for every format."""

    path: Path
    format: str
    labels_by_image: dict[str, ImageLabels] = field(default_factory=dict)  # by the image name in the file
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the reader assumed
    is_normalized: bool = False  # coordinates are fractions of the image size
    omits_empty_images: bool = False  # in this format, an image that is not listed has no animals
    lists_unannotated_images: bool = False  # the tool also lists the images that were never annotated
    is_sidecar: bool = False  # the file's stem identifies its image

    @contextmanager
    def collect_errors(self, location: str) -> Iterator[None]:
        """Append the block's parse error to `errors` and continue, so that all invalid labels are reported at once."""
        try:
            yield
        except KeyError as error:
            self.errors.append(f"{self.path}, {location}: {error.args[0]} is missing")
        except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
            self.errors.append(f"{self.path}, {location}: {error}")
