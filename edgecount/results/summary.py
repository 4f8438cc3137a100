"""A run's totals, and the diagnostics that limit them, as data and as the `warnings` of `summary.json`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import isfinite
from statistics import median_low
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from edgecount.results.aggregates import RunAggregates
from edgecount.results.validation import SIZE_TOLERANCE, Validation, assess_validation
from edgecount.storage import FRAME_STATUSES, FlightDatabase

# These texts are output values, and must not change.
_UNKNOWN_SCALE = (
    "The scale is unknown in {frame_count:,} of the frames, and could not be estimated from the images, "
    "so animals are taken to be "
)
_UNTESTED_SCALE = "{frame_count:,} frames are at an untested scale: the model was tested on animals of "
_TEMPLATES = {
    "note": "{text}",
    "incomplete": "The run was stopped before its end, so frames are missing",
    "dropped_frames": "{frame_count:,} frames were dropped, since the counting had fallen behind",
    "unlocated_frames": "{frame_count:,} frames have no time, or lie outside the log or in a gap, so have no position",
    "unlocated_boundaries": "Nothing is placed on the map, so the boundaries have no totals",
    "unknown_scale": _UNKNOWN_SCALE + "{animal_px:.3g} px, as in training; if they are not, give --animal-px",
    "unknown_scale_and_training_size": _UNKNOWN_SCALE + "as large as in training",
    "estimated_scale": "The scale of {frame_count:,} frames is estimated from the images",
    "untested_scale": _UNTESTED_SCALE + "{tested_px[0]:.3g} to {tested_px[1]:.3g} px",
    "untested_model": _UNTESTED_SCALE + "no size",
    "unused_animal_m": "--animal-m has no effect in {frame_count:,} frames, which have no GSD; give --gsd-cm",
}
_EVENT_EFFECTS = {
    "camera lost": "the ground flown over meanwhile was not seen",
    "camera blank": "those frames failed, and are not counted as empty",
    "ground uncovered": "one frame did not reach the next",
    "link lost": "frames from then have no position of their own",
    "GPS lost": "frames from then have no position of their own",
    "disk filling": "pictures and frames were not saved, but counts were",
    "disk full": "nothing could be stored, so the frames of that time were dropped",
    "restart": "edgecount had stopped, and went on from its census",
    "autopilot reboot": "its clock was followed afresh",
    "clock step": "`time_utc` may jump there, but poses and the census do not depend on it",
    "resolution changed": "check that --hfov holds for both",
    "paused": "it was disarmed or below --min-height, so nothing was counted",
    "photo untimed": "neither a trigger nor its own clock places it; `replay` the photos with the log",
    "photo timing ambiguous": (
        "neither the triggers nor a turn in the photos fixes their times, so positions may be shifted along the track"
    ),
    "photo timing revised": "the photos before it were given wrong times; `replay` the photos with the log",
    "photo of another sensor": "the main sensor's photo of the same moment is counted instead",
    "photo from before": "it was in the watched folder over a minute before the start, and is not counted",
    "photo half written": "it was still arriving at the end, and is not counted",
    "system time": "no autopilot told the time, so `time_utc` is this computer's",
}


@dataclass(frozen=True)
class Diagnostic:
    """One condition that limits a total.

    Attributes:
        code: Identifies the condition, such as `dropped_frames`. A `note` is free text that was stored with the run.
        values: Its parameters, such as `frame_count`.
    """

    code: str
    values: Mapping[str, Any] = field(default_factory=dict)


class Summary(BaseModel):
    """The result of `count`, `replay` and `run`. Each attribute except `diagnostics` is a key of `summary.json`.

    Attributes:
        command: The command that made the run.
        version: The edgecount release that made the run.
        complete: False if the run was interrupted before its last frame.
        simulated: Whether the imagery is simulated.
        animals: The number of distinct animals; None without a census, as after `count`.
        animals_by_species: The same, by species name.
        surface_count: Whether the run is marine, so that submerged animals are not counted.
        area_seen_m2: The area of the union of the census's footprints; None without geographic positions.
        boundaries: The `name`, `animals`, `animals_by_species`, `area_m2` and `share_covered` of each boundary.
        detections: The sum over all frames, in which an animal that two frames show is counted twice.
        detections_by_species: The same, by species name.
        validation: Whether the model's validation applies to this run's imagery and scale; None with no model.
        frames: The number of frames that were `used`, `skipped`, `dropped` or `failed`, and `tagged` with a position.
        frames_by_scale: The number whose scale is `tested`, `untested`, `estimated` or `unknown`.
        estimated_animal_px: The `min`, `median` and `max` animal size in the frames whose scale was estimated.
        frames_by_census: The number that were `registered`, `owned` (overlap assigned by distance) or `alone`.
        events: The `count` and the total `seconds` of each kind of flight event.
        diagnostics: The conditions that limit the totals, each with a `code` and `values`.
        warnings: The same conditions as text.
        backend: The inference backend; None if labels were replayed.
        precision: The numeric precision of inference; None if labels were replayed.
        seconds: The duration of the run; None if it is incomplete.
        model: The model's name, hash and metadata; None if labels were replayed.
        settings: The run's options.
    """

    command: str
    version: str
    complete: bool
    simulated: bool
    animals: int | None = None
    animals_by_species: dict[str, int] | None = None
    surface_count: bool
    area_seen_m2: float | None = None
    boundaries: list[dict[str, Any]] = []
    detections: int
    detections_by_species: dict[str, int]
    validation: Validation | None = None
    frames: dict[str, int]
    frames_by_scale: dict[str, int]
    estimated_animal_px: dict[str, float] | None = None
    frames_by_census: dict[str, int]
    events: dict[str, dict[str, float]] = {}
    diagnostics: list[Diagnostic] = Field(default=[], exclude=True)
    warnings: list[str] = []
    backend: str | None
    precision: str | None
    seconds: float | None
    model: dict[str, Any] | None
    settings: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        """Return the contents of `summary.json`."""
        return self.model_dump()


def build_summary(database: FlightDatabase, run: RunAggregates) -> Summary:
    """Return the summary of `run`, to which every frame of `database` must have been added."""
    metadata, species_names = run.metadata, run.species_names
    by_status = database.count_frames_by_status()
    by_scale = database.count_frames_by_status("scale")
    by_census = database.count_frames_by_status("census")
    summary = Summary(
        command=metadata.command,
        version=metadata.version,
        complete=metadata.is_complete,
        simulated=metadata.is_simulated,
        surface_count=bool(metadata.settings.get("marine")),
        detections=int(run.detection_counts.sum()),
        detections_by_species=dict(zip(species_names, run.detection_counts.sum(axis=0).tolist(), strict=True)),
        validation=assess_validation(metadata.model, database.iter_frame_rows("used")),
        frames={key: by_status[key] for key in FRAME_STATUSES} | {"tagged": int(np.isfinite(run.timeline.lat).sum())},
        frames_by_scale={key: by_scale[key] for key in ("tested", "untested", "estimated", "unknown")},
        frames_by_census={key: by_census[key] for key in ("registered", "owned", "alone")},
        events={kind: dict(totals) for kind, totals in metadata.event_totals.items()},
        backend=metadata.backend,
        precision=metadata.precision,
        seconds=metadata.duration_s,
        model=dict(metadata.model) if metadata.model else None,
        settings=dict(metadata.settings),
    )
    if sizes_px := database.read_estimated_sizes_px():
        summary.estimated_animal_px = {"min": min(sizes_px), "median": median_low(sizes_px), "max": max(sizes_px)}
    if animals := run.animals:
        counts = np.bincount(animals.species, minlength=len(species_names)).tolist()
        summary.animals = len(animals.species)
        summary.animals_by_species = dict(zip(species_names, counts, strict=True))
        if coverage := run.coverage:
            summary.area_seen_m2 = round(coverage.covered.area, 1)
            summary.boundaries = coverage.summarize_boundaries(animals.ground_points, animals.species, species_names)
    summary.diagnostics = list(_iter_diagnostics(summary, run))
    summary.warnings = list(map(_format_diagnostic, summary.diagnostics))
    return summary


def format_event(kind: str, totals: Mapping[str, float], effect: str) -> str:
    """Return a warning with the `count` and the `seconds` in `totals` of one event kind, and its `effect`."""
    frequency = "once" if totals["count"] == 1 else f"{totals['count']:,.0f} times"
    duration = f", for {totals['seconds']:,.1f} s" if totals["seconds"] else ""
    return f"{kind[0].upper()}{kind[1:]}, {frequency}{duration}: {effect}"


def format_validation(model: Mapping[str, Any], precision: str | None) -> str:
    """Return a sentence with the validation F1 of `model` at the `precision` that it ran in.

    The count errors in the same metadata are never shown: the model's threshold may have been fitted to them.
    """
    scores = {
        name: metrics["f1"]
        for name, metrics in model.get("validation", {}).items()
        if metrics.get("f1") is not None and isfinite(metrics["f1"])
    }
    if precision in scores:
        return f"The model's validation F1 is {scores[precision]:.3f}, on its own validation images, not on these."
    if precision and "fp32" in scores:
        return f"The model has no validation F1 in {precision.upper()}; in FP32 it is {scores['fp32']:.3f}."
    return "The model has no validation F1."


def _iter_diagnostics(summary: Summary, run: RunAggregates) -> Iterator[Diagnostic]:
    for text in (*run.metadata.census_notes, *run.metadata.notes):
        yield Diagnostic("note", {"text": text})
    if not summary.complete:
        yield Diagnostic("incomplete")
    for kind, totals in run.metadata.event_totals.items():
        yield Diagnostic("event", {"kind": kind, **totals})
    if frame_count := summary.frames["dropped"]:
        yield Diagnostic("dropped_frames", {"frame_count": frame_count})
    unlocated_count = len(run.timeline.frame_indices) - summary.frames["tagged"]
    if summary.command != "count" and summary.frames["tagged"] and unlocated_count:
        yield Diagnostic("unlocated_frames", {"frame_count": unlocated_count})
    if run.metadata.boundaries and not run.coverage:
        yield Diagnostic("unlocated_boundaries")

    model = summary.model or {}
    animal_px, tested_px = model.get("animal_px"), model.get("tested_px")
    if frame_count := summary.frames_by_scale["unknown"]:
        code = "unknown_scale" if animal_px else "unknown_scale_and_training_size"
        yield Diagnostic(code, {"frame_count": frame_count, "animal_px": animal_px})
    if frame_count := summary.frames_by_scale["estimated"]:
        sizes_px = summary.estimated_animal_px
        range_px = (sizes_px["min"], sizes_px["max"]) if sizes_px else None
        yield Diagnostic("estimated_scale", {"frame_count": frame_count, "range_px": range_px, "tested_px": tested_px})
    if frame_count := summary.frames_by_scale["untested"]:
        code = "untested_scale" if tested_px else "untested_model"
        yield Diagnostic(code, {"frame_count": frame_count, "tested_px": tested_px})
    frame_count = summary.frames_by_scale["unknown"] + summary.frames_by_scale["estimated"]
    if frame_count and summary.settings.get("animal_m"):
        yield Diagnostic("unused_animal_m", {"frame_count": frame_count})
    if summary.validation and summary.validation.status != "validated":
        yield Diagnostic(summary.validation.status, summary.validation.model_dump())


def _format_diagnostic(diagnostic: Diagnostic) -> str:
    values = diagnostic.values
    if diagnostic.code == "event":
        return format_event(values["kind"], values, _EVENT_EFFECTS[values["kind"]])
    if diagnostic.code in ("unvalidated", "unchecked"):
        return Validation(**values).format_text()
    text = _TEMPLATES[diagnostic.code].format_map(values)
    if diagnostic.code == "estimated_scale" and values["range_px"]:
        min_px, max_px = values["range_px"]
        size = f"{min_px:.3g}" if min_px == max_px else f"{min_px:.3g} to {max_px:.3g}"
        text += f": animals are about {size} px"
        if (tested_px := values["tested_px"]) and min_px < SIZE_TOLERANCE * tested_px[0]:
            text += f". The model was tested only down to {tested_px[0]:.3g} px, and may miss smaller ones"
    return text
