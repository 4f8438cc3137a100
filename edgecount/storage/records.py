"""The records that `flight.db` stores.

RunMetadata is the `run` table, which has one JSON value for each key. The fields of the other records map to SQL
columns by position, so their order must not change.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgecount.geometry import Georeference
from edgecount.structures import Detections

POSE_COLUMNS = ("height_m", "roll_deg", "pitch_deg", "yaw_deg", "relative_alt_m", "altitude_m")  # also in Pose
FRAME_STATUSES = ("used", "skipped", "dropped", "failed")
PILOT_WARNING_KINDS = frozenset(
    {"camera lost", "camera blank", "ground uncovered", "GPS lost", "disk filling", "disk full", "photo untimed"}
)
LEGACY_DESIGN, CURRENT_DESIGN = 1, 2  # versions of the review's sampling design

# The stored key of each RunMetadata field. Format 2 requires the first group; an absent key reads as the default.
_REQUIRED_KEYS = {
    "command": "command",
    "version": "version",
    "is_simulated": "simulated",
    "settings": "settings",
    "backend": "backend",
    "precision": "precision",
    "model": "model",
    "notes": "notes",
}
METADATA_KEYS = _REQUIRED_KEYS | {
    "input_fingerprint": "inputs",
    "boundaries": "boundaries",
    "lens": "lens",
    "elapsed_s": "seconds_so_far",
    "duration_s": "seconds",
    "event_totals": "events",
    "has_census": "census",
    "census_notes": "census_notes",
    "finalized_frame_count": "concluded_at",
    "resume_state": "whereabouts",
    "ignored_camera_files": "left_alone",
}


@dataclass(frozen=True)
class FrameRow:
    """One row of the `frames` table. An unknown value is None."""

    frame_index: int
    image: str
    status: str  # one of FRAME_STATUSES
    detection_count: int | None = None
    error: str | None = None
    time_s: float | None = None  # Unix time
    video_s: float | None = None
    lat: float | None = None
    lon: float | None = None
    height_m: float | None = None
    height_source: str | None = None
    roll_deg: float | None = None
    pitch_deg: float | None = None
    yaw_deg: float | None = None
    relative_alt_m: float | None = None
    image_height_m: float | None = None  # the height above ground that registration implies
    gimbal_roll_deg: float | None = None
    gimbal_pitch_deg: float | None = None
    gimbal_yaw_deg: float | None = None
    census_status: str | None = None  # registered, owned or alone; None if the frame is not in the census
    width_px: int | None = None
    height_px: int | None = None
    examined_regions: str | None = None  # a JSON list of xyxy rectangles, in pixels
    gsd_m: float | None = None
    animal_px: float | None = None
    scale_factor: float | None = None
    scale_status: str | None = None  # tested, untested, estimated or unknown
    clock_s: float | None = None  # continuous through the flight, but not necessarily UTC
    left_px: int | None = None  # the offset of a window in its orthomosaic
    top_px: int | None = None
    altitude_m: float | None = None
    # The fractions of the sampled patches that are unlike the model's training images; None if none was sampled.
    unfamiliar_ground: float | None = None
    unfamiliar_detections: float | None = None


@dataclass(frozen=True)
class CensusDelta:
    """The serialized census state that one keyframe adds. An interrupted run resumes from these."""

    keyframe_id: int
    journal_entry: bytes
    features: bytes  # `features` and `tracks` are loaded only when a later frame overlaps the keyframe
    tracks: bytes
    superseded_keyframe_id: int | None  # a keyframe whose features and tracks can be deleted


@dataclass(frozen=True)
class FrameResult:
    """Everything that is stored for one frame, in one transaction."""

    row: FrameRow
    detections: Detections
    georeference: Georeference | None = None
    keyframe_id: int | None = None  # whose pose graph adjustment applies to `georeference`
    track_ids: NDArray[np.intp] | None = None  # (N,), one for each detection
    thumbnails: Sequence[tuple[int, bytes]] = ()  # an index into `detections`, and a JPEG centred on that detection
    census_delta: CensusDelta | None = None


@dataclass(frozen=True)
class FlightEvent:
    """A fault or a state change during a flight. `kind` is stored, and is a key of `events` in `summary.json`."""

    frame_index: int  # of the next frame to be stored
    time_s: float | None
    kind: str
    duration_s: float | None = None
    detail: str | None = None


class Decision(NamedTuple):
    """One entry of the review log, which never modifies the model's output.

    `judge` assigns `species` to the detection `target`, or rejects it if `species` is None. `add` marks a missed
    animal, and `remove` deletes the addition `target`. `search` states that part `target` of a frame has no unmarked
    animal.
    """

    kind: Literal["judge", "add", "remove", "search"]
    target: int | None = None
    species: str | None = None
    frame_index: int | None = None
    x: float | None = None
    y: float | None = None
    w: float | None = None
    h: float | None = None
    is_sampled: bool = False  # whether it was made on the random sample
    sample_design: int = CURRENT_DESIGN


@dataclass(frozen=True)
class SourceThumbnail:
    """The first thumbnail that was cropped from a source file."""

    row: FrameRow
    xy: tuple[float, float]  # its centre, in the frame's pixels
    jpeg: bytes
    median_box_px: float | None  # the median longer side of the frame's boxes; None if it has only points


@dataclass(frozen=True)
class Timeline:
    """(N,) arrays with an entry for every frame, examined or not. An unknown value is NaN."""

    frame_indices: NDArray[np.float64]
    is_examined: NDArray[np.bool_]
    is_lost: NDArray[np.bool_]  # dropped or failed
    clock_s: NDArray[np.float64]
    time_s: NDArray[np.float64]
    lat: NDArray[np.float64]
    lon: NDArray[np.float64]


@dataclass(frozen=True)
class RunMetadata:
    """How a run was configured, and how far it got. Every value must be serializable as JSON."""

    command: str  # count, replay or run; review for an annotation-only database
    version: str = ""
    is_simulated: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    backend: str | None = None
    precision: str | None = None
    model: Mapping[str, Any] | None = None  # name, sha256 and the model file's metadata; None if labels were replayed
    notes: Sequence[str] = ()
    input_fingerprint: str | None = None  # a hash of the input files' paths and sizes
    boundaries: Sequence[dict[str, Any]] = ()  # each has a `name` and a GeoJSON `geometry`
    lens: list[Any] | None = None  # the serialized calibration of a `run`
    elapsed_s: float = 0.0  # at the last commit
    duration_s: float | None = None  # set on completion
    event_totals: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # from `sum_events_by_kind`
    has_census: bool = False
    census_notes: Sequence[str] = ()
    finalized_frame_count: int | None = None  # when the census was last finalized
    resume_state: Mapping[str, Any] | None = None  # of a `run`
    ignored_camera_files: Sequence[str] | None = None  # on a tethered camera before the start; None until listed

    @property
    def is_complete(self) -> bool:
        return self.duration_s is not None

    def get_initial_values(self) -> dict[str, Any]:
        """Return the fields that a new database stores: the required ones, and any other that is not the default."""
        required_names = [*_REQUIRED_KEYS, "boundaries", "lens"] if self.command == "run" else _REQUIRED_KEYS
        defaults = vars(RunMetadata(self.command))
        return {name: value for name, value in vars(self).items() if name in required_names or value != defaults[name]}


def sum_events_by_kind(events: Iterable[FlightEvent]) -> dict[str, dict[str, float]]:
    """Return the `count` and the total `seconds` of each event kind, in order of first occurrence."""
    totals: dict[str, dict[str, float]] = {}
    for event in events:
        total = totals.setdefault(event.kind, {"count": 0, "seconds": 0})
        total["count"] += 1
        total["seconds"] = round(total["seconds"] + (event.duration_s or 0), 2)
    return totals
