"""The terrain and the animals of a simulated flight, and their rendering."""

from dataclasses import dataclass
from itertools import cycle
from math import radians, tan
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from edgecount.datasets import read_labelled_directory
from edgecount.geometry import Georeference, GroundPoints, Points, complex_to_xy
from edgecount.media import read_image
from edgecount.options import SimulateOptions
from edgecount.simulation.colony import COLONY_GSD_M, generate_colony, generate_noise
from edgecount.simulation.flight_path import compute_footprint_m, compute_survey_size_m
from edgecount.structures import RgbImage
from edgecount.utils import InputError

_MAX_TEXTURE_SIDE_PX = 30_000  # the limit of cv2.remap
_WALK_STEP_S = 0.5
_RAY_SPACING_PX = 16  # rays are cast on this grid, and interpolated between its nodes


@dataclass(frozen=True)
class _Habitat:
    species: str
    half_length_m: float
    half_width_m: float
    animal_rgb: tuple[int, int, int]
    ground_rgb: tuple[int, int, int]
    ground_contrast: float


_HABITATS = {
    "pasture": _Habitat("sheep", 0.6, 0.28, (235, 232, 225), (104, 128, 70), 0.09),
    "water": _Habitat("dolphin", 1.0, 0.25, (150, 165, 175), (30, 70, 100), 0.16),
    "snow": _Habitat("penguin", 0.12, 0.055, (10, 14, 12), (205, 218, 220), 0.0),
}


class Scene:
    """A textured terrain with animals. Those of a colony or a mosaic are part of the texture.

    Attributes:
        species: Each animal's species name.
        mosaic: The part of the texture that the images of `options.mosaic` fill, if that is given.

    Raises:
        InputError: The texture would be too large, or `options.mosaic` is not a labelled directory.
    """

    def __init__(self, options: SimulateOptions, duration_s: float, rng: np.random.Generator) -> None:
        self._options = options
        self._habitat = None if options.mosaic else _HABITATS.get(options.ground)
        self._gsd_m = options.gsd_cm / 100 if options.mosaic or self._habitat else COLONY_GSD_M
        survey_wh = np.rint(np.divide(compute_survey_size_m(options), self._gsd_m)).astype(int)
        margin_px = round(0.9 * max(compute_footprint_m(options)) / self._gsd_m)
        size_wh = int(survey_wh[0] + 2 * margin_px), int(survey_wh[1] + 2 * margin_px)
        if max(size_wh) > _MAX_TEXTURE_SIDE_PX:
            raise InputError(f"the ground would exceed {_MAX_TEXTURE_SIDE_PX:,} px; reduce --lines or --line-length")
        self._origin_px = complex(*size_wh) / 2
        self._terrain_phases = rng.uniform(0, 2 * np.pi, 2)
        if habitat := self._habitat:
            brightness = 1 + habitat.ground_contrast * generate_noise(size_wh, rng, 14, 60, 4)
            texture = brightness[..., None] * np.array(habitat.ground_rgb, np.float32)
            self._texture: RgbImage = texture.clip(0, 255).astype(np.uint8)
            self.species = [habitat.species] * options.animals
            self._positions = _simulate_herd(options, 2.2 * habitat.half_length_m, duration_s, rng)
            return
        nests_xyxy = (0, 0, 0, 0) if options.mosaic else (margin_px, margin_px, *(survey_wh + margin_px))
        self._texture, xy = generate_colony(size_wh, options.seed, nests_xyxy)
        self.species = ["penguin"] * len(xy)
        if options.mosaic:
            self.mosaic = self._texture[margin_px:-margin_px, margin_px:-margin_px]
            xy, self.species = _fill_mosaic(self.mosaic, options.mosaic, rng)
            xy = xy + margin_px
        self._positions = np.array([(xy[:, 0] + 1j * xy[:, 1] - self._origin_px).conj() * self._gsd_m], complex)

    def locate_animals(self, time_s: float) -> GroundPoints:
        step, fraction = divmod(max(time_s, 0) / _WALK_STEP_S, 1)
        before, after = (self._positions[min(int(step) + offset, len(self._positions) - 1)] for offset in (0, 1))
        return np.asarray(before + fraction * (after - before))

    def project_points(self, georeference: Georeference, points: GroundPoints) -> Points:
        """Map (N,) points on the terrain to (N, 2) pixels."""
        nadir = georeference.nadir
        height_m = georeference.scale_rotation
        clearance_m = height_m - self._get_elevation_m(points)
        return georeference.ground_to_image(nadir + (points - nadir) * height_m / clearance_m)

    def render_frame(self, georeference: Georeference, time_s: float) -> RgbImage:
        width, height = georeference.camera.size_wh
        rows, columns = height // _RAY_SPACING_PX + 3, width // _RAY_SPACING_PX + 3  # one cell beyond each border
        grid_xy = (np.mgrid[:rows, :columns][::-1].reshape(2, -1).T - 0.5) * _RAY_SPACING_PX
        rays = georeference.image_to_normalized(grid_xy)
        points = georeference.image_to_ground(grid_xy)
        for _ in range(25 if self._options.relief_m else 0):  # fixed-point iteration for the ray-terrain intersection
            points = georeference.nadir + rays * (georeference.scale_rotation - self._get_elevation_m(points))

        def sample_texture(offset_m: complex) -> RgbImage:
            texture_xy = complex_to_xy((points + offset_m).conj() / self._gsd_m + self._origin_px) - 0.5
            sparse_map = texture_xy.reshape(rows, columns, 2).astype(np.float32)
            dense_map = cv2.resize(sparse_map, None, fx=_RAY_SPACING_PX, fy=_RAY_SPACING_PX)
            dense_map = dense_map[_RAY_SPACING_PX:, _RAY_SPACING_PX:][:height, :width]
            sampled = cv2.remap(self._texture, dense_map, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
            return np.asarray(sampled, np.uint8)

        if self._habitat is _HABITATS["water"]:
            swell, cross_waves = sample_texture(0.8 * time_s), sample_texture(37 + (-0.3 + 0.5j) * time_s)
            pixels = np.asarray(cv2.addWeighted(swell, 0.7, cross_waves, 0.3, 0), np.uint8)
        else:
            pixels = sample_texture(0)
        if self._habitat:
            self._draw_animals(pixels, self._habitat, georeference, time_s)
        return pixels

    def _get_elevation_m(self, points: GroundPoints) -> NDArray[np.float64]:
        """Return sinusoidal hills about the take-off point's elevation, with a maximum slope of 30°."""
        if not (amplitude_m := self._options.relief_m / 2):
            return np.zeros(points.shape)
        wavenumber = tan(radians(30)) / amplitude_m
        east_wave = amplitude_m * np.sin(wavenumber * points.real + self._terrain_phases[0])
        return np.asarray(east_wave * np.sin(wavenumber * points.imag + self._terrain_phases[1]))

    def _draw_animals(self, pixels: RgbImage, habitat: _Habitat, georeference: Georeference, time_s: float) -> None:
        points = self.locate_animals(time_s)
        directions = self.locate_animals(time_s + _WALK_STEP_S) - points + 1e-6 * np.exp(1j * np.arange(len(points)))
        centre_xy = self.project_points(georeference, points)
        head_xy = self.project_points(georeference, points + habitat.half_length_m * directions / np.abs(directions))
        is_visible = georeference.camera.contains_points(centre_xy, -50)
        for centre, (dx, dy) in zip(centre_xy[is_visible], (head_xy - centre_xy)[is_visible], strict=True):
            length_px = 2 * np.hypot(dx, dy)
            axes_px = length_px, length_px * habitat.half_width_m / habitat.half_length_m
            rotated_box = tuple(centre - 0.5), axes_px, np.degrees(np.arctan2(dy, dx))
            cv2.ellipse(pixels, rotated_box, habitat.animal_rgb, -1, cv2.LINE_AA)


def _fill_mosaic(canvas: RgbImage, directory: Path, rng: np.random.Generator) -> tuple[Points, list[str]]:
    """Tile `canvas` with labelled images in a repeated random order. Return the animals' positions and species."""
    dataset = read_labelled_directory(directory)
    images = [image for split in dataset.splits.values() for image in split]
    points, species = [], []
    x = y = row_height_px = 0
    for image in cycle(images[index] for index in rng.permutation(len(images))):
        region = canvas[y : y + image.size_wh[1], x : x + image.size_wh[0]]
        region[:] = read_image(image.path)[: region.shape[0], : region.shape[1]]
        labels = image.labels.select_within((0, 0, region.shape[1], region.shape[0]))
        points.append(labels.xy + np.array([x, y]))
        species += [dataset.species[index] for index in labels.species]
        x += image.size_wh[0]
        row_height_px = max(row_height_px, image.size_wh[1])
        if x >= canvas.shape[1]:
            y += row_height_px
            x = row_height_px = 0
        if y >= canvas.shape[0]:
            break
    return np.concatenate(points), species


def _simulate_herd(
    options: SimulateOptions, spacing_m: float, duration_s: float, rng: np.random.Generator
) -> GroundPoints:
    """Return (steps, animals) positions: clustered random walks, with repulsion and with reflection at the border."""
    half_size_m = np.divide(compute_survey_size_m(options), 2)
    cluster_xy = rng.uniform(-half_size_m, half_size_m, (1 + options.animals // 20, 2))
    xy = cluster_xy[rng.integers(len(cluster_xy), size=options.animals)] + rng.normal(0, 5, (options.animals, 2))
    headings = rng.uniform(0, 2 * np.pi, options.animals)
    positions = []
    for step in range(-10, int(duration_s / _WALK_STEP_S) + 3 if options.walk_speed else 1):
        headings += rng.normal(0, 0.2, options.animals)
        xy = xy + options.walk_speed * _WALK_STEP_S * complex_to_xy(np.exp(1j * headings))
        first, second = cKDTree(xy).query_pairs(spacing_m, output_type="ndarray").T
        offsets = xy[first] - xy[second]
        repulsion = offsets / 2 * (spacing_m / np.linalg.norm(offsets, axis=1, keepdims=True) - 1)
        np.add.at(xy, np.r_[first, second], np.vstack([repulsion, -repulsion]))
        is_outside = np.abs(xy) > half_size_m
        headings += np.pi * is_outside.any(axis=1)
        xy = np.where(is_outside, 2 * np.sign(xy) * half_size_m - xy, xy).clip(-half_size_m, half_size_m)
        if step >= 0:  # the earlier steps only separate the animals
            positions.append(xy @ (1, 1j))
    return np.array(positions)
