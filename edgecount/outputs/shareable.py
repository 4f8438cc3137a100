"""The allow-list of `report-no-coordinates.html`.

The report is rendered from the results of these functions alone. They copy numbers and species names, and generate
all other text from fixed phrases, so a field or a warning that is added elsewhere stays out until it is listed here.
"""

from collections.abc import Mapping
from typing import Any

from edgecount.results import format_event
from edgecount.storage import FRAME_STATUSES

_RUN_FIELDS = ("command", "version", "complete", "simulated", "surface_count", "precision")
_TOTAL_FIELDS = ("animals", "animals_by_species", "detections", "detections_by_species", "area_seen_m2")
_SUMMARY_FIELDS = (*_RUN_FIELDS, *_TOTAL_FIELDS, "validation", "frames", "frames_by_census")
_EVENT_EFFECTS = {
    "camera lost": "the ground overflown during the outage was not imaged",
    "camera blank": "those frames are not counted as empty",
    "ground uncovered": "consecutive frames did not overlap",
    "link lost": "some frames have no recorded position",
    "GPS lost": "some frames have no recorded position",
    "disk full": "frames were dropped",
    "restart": "nothing was counted while edgecount was stopped",
    "resolution changed": "the field of view may have changed too",
    "paused": "nothing was counted during the pause",
    "photo untimed": "the photo has no position",
    "photo timing ambiguous": "positions may be shifted along the track",
    "photo timing revised": "earlier photos have incorrect timestamps",
    "photo from before": "the photo is not counted",
    "photo half written": "the photo is not counted",
}
REVIEW_STATUS_TEXTS = {
    "unreviewed": "Not reviewed: nobody has checked these totals by eye.",
    "partly reviewed": "Partly reviewed: the random sample is too small for a corrected total.",
    "corrected": "Corrected from a random sample that was checked by eye.",
    "fully reviewed": "Every picture and frame has been checked.",
}


def select_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the allow-listed part of `summary`, with warnings that are generated from its counts."""
    if model := summary["model"]:
        validation = {name: {"f1": metrics.get("f1")} for name, metrics in model.get("validation", {}).items()}
        model = {"sha256": model["sha256"], "validation": validation}
    return {**{name: summary[name] for name in _SUMMARY_FIELDS}, "model": model, "warnings": _list_warnings(summary)}


def select_review(review: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return the allow-listed part of `review`, which has the layout of `review.json`."""
    if not review:
        return None
    status = review.get("state", "")
    return {
        "corrected": bool(review.get("corrected")),
        "standing": REVIEW_STATUS_TEXTS.get(status, "The review's decisions are not in these totals."),
        "species": {
            name: {"lines": _format_species_review(metrics, status)}
            for name, metrics in review.get("species", {}).items()
        },
    }


def _list_warnings(summary: Mapping[str, Any]) -> list[str]:
    frames, by_scale, by_census = summary["frames"], summary["frames_by_scale"], summary["frames_by_census"]
    has_census = summary["animals"] is not None
    frame_count = sum(frames[status] for status in FRAME_STATUSES)
    counted_limits = {
        "The run was interrupted, so frames are missing": not summary["complete"],
        "This is a surface count: it excludes animals that stayed under water": summary["surface_count"],
        "The frames could not be registered into a census": summary["command"] != "count" and not has_census,
        "{:,} frames were dropped, so nothing in them is counted": frames["dropped"],
        "{:,} frames have no recorded position": has_census and frame_count - frames["tagged"],
        "{:,} examined frames are not in the census": has_census and frames["used"] - sum(by_census.values()),
        "In {:,} frames, overlap is counted only in the nearest frame, which is less accurate": by_census["owned"],
        "The scale is unknown in {:,} frames": by_scale.get("unknown"),
        "The scale of {:,} frames is estimated from the images": by_scale.get("estimated"),
        "{:,} frames are at a scale that the model was not tested on": by_scale.get("untested"),
    }
    warnings = [template.format(count) for template, count in counted_limits.items() if count]
    events = summary["events"]
    warnings += [format_event(kind, events[kind], effect) for kind, effect in _EVENT_EFFECTS.items() if kind in events]
    if warning_count := len(summary["warnings"]):
        warnings.append(
            f"This copy omits the text of the run's warnings ({warning_count:,}), which can name the site and may "
            "state further limits. The full report has them"
        )
    return warnings


def _format_species_review(metrics: Mapping[str, Any], status: str) -> list[str]:
    lines = []
    if status == "fully reviewed":
        lines.append(f"Checked: {metrics['checked']:,}")
    elif total := metrics["corrected"]:
        lines.append("Corrected: {:,.0f} (95% interval {:,.0f} to {:,.0f})".format(total["value"], *total["interval"]))
    elif metrics["checked"] != metrics["model"]:
        lines.append(f"With the decisions so far: {metrics['checked']:,}")
    for name in ("precision", "recall"):
        if metric := metrics[name]:
            low, high = metric["interval"]
            interval = f" ({low:.1%} to {high:.1%})" if low < high else ""
            lines.append(f"{name.capitalize()} {metric['value']:.1%}{interval}")
    return lines
