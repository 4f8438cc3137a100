"""Matplotlib images of a census and of a trajectory."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from edgecount.geometry import LocalProjection, complex_to_xy
from edgecount.telemetry import MAX_TELEMETRY_GAP_S, Trajectory

if TYPE_CHECKING:
    from edgecount.results import RunAggregates

_MAX_FOOTPRINTS = 600


def plot_census(path: Path, run: RunAggregates) -> None:
    assert run.animals and run.coverage and run.layers.projection
    figure = Figure((10, 9), dpi=130, layout="constrained")
    axes = _configure_map_axes(figure.add_subplot(), run.layers.projection)
    outlines = run.layers.outlines
    footprints_xy = [complex_to_xy(outline) for outline in outlines[:: 1 + len(outlines) // _MAX_FOOTPRINTS]]
    axes.add_collection(PolyCollection(footprints_xy, facecolors="#4477aa08", edgecolors="#4477aa80", linewidths=0.5))
    for ring in run.coverage.boundary_rings:
        axes.plot(ring.real, ring.imag, color="black", linewidth=1)
    all_points = run.animals.ground_points
    marker_size = float(np.clip(150 / np.sqrt(len(all_points) + 1), 0.6, 14))
    for index, name in enumerate(run.species_names):
        points = all_points[run.animals.species == index]
        label = f" {name}: {len(points):,}".replace("$", r"\$")  # Matplotlib hides a label that starts with "_"
        axes.scatter(points.real, points.imag, s=marker_size, linewidths=0, color=f"C{(index + 3) % 10}", label=label)
    axes.autoscale_view()
    axes.legend(markerscale=(30 / marker_size) ** 0.5)
    axes.set_title("The frames' footprints, and each animal once")
    figure.savefig(path)


def plot_trajectory(path: Path, trajectory: Trajectory) -> None:
    """Save an image of the ground track and the height profile. The lines break where the log has a gap."""
    figure = Figure((12, 5.5), dpi=110, layout="constrained")
    map_axes, profile_axes = figure.subplots(1, 2)
    projection = LocalProjection(*trajectory.fixes[0, 1:3])
    gap_indices = np.flatnonzero(np.diff(trajectory.fixes[:, 0]) > MAX_TELEMETRY_GAP_S) + 1
    points = np.insert(projection.lat_lon_to_ground(*trajectory.fixes[:, 1:3].T), gap_indices, complex(np.nan, np.nan))
    _configure_map_axes(map_axes, projection).plot(points.real, points.imag, linewidth=1)
    map_axes.plot(0, 0, "o", label="First fix")
    map_axes.legend()
    for rows, column, label in (
        (trajectory.fixes, 3, "Above take-off"),
        (trajectory.ranges, 1, "Rangefinder"),
        (trajectory.terrain, 1, "Above terrain"),
    ):
        if np.isfinite(rows[:, column]).any():
            rows = np.insert(rows, np.flatnonzero(np.diff(rows[:, 0]) > MAX_TELEMETRY_GAP_S) + 1, np.nan, axis=0)
            profile_axes.plot((rows[:, 0] - trajectory.time_range_s[0]) / 60, rows[:, column], linewidth=1, label=label)
            profile_axes.legend()
    profile_axes.set(xlabel="Minutes from the first fix", ylabel="Height, m")
    profile_axes.grid(alpha=0.3)
    figure.savefig(path)


def _configure_map_axes(axes: Axes, projection: LocalProjection) -> Axes:
    axes.set(xlabel=f"Metres east of {projection.lat_deg:.6f}, {projection.lon_deg:.6f}", ylabel="Metres north")
    axes.set_aspect("equal", "datalim")
    axes.grid(alpha=0.3)
    return axes
