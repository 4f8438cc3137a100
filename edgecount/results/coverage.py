"""The ground that a census covered: its area, its gaps, and the totals inside each boundary."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from edgecount.geometry import GroundPoints, LocalProjection, complex_to_xy, geojson_to_ground

_OUTLINE_TOLERANCE_M, _TRAJECTORY_TOLERANCE_M = 1e-3, 0.5
_MIN_GAP_M2 = 1.0


def build_polygon(outline: GroundPoints) -> Any:
    """Return the Shapely polygon of `outline`, which is empty if there are fewer than three points."""
    return shapely.Polygon(complex_to_xy(outline) if len(outline) > 2 else None)


def merge_outlines(outlines: Sequence[GroundPoints]) -> Any:
    """Return the union of `outlines` as a Shapely geometry, in metres."""
    shapes = shapely.simplify(list(map(build_polygon, outlines)), _OUTLINE_TOLERANCE_M, preserve_topology=False)
    return shapely.union_all(shapely.make_valid(shapes)) if len(outlines) else shapely.Polygon()


def extract_rings(shape: Any) -> list[GroundPoints]:
    """Return the rings of `shape`: exteriors anticlockwise and holes clockwise, for the nonzero fill rule."""
    parts = shapely.get_parts(shapely.get_parts(shape))
    polygons = [shapely.geometry.polygon.orient(part) for part in parts if part.geom_type == "Polygon" and part.area]
    return [_extract_points(ring) for polygon in polygons for ring in (polygon.exterior, *polygon.interiors)]


class GroundCoverage:
    """Shapely geometries in the metres of one projection.

    Attributes:
        covered: The union of the examined footprints.
        boundaries: The name and the polygon of each boundary.
        boundary_rings: The rings of all those polygons, as ground points.
    """

    def __init__(
        self, projection: LocalProjection, outlines: Sequence[GroundPoints], boundaries: Sequence[dict[str, Any]]
    ) -> None:
        self.covered = merge_outlines(outlines)
        self.boundaries = [(entry["name"], geojson_to_ground(entry["geometry"], projection)) for entry in boundaries]
        self.boundary_rings = [ring for _, shape in self.boundaries for ring in extract_rings(shape)]

    def summarize_boundaries(
        self, points: GroundPoints, species: NDArray[np.int64], species_names: Sequence[str]
    ) -> list[dict[str, Any]]:
        """Return the `boundaries` of `summary.json`, given each animal's ground point and species index."""
        summaries = []
        for name, shape in self.boundaries:
            inside_species = species[shapely.contains_xy(shape, points.real, points.imag)]
            counts = np.bincount(inside_species, minlength=len(species_names)).tolist()
            summaries.append(
                {
                    "name": name,
                    "animals": len(inside_species),
                    "animals_by_species": dict(zip(species_names, counts, strict=True)),
                    "area_m2": round(shape.area, 1),
                    "share_covered": round(shape.intersection(self.covered).area / shape.area, 4),
                }
            )
        return summaries

    def find_gaps(self) -> Any:
        """Return the uncovered ground that is enclosed by covered ground or lies inside a boundary."""
        filled_rings = [shapely.Polygon(complex_to_xy(ring)) for ring in extract_rings(self.covered)]
        survey_area = shapely.union_all(shapely.make_valid([*filled_rings, *(shape for _, shape in self.boundaries)]))
        gaps = shapely.get_parts(survey_area - self.covered)
        return shapely.union_all(gaps[shapely.area(gaps) >= _MIN_GAP_M2])

    def find_unobserved_segments(self, trajectory: Sequence[GroundPoints]) -> list[GroundPoints]:
        """Return the parts of `trajectory` that lie over uncovered ground."""
        lines = shapely.MultiLineString([complex_to_xy(segment) for segment in trajectory])
        lines = shapely.simplify(lines, _TRAJECTORY_TOLERANCE_M, preserve_topology=False)
        return [_extract_points(part) for part in shapely.get_parts(lines - self.covered) if part.length]


def _extract_points(shape: Any) -> GroundPoints:
    return np.asarray(shapely.get_coordinates(shape) @ [1, 1j])
