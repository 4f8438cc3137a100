"""The options of the commands that simulate flights, read logs, and process a run's results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from edgecount.options.declaration import REQUIRED, Options, flag, option

PerStratum = float | Mapping[str, float] | None


class SimulateOptions(Options, command="simulate", positional_names=["out"]):
    out: Path = option(REQUIRED, "DIR", "The output directory.")
    pattern: Literal["lawnmower", "hover", "orbit"] = option("lawnmower", "", "The flight pattern.")
    video: bool = flag(False, "Write an H.264 video in place of photos.")
    ground: Literal["colony", "pasture", "water", "snow"] = option("colony", "", "The scene to generate.")
    mosaic: Path | None = option(None, "DIR", "Labelled images to lay side by side as the ground.")
    seed: int = option(0, "N", "The random seed.", ge=0)

    width_px: int = option(1280, "PX", "The frame width.", ge=160, le=10_000, multiple_of=2)
    height_px: int = option(720, "PX", "The frame height.", ge=160, le=10_000, multiple_of=2)
    hfov: float = option(60.0, "DEG", "The horizontal field of view, in degrees.", ge=10, le=100)
    gsd_cm: float = option(5.0, "CM", "The ground sample distance at the take-off point's level.", gt=0)
    fps: float = option(10.0, "N", "The video's frame rate.", ge=1, le=60)

    lines: int = option(3, "N", "The number of flight lines.", ge=1, le=100)
    line_length: float = option(3.0, "N", "The length of the ground that has animals, in frame lengths.", gt=0)
    forward_overlap: float = option(0.7, "FRACTION", "The overlap of consecutive photos.", ge=0, le=0.95)
    side_overlap: float = option(0.4, "FRACTION", "The overlap of adjacent flight lines.", ge=0, le=0.9)
    speed: float = option(6.0, "M/S", "The ground speed, in metres per second.", gt=0)
    seconds: float = option(60.0, "N", "The duration of a hover or an orbit.", gt=0)

    relief_m: float = option(0.0, "M", "The height range of the terrain, whose slopes reach 30°.", ge=0)
    walk_speed: float = option(0.0, "M/S", "The animals' speed on pasture, water or snow, in metres per second.", ge=0)
    animals: int = option(300, "N", "The number of animals on pasture, water or snow.", ge=0)

    gps_drift_m: float = option(1.5, "M", "The RMS horizontal GPS error.", ge=0)
    heading_error: float = option(2.0, "DEG", "The heading error in degrees, constant over the flight.", ge=0)
    tilt_error: float = option(0.5, "DEG", "The RMS error of roll and pitch, in degrees.", ge=0)
    latency_s: float = option(0.0, "S", "The delay from each exposure to its timestamp.")
    dropouts: int = option(0, "N", "The number of 5 s gaps in the telemetry.", ge=0)
    missed: float = option(0.0, "FRACTION", "The fraction of the animals that each frame's labels omit.", ge=0, le=1)


class TelemetryOptions(Options, command="telemetry", positional_names=["log"]):
    log: Path = option(REQUIRED, "LOG", "A flight log, geotag file, video or photo directory.", is_argument=True)
    out: Path | None = option(None, "CSV", "Write a row for each GPS fix to this file, and a plot beside it.")
    plot: Path | None = option(None, "PNG", "Plot the trajectory in this .png, .pdf or .svg file.")
    system_id: int | None = option(None, "ID", "The aircraft's MAVLink system ID, if the log has several.")


class ReportOptions(Options, command="report", positional_names=["folder"]):
    folder: Path = option(REQUIRED, "DIR", "A run's output directory.", is_argument=True)
    no_coordinates: bool = flag(False, "Also write a report for sharing, with no map, coordinates or file paths.")


class ReviewOptions(Options, command="review", positional_names=["folder"]):
    folder: Path = option(REQUIRED, "DIR", "A run's output directory, or a directory of images.", is_argument=True)
    port: int = option(0, "N", "The page's port on 127.0.0.1; 0 selects a free one.")
    images: Path | None = option(None, "DIR", "The directory of the run's photos or videos, if they were moved.")


class EstimateOptions(Options, command="estimate", positional_names=["paths"]):
    paths: list[Path] = option(
        REQUIRED, "DIR|CSV", "Output directories of runs, or one table of transects.", is_argument=True, min_length=1
    )
    area_km2: PerStratum = option(None, "[NAME=]Z", "The survey area in km², or each stratum's by its name.")
    units: PerStratum = option(None, "[NAME=]N", "The number of transects that fit in the area; by default, computed.")
    boundary: Path | None = option(None, "FILE", "Survey area: GeoJSON, KML, .shp or .gpkg. Each name is a stratum.")
    bearing: float | None = option(None, "DEG", "The transects' bearing; by default, that of the parallel flight legs.")
    max_bank: float = option(15.0, "DEG", "Exclude frames with a larger bank angle, in degrees.", gt=0, le=90)
    max_gsd_cm: float | None = option(None, "CM", "Exclude a larger GSD; by default, the model's limit.", gt=0)
    save: Path | None = option(None, "DIR", "Write the estimate and its transects to this directory.")
