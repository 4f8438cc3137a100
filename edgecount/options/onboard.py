"""The options of `run` and `doctor`."""

import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar

from edgecount import utils
from edgecount.options.counting import CensusOptions
from edgecount.options.declaration import REQUIRED, flag, option
from edgecount.utils import InputError

_MIN_TOKEN_LENGTH = 12
_DEFAULT_PORT = 8640
_SOURCE_HELP = "csi:N, /dev/videoN, rtsp://..., a GStreamer pipeline, a video file, or a directory to watch for photos."
_OUT_HELP = "The directory in which each flight gets a subdirectory."
_MAVLINK_HELP = "The autopilot: /dev/NAME,BAUD or {udpin,udpout,tcp,tcpin}:HOST:PORT. A .tlog is played, to rehearse."
_CONFIGURABLE_SOURCE_PATTERN = re.compile(r"(?i:csi).*|(?:usb:)?\d+|/dev/.+")
# A URL's user and password, its query, a password in its path, and a GStreamer element's password.
_SECRET_PATTERN = re.compile(
    r"(?<=://)[^\s/]*(?:/[^\s/@]*)?@|\?[^\s\"']*|(?i:(?:-pw|pass\w*|pwd|token)=)(?:\"[^\"]*\"|[^\s&]*)"
)


def redact_secrets(text: str) -> str:
    """Return `text` without the credentials of a camera URL or a GStreamer pipeline."""
    return _SECRET_PATTERN.sub("", text)


def is_telemetry_log(mavlink_url: str | None) -> bool:
    """Return whether `--mavlink` names a log to play, and not a connection."""
    return (mavlink_url or "").lower().endswith(".tlog")


class RunOptions(CensusOptions, command="run", positional_names=["source"]):
    python_only_names: ClassVar[tuple[str, ...]] = ("overlay",)
    stored_keys = (
        *CensusOptions.stored_keys,
        *("source", "mavlink", "camera_size", "camera_fps", "latency_s", "start", "min_height"),
        *("record_only", "save_frames", "keep_free_mb", "page", "host", "port"),
    )

    source: str = option(REQUIRED, "SRC", _SOURCE_HELP, min_length=1)
    out: Path = option(REQUIRED, "DIR", _OUT_HELP)
    mavlink: str | None = option(None, "URL", _MAVLINK_HELP)
    camera_size: str | None = option(
        None, "WxH", "The resolution of a CSI or USB camera.", pattern=r"^[1-9]\d{1,4}x[1-9]\d{1,4}$"
    )
    camera_fps: float | None = option(None, "N", "The frame rate of a CSI or USB camera.", gt=0)
    latency_s: float = option(0.0, "S", "Seconds from exposure to arrival, or from trigger to photo.", ge=0, le=10)
    start: datetime | None = option(None, "ISO_TIME", "Play a video file from this time by the autopilot's clock.")
    min_height: float | None = option(None, "M", "Count only when armed and this many metres above take-off.", ge=0)
    record_only: bool = flag(False, "Save the frames and their poses, and run no model.")
    save_frames: bool = flag(True, "Save the video keyframes, for review and replay.")
    keep_free_mb: float = option(500, "MB", "With less free disk space than this, no images are stored.", ge=0)
    page: bool = flag(True, "Serve the live page.")
    host: str = option("127.0.0.1", "ADDRESS", "The live page's address; any but a loopback address needs a token.")
    port: int | None = option(None, "N", f"The live page's port; by default, {_DEFAULT_PORT}.", ge=0, le=65535)
    token: str | None = option(None, "TEXT", "The live page's password.", envvar="EDGECOUNT_TOKEN")

    def _check_conflicts(self) -> None:
        super()._check_conflicts()
        if self.page and not utils.is_loopback(self.host) and len(self.token or "") < _MIN_TOKEN_LENGTH:
            raise InputError(
                f"the page shows animal locations, so {self.host} needs a --token of {_MIN_TOKEN_LENGTH} characters"
            )
        if self.min_height is not None and not self.mavlink:
            raise InputError("--min-height needs --mavlink")
        if self.start and not self.mavlink and os.path.isfile(self.source):
            raise InputError("--start needs --mavlink, since it refers to the autopilot's clock")

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "source": redact_secrets(self.source)}

    def describe_unused_options(self) -> list[str]:
        """Return a note for each option that differs from its default but has no effect in this configuration."""
        return [
            f"--{name.replace('_', '-')} has no effect: {reason}"
            for names, is_unused, reason in self._list_usage_rules()
            for name in names.split()
            if is_unused and getattr(self, name) != getattr(RunOptions, name)
        ]

    def _list_usage_rules(self) -> list[tuple[str, bool, str]]:
        """Return (option names, whether they are unused, the reason)."""
        is_directory = os.path.isdir(self.source)
        is_file = os.path.isfile(self.source)
        is_configurable = not (is_directory or is_file) and _CONFIGURABLE_SOURCE_PATTERN.fullmatch(self.source.strip())
        return [
            ("camera_size camera_fps", not is_configurable, "only a CSI or USB camera can be configured"),
            ("start", not is_file, "--source is not a video file"),
            ("every_frame", is_directory, "every photo is examined"),
            ("system_id", not self.mavlink, "there is no --mavlink"),
            ("dem", not (self.mavlink or is_directory), "without --mavlink, video frames have no position"),
            ("overlay scout model backend", self.record_only, "--record-only detects nothing"),
            ("save_frames", self.record_only or is_directory, "photos and --record-only frames are always saved"),
            ("host port", not self.page, "--no-page is given"),
        ]

    @property
    def page_port(self) -> int:
        return _DEFAULT_PORT if self.port is None else self.port

    @property
    def camera_wh(self) -> tuple[int, int] | None:
        width, _, height = (self.camera_size or "").partition("x")
        return (int(width), int(height)) if self.camera_size else None


class DoctorOptions(RunOptions, command="doctor", positional_names=["source"]):
    python_only_names = ("overlay", "gimbal", "marine", "latency_s", "start", "save_frames")

    source: str = option("", "SRC", _SOURCE_HELP)  # empty if there is no camera to check
    out: Path = option(Path(), "DIR", _OUT_HELP)
    height: float | None = option(None, "M", "The planned height above the ground, in metres.", gt=0)
    speed: float | None = option(None, "M/S", "The planned ground speed, in metres per second.", gt=0)

    def _list_usage_rules(self) -> list[tuple[str, bool, str]]:
        rules = super()._list_usage_rules() if self.source else []
        return [*rules, ("overlay latency_s start save_frames", True, "doctor does not check it")]
