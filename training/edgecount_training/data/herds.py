"""Procedural animals: unions of spheres, rendered with their cast shadows. A herd shares its species, sun and view.

Body coordinates are in body lengths: x forward, y to the side, and z up from the ground.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

from edgecount_training.data.sprites import COAT_COLOURS, SPRITE_LENGTH_PX, SPRITE_PX, Sprite

POSES_PER_HERD = 10

_SUPERSAMPLING = 2
_CANVAS_PX = _SUPERSAMPLING * SPRITE_PX
_HALF_WIDTH_RANGES = {"quadruped": (0.12, 0.21), "bird": (0.17, 0.26), "prone": (0.09, 0.16)}
_UP = np.array([0.0, 0.0, 1.0])

_Array = NDArray[Any]


@dataclass(frozen=True)
class _Species:
    body_plan: str  # a key of `_HALF_WIDTH_RANGES`
    half_width: float
    leg_length: float
    neck_length: float
    head_radius: float
    horn_length: float
    has_hump: bool
    bird_posture: str
    pattern: str
    colours: _Array  # (3, 3): the coat, its markings, and the coat of the other morph
    morph_probability: float
    has_marked_head: bool


@dataclass(frozen=True)
class _Scene:
    tilt: float  # of the camera from nadir, in radians
    sun: _Array  # a unit vector toward the sun
    direct_share: float  # of the light; the rest is ambient


class _Body:
    """Rows of x, y, z, radius, and 1 for a sphere of the head."""

    def __init__(self) -> None:
        self.spheres = np.empty((0, 5))

    def add_limb(
        self, start: ArrayLike, end: ArrayLike, radii: tuple[float, float], count: int = 7, is_head: bool = False
    ) -> None:
        limb = np.linspace(np.r_[start, radii[0], is_head], np.r_[end, radii[1], is_head], count)
        self.spheres = np.vstack([self.spheres, limb])

    def add_head(self, species: _Species, shoulder: ArrayLike, neck_radius: float, pitch: float, yaw: float) -> None:
        forward = np.array([np.cos(yaw), np.sin(yaw), 0])
        head = shoulder + species.neck_length * (np.cos(pitch) * forward + np.sin(pitch) * _UP)
        muzzle_length = {"quadruped": 0.14, "bird": 0.1, "prone": 0.06}[species.body_plan]
        radius = species.head_radius
        self.add_limb(shoulder, head, (neck_radius, 0.85 * radius))
        self.add_limb(head, head + muzzle_length * forward - 0.06 * _UP, (radius, 0.55 * radius), 4, is_head=True)
        for side in (-1, 1) if species.body_plan == "quadruped" else ():  # ears or horns
            tip = head + (0.08 + 0.6 * species.horn_length) * (side * np.cross(_UP, forward) + 0.5 * _UP)
            self.add_limb(head, tip, (0.022, 0.014), 5, is_head=True)


def render_herd(rng: np.random.Generator) -> list[Sprite]:
    """Return `POSES_PER_HERD` animals of one random species."""
    species = _sample_species(rng)
    scene = _Scene(
        tilt=rng.uniform(0.2, 1.15) if rng.random() < 0.45 else rng.uniform(0, 0.25),
        sun=Rotation.from_euler("yz", [-rng.uniform(0.45, 1.4), rng.uniform(0, 2 * np.pi)]).apply([1, 0, 0]),
        direct_share=rng.uniform(0.3, 0.8) if rng.random() < 0.7 else rng.uniform(0, 0.15),
    )
    headings = rng.normal(rng.uniform(0, 2 * np.pi), rng.choice([0.3, 3, 3]), POSES_PER_HERD)
    return [_render_animal(species, scene, heading, rng) for heading in headings]


def _sample_species(rng: np.random.Generator) -> _Species:
    body_plan = str(rng.choice(list(_HALF_WIDTH_RANGES), p=[0.65, 0.27, 0.08]))
    return _Species(
        body_plan=body_plan,
        half_width=rng.uniform(*_HALF_WIDTH_RANGES[body_plan]),
        leg_length=rng.uniform(0.2, 0.55),
        neck_length=rng.uniform(0.1, 0.4),
        head_radius=rng.uniform(0.045, 0.08),
        horn_length=rng.uniform(0.04, 0.15) * (rng.random() < 0.3),
        has_hump=rng.random() < 0.15,
        bird_posture=str(rng.choice(["flying", "standing", "sitting"], p=[0.15, 0.34, 0.51])),
        pattern=str(rng.choice(["plain", "patches", "stripes", "belly", "ends"], p=[0.35, 0.22, 0.1, 0.21, 0.12])),
        colours=rng.choice(COAT_COLOURS, 3) * rng.lognormal(0, 0.05, (3, 3)),
        morph_probability=float(rng.choice([0, 0, 0.4])),
        has_marked_head=rng.random() < 0.3,
    )


def _build_quadruped(species: _Species, radius: float, bend: float, rng: np.random.Generator) -> _Body:
    body = _Body()
    is_lying = rng.random() < 0.15
    back_z = 0.8 * radius if is_lying else species.leg_length + radius
    for z in (back_z, back_z - 0.3 * radius):
        body.add_limb((-0.24, bend, z), (0, 0, z - 0.02), (radius * rng.uniform(0.8, 0.95), radius), 4)
        body.add_limb((0, 0, z - 0.02), (0.22, bend, z), (radius, radius * rng.uniform(0.68, 0.85)), 4)
    if species.has_hump:
        hump_z = back_z + 0.6 * radius
        body.add_limb((-0.12, 0, hump_z), (0.12, 0, hump_z), (0.6 * radius, 0.6 * radius), 2)
    lying_side = rng.choice([-1, 1])
    for x in (-0.28, 0.22):
        for y in (-0.45 * radius, 0.45 * radius):
            foot = rng.normal(x, 0.06), lying_side * rng.uniform(1, 1.9) * radius if is_lying else y, 0.02
            body.add_limb((x, y, back_z - 0.5 * radius), foot, (0.35 * radius, 0.018), 12)
    tail_tip = -0.3 - radius, rng.normal(0, 0.05), max(back_z - 0.3, 0)
    body.add_limb((-0.24 - 0.85 * radius, bend, back_z), tail_tip, (0.018, 0.018))
    is_grazing = not is_lying and rng.random() < 0.5
    pitch = rng.uniform(-0.9, -0.3) if is_grazing else rng.uniform(0, 1)
    body.add_head(species, (0.27, bend, back_z), 0.6 * radius, pitch, rng.normal(0, 0.4))
    return body


def _build_bird(species: _Species, radius: float, bend: float, rng: np.random.Generator) -> _Body:
    body = _Body()
    z = {"flying": 0.9, "standing": radius + 0.6 * species.leg_length, "sitting": 0.3 * radius}[species.bird_posture]
    body.add_limb((-0.52, bend, z + 0.05), (-0.08, 0, z), (0.03, radius), 10)
    body.add_limb((-0.08, 0, z), (0.16, 0, z), (radius, 0.85 * radius), 4)
    tip_x, tip_z = rng.uniform(-0.3, 0.05), z + rng.uniform(-0.3, 0.4)  # of the wings
    for side in (-1, 1):
        for x in (-0.1, 0, 0.1) if species.bird_posture == "flying" else ():
            body.add_limb((x, 0, z), (tip_x, 0.7 * side, tip_z), (0.08, 0.025), 12)
        if species.bird_posture == "standing":
            body.add_limb((0, 0.05 * side, z), (0, 0.05 * side, 0), (0.015, 0.012), 14)
    pitch, yaw_std = (0, 0.4) if species.bird_posture == "flying" else (rng.uniform(0.3, 1.4), 0.8)
    body.add_head(species, (0.24, 0, z + 0.05), 0.35 * radius, pitch, rng.normal(0, yaw_std))
    return body


def _build_prone_animal(species: _Species, radius: float, bend: float, rng: np.random.Generator) -> _Body:
    body = _Body()
    z = 0.6 * radius
    body.add_limb((-0.55, 4 * bend, 0.03), (-0.1, 0, z), (0.03, radius), 10)
    body.add_limb((-0.1, 0, z), (0.2, bend, z), (radius, 0.8 * radius), 5)
    for side in (-1, 1):
        body.add_limb((0.12, 0, 0.02), (rng.uniform(-0.05, 0.15), side * (radius + 0.06), 0.02), (0.04, 0.02))
    body.add_head(species, (0.2, bend, z), 0.75 * radius, rng.uniform(0, 0.4), rng.normal(0, 0.4))
    return body


def _render_animal(species: _Species, scene: _Scene, heading: float, rng: np.random.Generator) -> Sprite:
    build_body = {"quadruped": _build_quadruped, "bird": _build_bird, "prone": _build_prone_animal}[species.body_plan]
    spheres = build_body(species, species.half_width * rng.uniform(0.9, 1.1), rng.normal(0, 0.04), rng).spheres
    px_per_length = _SUPERSAMPLING * SPRITE_LENGTH_PX / (0.85 + 0.8 * species.neck_length)
    world_from_body = Rotation.from_euler("z", heading).as_matrix()
    view_from_world = Rotation.from_euler("x", scene.tilt).as_matrix()
    world_xyz = px_per_length * spheres[:, :3] @ world_from_body.T
    view_xyz = world_xyz @ view_from_world.T
    radii = px_per_length * spheres[:, 3:4]
    box_centre = ((view_xyz - radii).min(axis=0) + (view_xyz + radii).max(axis=0)) / 2
    offset = (_CANVAS_PX - 1) / 2 - box_centre
    depth, sphere_indices = _rasterize_spheres(view_xyz + offset, radii[:, 0])

    mask = sphere_indices >= 0
    rows, columns = np.nonzero(mask)
    body_xyz = (
        (np.column_stack([columns, rows, depth[mask]]) - offset) @ view_from_world @ world_from_body / px_per_length
    )
    depth[mask] += rng.uniform(0.2, 1) * _sample_noise(body_xyz, 14, rng)
    coverage = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1.5).clip(1e-3)
    slope_y, slope_x = np.gradient(cv2.GaussianBlur(depth, (0, 0), 1.5) / coverage)
    normals = np.column_stack([-1.4 * slope_x[mask], -1.4 * slope_y[mask], np.ones(len(rows))]) @ view_from_world
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    diffuse = (normals @ scene.sun).clip(0)[:, None]
    light = (1 - scene.direct_share) * (0.6 + 0.4 * normals[:, 2:]) + 1.35 * scene.direct_share * diffuse
    albedo = _compute_albedo(species, body_xyz, normals, spheres[sphere_indices[mask], 4] > 0, rng)
    rgba = np.zeros((_CANVAS_PX, _CANVAS_PX, 4), np.float32)
    rgba[mask, :3] = albedo * light.clip(0.05) ** 0.7 + rng.uniform(5, 35) * (diffuse**6 + 0.3)
    rgba[mask, 3] = 1

    def render_shadow(light_direction: _Array, sigma_px: float) -> _Array:
        ground_xyz = world_xyz - world_xyz[:, 2:].clip(0) * light_direction / light_direction[2]
        centres = (ground_xyz @ view_from_world.T + offset)[:, :2].round().astype(int)
        axes = (1.1 * radii * (1, np.cos(scene.tilt))).round().clip(1).astype(int)
        shadow = np.zeros(mask.shape, np.uint8)
        for centre, half_axes in zip(centres.tolist(), axes.tolist(), strict=True):
            cv2.ellipse(shadow, centre, half_axes, 0, 0, 360, 255, -1)
        return cv2.GaussianBlur(shadow, (0, 0), sigma_px)

    occlusion_strength = 0 if species.body_plan == "bird" else 0.3
    shadow = np.maximum(scene.direct_share * render_shadow(scene.sun, 1.2), occlusion_strength * render_shadow(_UP, 7))
    return _downsample_sprite(rgba, shadow)


def _rasterize_spheres(centres: _Array, radii: _Array) -> tuple[_Array, _Array]:
    """Return each pixel's height toward the camera and the index of its nearest sphere; 0 and -1 for the ground."""
    depth = np.zeros((_CANVAS_PX, _CANVAS_PX), np.float32)
    sphere_indices = np.full(depth.shape, -1)
    y, x = np.indices(depth.shape, np.float32)
    for index, ((centre_x, centre_y, centre_z), radius) in enumerate(
        zip(centres.tolist(), radii.tolist(), strict=True)
    ):
        box = tuple(slice(max(int(centre - radius), 0), int(centre + radius) + 2) for centre in (centre_y, centre_x))
        squared_height = radius**2 - (x[box] - centre_x) ** 2 - (y[box] - centre_y) ** 2
        z = centre_z + np.sqrt(squared_height.clip(0))
        is_nearer = (squared_height > 0) & (z > depth[box])
        depth[box][is_nearer] = z[is_nearer]
        sphere_indices[box][is_nearer] = index
    return depth, sphere_indices


def _compute_albedo(
    species: _Species, xyz: _Array, normals: _Array, is_head: _Array, rng: np.random.Generator
) -> _Array:
    coat = species.colours[2 if rng.random() < species.morph_probability else 0]
    marking = species.colours[1]
    if species.pattern in ("stripes", "patches") and rng.random() < 0.7:
        marking = COAT_COLOURS[0 if coat.mean() > 150 else -1]
    noise = _sample_noise(xyz, rng.uniform(5, 10) if species.pattern == "patches" else 5, rng)
    marking_share = {
        "plain": 0.1 * noise,
        "patches": 5 * noise - rng.uniform(-1, 4),
        "stripes": 0.5 + 2 * np.sin(xyz[:, 0] * rng.uniform(50, 90) + noise),
        "belly": 1.6 - 2 * normals[:, 2],
        "ends": 12 * (np.abs(xyz[:, 0] - 0.05) - 0.28),
    }[species.pattern].clip(0, 1)
    marking_share[is_head & species.has_marked_head] = 1
    grain = 1 + 0.07 * _sample_noise(xyz, 25, rng)
    return np.asarray((coat + marking_share[:, None] * (marking - coat)) * grain[:, None])


def _sample_noise(xyz: _Array, frequency: float, rng: np.random.Generator) -> _Array:
    """Return a random sum of plane waves, with unit variance, at (N, 3) points."""
    return np.asarray(np.sin(xyz @ rng.normal(0, frequency, (3, 8)) + rng.uniform(0, 2 * np.pi, 8)).sum(axis=1) / 2)


def _downsample_sprite(rgba: _Array, shadow: _Array) -> Sprite:
    """`rgba` is premultiplied. The colour is extended past the outline, so that resampling leaves no dark fringe."""
    rgba, shadow = (cv2.resize(layer, (SPRITE_PX,) * 2, interpolation=cv2.INTER_AREA) for layer in (rgba, shadow))
    extended = np.where(rgba[..., 3:] > 0, rgba, cv2.blur(rgba, (3, 3)))
    rgb = extended[..., :3] / extended[..., 3:].clip(1e-3)
    ramp = (np.minimum(np.arange(SPRITE_PX), np.arange(SPRITE_PX)[::-1]) / 7).clip(max=1)  # a long shadow fades out
    return np.dstack([rgb, 255 * rgba[..., 3], shadow * np.minimum.outer(ramp, ramp)]).clip(0, 255).astype(np.uint8)
