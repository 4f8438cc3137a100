"""The text that each command prints."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import edgecount
    from edgecount_training import DistilResult, EvaluationResult

# The validation metrics of fewer images or animals say little about other images.
_MIN_VALIDATION_IMAGES, _MIN_VALIDATION_ANIMALS = 10, 100


def format_summary(summary: edgecount.Summary) -> list[str]:
    lines = [f"{name}: {count:,} detections" for name, count in summary.detections_by_species.items()]
    if summary.animals_by_species:
        noun = "animals at the surface" if summary.surface_count else "animals"
        lines = [
            f"{name}: {count:,} {noun}, from {summary.detections_by_species[name]:,} detections"
            for name, count in summary.animals_by_species.items()
        ]
    if summary.validation and summary.validation.status != "validated":
        lines = [f"{line} ({summary.validation.status})" for line in lines]
    lines += [f"  Note: {warning}" for warning in summary.warnings]
    for boundary in summary.boundaries:
        lines.append(f"{boundary['name']}: {boundary['animals']:,} animals, {boundary['share_covered']:.1%} covered")
    if summary.area_seen_m2:
        lines.append(f"Ground covered: {summary.area_seen_m2 / 1e4:,.2f} ha")
    frames = summary.frames
    unused = "".join(f", {frames[status]:,} {status}" for status in ("skipped", "dropped", "failed") if frames[status])
    lines.append(f"Frames: {frames['used']:,} used{unused}, {frames['tagged']:,} with a position")
    if summary.precision:
        lines.append(f"Backend: {summary.backend} {summary.precision.upper()}, {summary.seconds or 0:.1f} s")
    return lines


def format_demo(result: edgecount.DemoResult) -> list[str]:
    relative_error = (result.summary.animals or 0) / result.truth - 1
    return [
        "A simulated flight over generated ground: three lines of overlapping photos, with GPS drift",
        *format_summary(result.summary),
        f"Census {result.summary.animals:,}, truth {result.truth:,} ({relative_error:+.2%})",
        f"Results: {result.out}, with map.png and annotated frames in overlays/",
    ]


def format_bench(result: edgecount.BenchResult) -> list[str]:
    lines = [
        f"{result.machine}; model {result.model}; {result.images}",
        f"{'File to rows on disk':24}{'frames/s':>10}{'ms/frame':>12}{'Mpx/s':>8}{'detections':>12}",
    ]
    for timing in result.timings:
        rates = f"{timing.frames_per_s:10.2f}{1000 / timing.frames_per_s:12.1f}{timing.megapixels_per_s:8.0f}"
        lines.append(f"{timing.name:24}{rates}" + ("" if timing.detections is None else f"{timing.detections:12,}"))
    return lines


def format_telemetry(statistics: Mapping[str, Any]) -> list[str]:
    from edgecount.telemetry import MAX_TELEMETRY_GAP_S

    period = f"from {statistics['start_utc']} to {statistics['end_utc']}" if statistics["start_utc"] else "with no UTC"
    max_height_m = statistics["max_relative_alt_m"]
    longest_gap = f", the longest {statistics['longest_gap_s']:,.0f} s" if statistics["gaps"] else ""
    other_keys = ("attitudes", "gimbal_angles", "ranges", "terrain_heights", "triggers")
    return [
        f"{statistics['fixes']:,} fixes over {statistics['duration_s']:,.0f} s, {period}; "
        f"the time is {statistics['clock']}",
        f"First fix {statistics['lat']:.6f}, {statistics['lon']:.6f}; "
        f"the trajectory spans {statistics['north_m']:,.0f} m north by {statistics['east_m']:,.0f} m east",
        f"Height above take-off: {'unknown' if max_height_m is None else f'up to {max_height_m:.1f} m'}",
        f"Gaps over {MAX_TELEMETRY_GAP_S:g} s: {statistics['gaps']:,}{longest_gap}",
        "Also: " + ", ".join(f"{statistics[key]:,} {key.replace('_', ' ')}" for key in other_keys),
        *(f"Note: {note}" for note in statistics.get("notes", ())),
    ]


def format_simulation(flight: edgecount.SimulatedFlight) -> list[str]:
    arguments = [flight.frames, "--telemetry", flight.telemetry, "--hfov", f"{flight.hfov:g}"]
    if flight.frames.is_file():
        arguments += ["--start", flight.start]
    arguments += ["--labels", flight.labels, "--out", flight.labels.parent / "census"]
    return [
        f"A simulated flight of {flight.frame_count:,} frames over {flight.animals:,} animals. To replay it:",
        f"edgecount replay {shlex.join(map(str, arguments))}",
    ]


def format_review(metrics: edgecount.ReviewMetrics) -> list[str]:
    lines = []
    for name, species_metrics in metrics.species.items():
        lines.append(f"{name}: {species_metrics.model_count:,} before review")
        lines += [f"  {line}" for line in species_metrics.format_lines(metrics.status)]
    return [*lines, metrics.status_text]


def format_report(result: edgecount.ReportResult) -> list[str]:
    review_lines = format_review(result.review) if result.review else []
    return [*format_summary(result.summary), *review_lines, f"Report: {result.page}"]


def format_population(result: edgecount.PopulationResult) -> list[str]:
    statuses = set(result.review.values())
    if len(statuses) > 1:
        statuses = {"corrected" if statuses == {"corrected", "fully reviewed"} else "partly reviewed"}
    # A review that corrects a flight's total has measured the model on that flight.
    uncorrected = [name for name, status in result.review.items() if status in ("unreviewed", "partly reviewed")]
    verdicts = {result.validation.get(name) for name in uncorrected}
    labels = [*statuses, *[verdict for verdict in ("unvalidated", "unchecked") if verdict in verdicts][:1]]
    status = f" ({', '.join(labels)})" if labels else ""
    is_stratified = len({estimate.stratum for estimate in result.estimates}) > 1
    lines = []
    for estimate in result.estimates:
        name = f"{estimate.species}, {estimate.stratum}" if is_stratified else estimate.species
        standard_error = estimate.standard_error
        error = "no standard error" if standard_error is None else f"standard error {standard_error:,.1f}"
        interval = "95% interval {:,.0f} to {:,.0f}".format(*estimate.interval) if estimate.interval else "no interval"
        noun = "transects" if estimate.transects > 1 else "transect"
        lines += [
            f"{name}: {estimate.total:,.1f}{status}, {error}, {interval}",
            f"  {estimate.density_km2:#,.7g} per km² over {estimate.area_km2:,.6g} km², from {estimate.count:,.0f} "
            f"on {estimate.transects} {noun} of {estimate.sampled_km2:,.4g} km² in total",
        ]
    bearings_deg = {round(transect.measures["bearing_deg"]) % 180 for transect in result.transects if transect.measures}
    if bearings_deg:
        lines.append(f"The transects' bearing: {', '.join(f'{bearing}°' for bearing in sorted(bearings_deg))}")
    if result.left_out:
        lines.append("Excluded: " + "; ".join(f"{count:,} {reason}" for reason, count in result.left_out.items()))
    return [*lines, *(f"Note: {note}" for note in result.notes)]


def format_evaluation(result: EvaluationResult) -> list[str]:
    metrics = result.metrics
    total = f"error {_format_metric(metrics['total_error'], '+.2%')}, "
    total += f"accuracy {_format_metric(metrics['counting_accuracy'], '.2%')}"
    if result.is_fitted:
        total = "not a test, because the thresholds were fitted on these images; evaluate on other images"
    lines = [
        f"{metrics['images']:,} images, {metrics['labelled']:,} labelled, {metrics['detected']:,} detected "
        f"({result.backend})",
        f"Points within {metrics['radius_px']:g} px: precision {_format_metric(metrics['precision'])}, "
        f"recall {_format_metric(metrics['recall'])}, F1 {_format_metric(metrics['f1'])}",
        f"Counts per image: MAE {metrics['mae']:.2f}, RMSE {metrics['rmse']:.2f}",
        f"Total: {total}",
    ]
    if result.held_out:
        lines.append(f"Cross-validated on these images: {format_validation_metrics(result.held_out)}")
    if "map" in metrics:
        lines.append(f"Boxes: mAP.5 {_format_metric(metrics['map50'])}, mAP {_format_metric(metrics['map'])}")
    for width_range, subset in result.by_width.items():
        if count := subset["labelled"]:
            lines.append(f"  {width_range} px wide: recall {_format_metric(subset['recall'])} of {count:,}")
    if len(result.by_species) > 1:
        for name, subset in result.by_species.items():
            lines.append(f"{name}: {_format_subset_metrics(subset, not result.is_fitted)}")
    for size_px, subset in result.by_blur.items():
        lines.append(f"Blurred by {size_px} px: {_format_subset_metrics(subset)}")
    return [*lines, "Scale: " + ", ".join(f"{count:,} images {key}" for key, count in result.frames_by_scale.items())]


def format_adaptation(result: edgecount.AdaptResult) -> list[str]:
    report = result.validation
    metrics = report.metrics
    folds = f"{metrics['folds']} folds of {'strips' if report.is_spatial else 'images'}"
    scope = "labels" if report.is_exhaustive else "confirmed animals, without the missed ones"
    lines = [f"Cross-validation in {folds}, on {metrics['labelled']:,} {scope}: {_format_f1(metrics)}"]
    for name, values in report.by_species.items():
        if values["total_error"] is not None:
            rates = ", ".join(f"{key} {_format_metric(values[key], '.2f')}" for key in ("precision", "recall"))
            line = f"  {name}: {rates}, count error {abs(values['total_error']):.0%} per fold"
            interval = f", 90% interval ±{values['total_margin']:.0%} on the labelled ground"
            lines.append(line + interval if report.is_exhaustive else line)
    lines.append("On other ground or in other light, the error can be many times larger. Measure it with `review`.")
    if result.info.is_general:
        lines.append("The model failed its cross-validation, so runs will report their totals as unvalidated.")
    if result.needs_more_labels:
        lines.append(f"More labels are needed: {'; '.join(report.deficiencies)}.")
        if report.worst_images:
            lines.append("Check the labels of these images, and label more that are like them:")
        for image in report.worst_images:
            lines.append(f"  {image.name}: {image.missed} of {image.labelled} missed, {image.false_positives} false")
        if result.uncertain_images:
            lines += ["Label these images next:", *(f"  {name}" for name in result.uncertain_images)]
    return [*lines, f"Wrote {result.model}"]


def format_distillation(result: DistilResult) -> list[str]:
    lines = [f"Small model, against the adapted model on held-out photos: {_format_subset_metrics(result.agreement)}"]
    if metrics := result.info.validation.get("fp32"):
        lines.append(f"Small model, against the labels: {_format_subset_metrics(metrics)}")
    return [*lines, f"Wrote {result.model}"]


def format_validation_metrics(metrics: Mapping[str, Any]) -> str:
    if "folds" not in metrics:  # stored by a release that evaluated on the images that it fitted on
        return f"{_format_f1(metrics)}, on the images that the thresholds were fitted on"
    text = _format_subset_metrics(metrics)
    if metrics["folds"] == 2:
        text += " in the worse of two held-out folds"
    if (metrics["images"] or 0) < _MIN_VALIDATION_IMAGES or (metrics["labelled"] or 0) < _MIN_VALIDATION_ANIMALS:
        sizes = f"images: {metrics['images']:,.0f}, animals: {metrics['labelled']:,.0f}"
        text += f". The validation split ({sizes}) is too small to predict the error on other images"
    return text


def _format_subset_metrics(metrics: Mapping[str, Any], should_show_total: bool = True) -> str:
    text = f"{_format_f1(metrics)}, MAE {_format_metric(metrics['mae'], '.2f')}"
    return f"{text}, total {_format_metric(metrics['total_error'], '+.1%')}" if should_show_total else text


def _format_f1(metrics: Mapping[str, Any]) -> str:
    return f"F1 {_format_metric(metrics['f1'])} at {_format_metric(metrics['radius_px'], 'g')} px"


def _format_metric(value: float | None, format_spec: str = ".3f") -> str:
    return "undefined" if value is None else format(value, format_spec)
