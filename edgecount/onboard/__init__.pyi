from .cameras.tethered import TetheredCamera as TetheredCamera
from .cameras.video import VideoCamera as VideoCamera
from .flight_directory import open_flight_directory as open_flight_directory
from .flight_loop import FlightLoop as FlightLoop
from .health.system import notify_systemd as notify_systemd
from .live_status import (
    LiveFrame as LiveFrame,
    LiveSnapshot as LiveSnapshot,
    LiveStatus as LiveStatus,
    StatusPublisher as StatusPublisher,
)
from .mavlink.connection import MavlinkConnection as MavlinkConnection
from .mavlink.vehicle import VehicleState as VehicleState, compute_pose_watermark_s as compute_pose_watermark_s
from .preflight import CheckResult as CheckResult, PreflightChecker as PreflightChecker
