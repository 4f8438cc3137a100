"""The renderer of `report.html`: one self-contained file that opens offline.

Every `count` writes it, so the templates are `Markup.format` strings, which escape their arguments. Importing Jinja2
and compiling a template would add tens of milliseconds to a one-image `count`.
"""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from edgecount import results
from edgecount.geometry import GroundPoints
from edgecount.outputs.shareable import REVIEW_STATUS_TEXTS, select_review, select_summary
from edgecount.storage import FRAME_STATUSES, FlightDatabase, Timeline
from edgecount.utils import format_iso_utc

MAX_MAP_POINTS = 200_000  # 2.7 MB of the file
_MAX_VERTICES_PER_LAYER, _MIN_VERTICES_PER_PATH = 100_000, 8
_MAX_BAR_COUNT, _TICK_COUNT = 60, 5
_MAX_PAUSE_S = 600.0  # the chart draws a longer pause, as between two flights, with this length
_DAY_S = 86_400
_THUMBNAILS_PER_ROW = 12
_MAX_SOURCE_PATHS = 5
# The Okabe-Ito colour-blind palette, without the vermilion that marks gaps.
_SPECIES_COLOURS = ("#0072b2", "#e69f00", "#cc79a7", "#009e73", "#56b4e9", "#6b4c9a", "#8c6d31", "#000000")
_LAYER_LABELS = {
    "coverage": "Ground covered",
    "gaps": "Gaps",
    "trajectory": "Flight path",
    "unobserved_trajectory": "Flight path with no imagery",
    "boundaries": "Boundaries",
}


@dataclass(frozen=True)
class ReportContents:
    summary: Mapping[str, Any]  # with the layout of summary.json
    review: Mapping[str, Any] | None  # with the layout of review.json
    timeline: Timeline
    frame_counts: NDArray[np.int64]  # (frames, species), along `timeline`
    gallery_html: str
    map_html: Markup | None
    map_limitations: Sequence[str]


def build_report_contents(
    database: FlightDatabase, run: results.RunAggregates, summary: Mapping[str, Any], review: Mapping[str, Any] | None
) -> ReportContents:
    """Compute once what the full report and the shareable report need."""
    if review is None and database.read_decisions():
        review = {"standing": "The review's decisions are not in these totals; `edgecount report` adds them."}
    gallery_html = _render_gallery(database, run.animals) if summary["model"] else "Labels have no scores."
    return ReportContents(summary, review, run.timeline, run.count_along_timeline(), gallery_html, *_render_map(run))


def render_report(contents: ReportContents, *, is_shareable: bool) -> str:
    """Return the page's HTML. If `is_shareable`, only allow-listed contents reach the template."""
    summary = select_summary(contents.summary) if is_shareable else contents.summary
    review = select_review(contents.review) if is_shareable else contents.review
    map_html = None if is_shareable else contents.map_html  # its shapes identify a site
    timeline = contents.timeline
    if is_shareable:  # flight tracking data can locate UTC times
        unknown = np.full_like(timeline.time_s, np.nan)
        timeline = replace(timeline, time_s=unknown, lat=unknown, lon=unknown)
    has_census = summary["animals"] is not None
    title = "Census" if has_census else "Count"
    missing_map_text = "The map is omitted from this copy." if is_shareable else "No frame has a geographic position."
    script = _read_static_files("viewport.js", "map.js", "report.js") if map_html else Markup()
    limitations = _list_limitations(summary, review, contents.map_limitations)
    return _read_static_files("report.html").format(
        title=f"{title} of a simulated flight" if summary["simulated"] else title,
        style=_read_static_files("base.css", "report.css"),
        script=script,
        script_hash=_encode_base64(hashlib.sha256(script.encode()).digest()),
        totals=_render_totals(summary, review.get("species", {}) if review else {}),
        verdict=_render_verdict(summary["validation"], review),
        method="Each animal is counted once." if has_census else "An animal that two frames show is counted twice.",
        interruption="" if summary["complete"] else "The run was interrupted before its last frame.",
        review_status=review["standing"] if review else REVIEW_STATUS_TEXTS["unreviewed"],
        validation=results.format_validation(summary["model"], summary["precision"]) if summary["model"] else "",
        boundaries=_render_boundaries(summary["boundaries"]) if summary.get("boundaries") else "",
        map=map_html or missing_map_text,
        chart_quantity="Animals, at their first detection" if has_census else "Detections",
        chart=_render_chart(timeline, contents.frame_counts),
        gallery=contents.gallery_html,
        limitation_count=len(limitations),
        limitations=_render_rows("<li>{}</li>", zip(limitations)),
        run_details=_render_run_details(summary, timeline),
    )


def _render_totals(summary: Mapping[str, Any], reviewed_species: Mapping[str, Any]) -> Markup:
    totals, unit = summary["detections_by_species"], "detections"
    if summary["animals"] is not None:
        totals = summary["animals_by_species"]
        unit = "animals at the surface" if summary["surface_count"] else "animals"
    colours = dict(zip(totals, cycle(_SPECIES_COLOURS)))
    status = (summary["validation"] or {}).get("status", "validated")
    mark = Markup() if status == "validated" else Markup(" <mark>{}</mark>").format(status)
    rows = []
    for name in {**totals, **reviewed_species}:  # a reviewer can add a species
        lines = _render_rows('<p class="reviewed">{}</p>', zip(reviewed_species.get(name, {}).get("lines", ())))
        rows.append((colours.get(name, "#999"), name, totals.get(name, 0), unit, mark, lines))
    return _render_rows('<div class="total" style="border-color:{}"><h2>{}</h2><p><b>{:,}</b> {}{}</p>{}</div>', rows)


def _render_verdict(validation: Mapping[str, Any] | None, review: Mapping[str, Any] | None) -> Markup:
    if not validation:
        return Markup()
    is_corrected = bool(review and review.get("corrected"))
    parts = results.Validation(**validation).format_text(is_corrected).split("`")  # odd parts are commands
    text = Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in enumerate(parts)
    )
    return Markup('<p id="verdict" class="{}">{}.</p>').format(validation["status"], text)


def _render_boundaries(boundaries: Sequence[Mapping[str, Any]]) -> Markup:
    rows = []
    for boundary in boundaries:
        counts = ", ".join(f"{count:,} {name}" for name, count in boundary["animals_by_species"].items())
        rows.append((boundary["name"], counts, boundary["area_m2"] / 1e4, boundary["share_covered"]))
    table = Markup("<table><tr><th>Boundary</th><th>Animals</th><th>Area</th><th>Covered</th></tr>{}</table>")
    return table.format(_render_rows("<tr><td>{}</td><td>{}</td><td>{:,.2f} ha</td><td>{:.1%}</td></tr>", rows))


def _render_map(run: results.RunAggregates) -> tuple[Markup | None, list[str]]:
    """Return the map that `report.js` draws, or None if no frame has a position, and the limitations that it shows."""
    if not (projection := run.layers.projection):
        return None, []
    paths = {"coverage": run.layers.outlines, "trajectory": run.trajectory}
    limitations = []
    if run.animals and (coverage := run.coverage):
        points, species = run.animals.ground_points, run.animals.species
        input_stride, unlocated_count = 1, int(np.isnan(points).sum())
        gaps = coverage.find_gaps()
        paths["coverage"] = results.extract_rings(coverage.covered)  # the first use imports Shapely
        paths["gaps"] = results.extract_rings(gaps)
        paths["boundaries"] = coverage.boundary_rings
        paths["unobserved_trajectory"] = coverage.find_unobserved_segments(run.trajectory)
        if gaps.area:
            limitations.append(f"{gaps.area:,.0f} m² within the survey area are not covered by any frame")
    else:
        points, species, *_ = run.layers.concatenate_detections()
        input_stride, unlocated_count = run.layers.detection_stride, run.unlocated_detection_count
    if unlocated_count:
        limitations.insert(0, f"{unlocated_count:,} of the total have no position, and are not on the map")

    stride = 1 + len(points) // (MAX_MAP_POINTS + 1)
    points, species = points[::stride], species[::stride]
    colours = dict(zip(run.species_names, cycle(_SPECIES_COLOURS)))
    animals = [_encode_points(points[(species == index) & np.isfinite(points)]) for index in range(len(colours))]
    layers = {name: _encode_paths(paths.get(name, ())) for name in _LAYER_LABELS}
    visible_layers = [(name, label) for name, label in _LAYER_LABELS.items() if paths.get(name)]
    html = _read_static_files("report_map.html").format(
        species_legend=_render_rows('<span><i class="dot" style="background:{1}"></i>{0}</span>', colours.items()),
        layer_legend=_render_rows('<span><i class="{}"></i>{}</span>', visible_layers),
        origin=projection,
        subsampling=f"One point in {stride * input_stride} is drawn." if stride * input_stride > 1 else "",
        data=Markup(json.dumps({**layers, "animals": animals, "colours": list(colours.values())})),  # has no user text
    )
    return html, limitations


def _render_chart(timeline: Timeline, frame_counts: NDArray[np.int64]) -> str:
    """Bin the (frames, species) `frame_counts` by time, or else by frame."""
    if not timeline.is_examined.any():
        return "No frame was examined."
    has_time = np.isfinite(timeline.clock_s)
    rows = np.flatnonzero(has_time)
    is_timed = bool(len(rows) > 1 and np.ptp(timeline.clock_s[rows]) > 0 and has_time[timeline.is_examined].all())
    if is_timed:
        rows = rows[np.argsort(timeline.clock_s[rows], kind="stable")]
        positions = np.r_[0, np.minimum(np.diff(timeline.clock_s[rows]), _MAX_PAUSE_S).cumsum()]
    else:
        rows = np.arange(len(timeline.frame_indices))
        positions = rows.astype(np.float64)
    steps = np.diff(np.unique(positions[timeline.is_examined[rows]]))
    step = float(np.median(steps)) if is_timed and len(steps) else 1.0
    # A whole number of steps in each bar, so that a uniform density gives equal bars.
    bar_width = step * max(np.ceil((positions[-1] / step + 1) / _MAX_BAR_COUNT), 2 if is_timed else 1)
    bar_indices = ((positions + step / 2) // bar_width).astype(np.intp)
    counts = np.zeros((bar_indices[-1] + 1, frame_counts.shape[1]), np.int64)
    np.add.at(counts, bar_indices, frame_counts[rows])
    is_examined = np.bincount(bar_indices, timeline.is_examined[rows]) > 0
    has_lost_frames = np.bincount(bar_indices, timeline.is_lost[rows]) > 0
    times_s = timeline.time_s[rows]
    is_utc = bool(np.isfinite(times_s).all())

    def format_position(position: float) -> str:
        if not is_timed:
            return f"{timeline.frame_indices[min(int(position + 0.5), len(positions) - 1)]:,.0f}"
        if is_utc:
            timestamp = format_iso_utc(float(np.interp(position, positions, times_s)))
            return timestamp[:16].replace("T", " ") if abs(times_s[-1] - times_s[0]) > _DAY_S else timestamp[11:19]
        return "{}:{:02}".format(*divmod(max(round(position), 0), 60))

    max_count = max(int(counts.sum(axis=1).max()), 1)
    bars = []
    for index, bar_counts in enumerate(counts):
        # A bar with no examined frame is hatched, since its count is unknown and not zero.
        classes = f"bar{'' if is_examined[index] else ' unexamined'}{' lost' if has_lost_frames[index] else ''}"
        total = f"{bar_counts.sum():,}" if is_examined[index] else "no frame was examined"
        heights = [(count / max_count, colour) for count, colour in zip(bar_counts, cycle(_SPECIES_COLOURS)) if count]
        segments = _render_rows('<i style="height:{:.2%};background:{}"></i>', heights)
        bars.append((classes, format_position(index * bar_width - step / 2), total, segments))
    tick_count = _TICK_COUNT if len(bars) > 2 * _TICK_COUNT else min(len(bars), 2)
    clock = "in UTC" if is_utc else "in minutes and seconds from the start"
    frames = f"{bar_width:.0f} frames" if bar_width > 1 else "one frame"
    return _read_static_files("report_chart.html").format(
        max_count=max_count,
        bars=_render_rows('<div class="{}" title="From {}: {}">{}</div>', bars),
        ticks=_render_rows("<span>{}</span>", zip(map(format_position, np.linspace(0, positions[-1], tick_count)))),
        bar_width=f"{bar_width:.3g} s, and times are {clock}" if is_timed else f"{frames}, by frame index",
    )


def _render_gallery(database: FlightDatabase, animals: results.AnimalTable | None) -> str:
    """Render the thumbnails with the highest and the lowest scores; with `animals`, of counted animals, each once."""
    detection_ids, track_ids = database.read_thumbnail_ranking().T
    if animals:
        animal_indices, best_ranks = np.unique(animals.find_indices(track_ids), return_index=True)
        detection_ids = detection_ids[np.sort(best_ranks[animal_indices >= 0])]
    upper_half, lower_half = np.array_split(detection_ids, 2)
    template = (
        '<figure><div><img alt="" src="data:image/jpeg;base64,{}"></div>'
        "<figcaption><b>{:.2f}</b> {}<br>frame {}</figcaption></figure>"
    )
    sections = []
    for title, ranked_ids in (("Highest scores", upper_half), ("Lowest scores", lower_half[::-1])):
        thumbnails = map(database.read_scored_thumbnail, ranked_ids[:_THUMBNAILS_PER_ROW].tolist())
        if figures := _render_rows(template, [(_encode_base64(jpeg), *caption) for jpeg, *caption in thumbnails]):
            sections.append((title, figures))
    return _render_rows('<h3>{}</h3><div class="gallery">{}</div>', sections) or "No thumbnail was stored."


def _list_limitations(
    summary: Mapping[str, Any], review: Mapping[str, Any] | None, map_limitations: Sequence[str]
) -> list[str]:
    texts = list(summary["warnings"])
    if failed_count := summary["frames"]["failed"]:
        texts.append(f"{failed_count:,} frames could not be read, so nothing in them is counted")
    if unregistered_count := summary["frames_by_census"]["alone"]:
        texts.append(f"{unregistered_count:,} frames are unregistered, and are georeferenced from telemetry only")
    texts += map_limitations
    if summary["model"] and not (review and review.get("corrected")):
        texts.append("False negatives and false positives are not measured; review a random sample to measure them")
    return texts or ["None recorded"]


def _render_run_details(summary: Mapping[str, Any], timeline: Timeline) -> Markup:
    model, frames = summary["model"], summary["frames"]
    times_s = timeline.time_s[np.isfinite(timeline.time_s)]
    statuses = ", ".join(f"{frames[status]:,} {status}" for status in FRAME_STATUSES)
    details = {
        "Time, UTC": len(times_s) and f"{format_iso_utc(times_s.min())[:19]} to {format_iso_utc(times_s.max())[:19]}",
        "Frames": f"{statuses}; {frames['tagged']:,} with a position",
        "Ground covered": summary["area_seen_m2"] and f"{summary['area_seen_m2'] / 1e4:,.2f} ha",
        "Detections": f"{summary['detections']:,}",
        "Source": ", ".join(map(str, summary.get("settings", {}).get("paths", ())[:_MAX_SOURCE_PATHS])),
        "Model": model and f"{model.get('name', 'Name omitted')} (SHA-256 {model['sha256'][:12]})",
        "Training data": model and model.get("credit"),
        "Software": f"edgecount {summary['version']} {summary['command']}",
    }
    return _render_rows("<tr><th>{}</th><td>{}</td></tr>", [(name, text) for name, text in details.items() if text])


def _render_rows(template: str, rows: Iterable[Iterable[Any]]) -> Markup:
    """Format `template` with the escaped values of each row, and concatenate the results."""
    return Markup().join(Markup(template).format(*values) for values in rows)


def _read_static_files(*names: str) -> Markup:
    return Markup("".join((Path(__file__).parents[1] / "static" / name).read_text("utf-8") for name in names))


def _encode_paths(paths: Sequence[GroundPoints]) -> dict[str, Any]:
    stride = 1 + sum(map(len, paths)) // _MAX_VERTICES_PER_LAYER
    paths = [np.r_[path[: -1 : max(1, min(stride, len(path) // _MIN_VERTICES_PER_PATH))], path[-1]] for path in paths]
    return {"lengths": list(map(len, paths)), "xy": _encode_points(np.concatenate([np.empty(0, complex), *paths]))}


def _encode_points(points: GroundPoints) -> str:
    """Return base64 float32 pairs of x and y, with y pointing down as on a screen."""
    return _encode_base64(points.conj().astype("<c8").tobytes())


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
