import time

from edgecount.onboard import MavlinkConnection, StatusPublisher, TetheredCamera
from edgecount.onboard.flight_directory import FlightDirectory
from edgecount.onboard.health.monitor import HealthMonitor
from edgecount.options import RunOptions
from edgecount.storage import FlightDatabase, RunMetadata
from edgecount.utils import SILENT_PROGRESS


def test_system_clock_step_is_logged_and_does_not_shift_frame_times(tmp_path, monkeypatch):
    link = MavlinkConnection(None, None)
    link.vehicle.utc_clock.add_sample(1.8e9, 10)
    camera = TetheredCamera(RunOptions(source=str(tmp_path), out=tmp_path, keep_free_mb=0), link.vehicle)
    with FlightDatabase.create(tmp_path / "flight.db", (), RunMetadata("run")) as database:
        monitor = HealthMonitor(FlightDirectory(tmp_path, database), camera, StatusPublisher(link, SILENT_PROGRESS))
    monitor.check_health(time.monotonic())
    event_log = monitor.event_log
    stepped_time_s = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: stepped_time_s)
    monitor.check_health(time.monotonic())
    assert [event.kind for event in event_log.events] == ["clock step"] and "computer" in event_log.events[0].detail
    assert link.vehicle.utc_clock.offset_s == 1.8e9 - 10
