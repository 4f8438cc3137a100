"""The simulated aircraft's trajectory, and the errors of its telemetry."""

from dataclasses import dataclass
from math import radians, tan

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

from edgecount.geometry import GroundPoints
from edgecount.options import SimulateOptions

LOG_MARGIN_S = 6.0  # the log runs for this long before and after the camera
_STEP_S = 0.05
_GPS_CORRELATION_S = 20.0


@dataclass(frozen=True)
class FlightPath:
    """A trajectory at a constant height above the take-off point.

    Attributes:
        times_s: (N,) times since the first frame.
        positions: (N,) ground points below the aircraft.
        angles: (N, 3) unwrapped roll, pitch and yaw in radians.
    """

    times_s: NDArray[np.float64]
    positions: GroundPoints
    angles: NDArray[np.float64]
    height_m: float

    def interpolate_pose(self, time_s: float) -> tuple[complex, list[float]]:
        position = complex(np.interp(time_s, self.times_s, self.positions))
        return position, [float(np.interp(time_s, self.times_s, angle)) for angle in self.angles.T]


def compute_footprint_m(options: SimulateOptions) -> tuple[float, float]:
    """Return a frame's size on the ground, across and along the flight direction."""
    return options.width_px * options.gsd_cm / 100, options.height_px * options.gsd_cm / 100


def compute_height_m(options: SimulateOptions) -> float:
    return compute_footprint_m(options)[0] / 2 / tan(radians(options.hfov) / 2)


def compute_survey_size_m(options: SimulateOptions) -> tuple[float, float]:
    """Return the east and north extents of the area with animals. It is centred on the origin, and fully covered."""
    across_m, along_m = compute_footprint_m(options)
    if options.pattern == "hover":
        return 0.7 * across_m, 0.7 * along_m
    if options.pattern == "orbit":
        return 0.9 * across_m, 0.9 * across_m
    swath = 1 + (options.lines - 1) * (1 - options.side_overlap)
    margin = 0.16 + 1.2 * options.relief_m / compute_height_m(options) / 2  # the footprint is smaller on hilltops
    return (swath - margin) * across_m, options.line_length * along_m


def generate_flight_paths(options: SimulateOptions, rng: np.random.Generator) -> tuple[FlightPath, FlightPath]:
    """Return the true path and the recorded one."""
    across_m, along_m = compute_footprint_m(options)
    if options.pattern == "lawnmower":
        spacing_m = across_m * (1 - options.side_overlap)
        half_length_m = compute_survey_size_m(options)[1] / 2 + along_m / 2
        turn = -spacing_m / 2 * np.exp(-1j * np.linspace(0, np.pi, 60)) + 1j * half_length_m
        end_m = half_length_m + LOG_MARGIN_S * options.speed
        waypoints = [-1j * end_m]
        for line in range(options.lines - 1):
            waypoints += list((line + 0.5) * spacing_m + (turn.conj() if line % 2 else turn))
        waypoints.append((options.lines - 1) * spacing_m + 1j * end_m * (-1) ** (options.lines - 1))
        route = np.array(waypoints) - (options.lines - 1) * spacing_m / 2
        distances_m = np.r_[0, np.abs(np.diff(route)).cumsum()]
        times_s = np.arange(0, distances_m[-1] / options.speed, _STEP_S)
        positions = np.interp(times_s * options.speed, distances_m, route)
    else:
        times_s = np.arange(0, options.seconds + 2 * LOG_MARGIN_S, _STEP_S)
        radius_m = 0.4 * across_m if options.pattern == "orbit" else 0.0
        positions = radius_m * np.exp(1j * times_s * options.speed / max(radius_m, 1))

    def draw_noise(rms: float, correlation_s: float) -> NDArray[np.float64]:
        margin = round(4 * correlation_s / _STEP_S)
        noise = gaussian_filter1d(rng.standard_normal(len(times_s) + 2 * margin), correlation_s / _STEP_S)
        return np.asarray(rms * noise[margin:-margin] / np.sqrt(np.mean(noise[margin:-margin] ** 2)))

    course = np.unwrap(np.pi / 2 - np.angle(np.gradient(positions))) * (options.pattern != "hover")
    yaw = gaussian_filter1d(course, 0.5 / _STEP_S) + draw_noise(radians(1.5), 2)
    angles = np.column_stack([draw_noise(radians(1.5), 1), draw_noise(radians(1.5), 1), yaw])
    positions = positions + draw_noise(0.3, 3) + 1j * draw_noise(0.3, 3)
    path = FlightPath(times_s - LOG_MARGIN_S, positions, angles, compute_height_m(options))

    drift = options.gps_drift_m / 2**0.5 * (draw_noise(1, _GPS_CORRELATION_S) + 1j * draw_noise(1, _GPS_CORRELATION_S))
    yaw_error = np.full(len(times_s), radians(options.heading_error) * rng.choice((-1, 1)))
    errors = np.column_stack([*(draw_noise(radians(options.tilt_error), 3) for _ in range(2)), yaw_error])
    return path, FlightPath(path.times_s, positions + drift, angles + errors, path.height_m)
