"""The MAVLink connection against serial, TCP and third-party peers, each started on this host by the test."""

import os
import shutil
import socket
import threading
import time
from contextlib import closing
from importlib.util import find_spec

import pytest
from pymavlink.dialects.v10 import common as mavlink_v1
from pymavlink.dialects.v20 import common as mavlink

from autopilot import RunThread, find_free_port, wait_until
from builders import read_csv_rows
from edgecount.onboard import MavlinkConnection, PreflightChecker
from edgecount.options import DoctorOptions
from peers import require_dependency, start_process

CLOCK_ERROR_S = -67 * 86400


def test_mavsdk_ground_station_receives_the_total_through_mavproxy(tmp_path, hover_video, monkeypatch):
    require_dependency(find_spec("mavsdk"), "pip install mavsdk")
    mavproxy = os.environ.get("EDGECOUNT_MAVPROXY") or shutil.which("mavproxy.py")
    require_dependency(mavproxy, "MAVProxy's mavproxy.py")
    from mavsdk import ComponentType, Configuration, ForwardingOption, Mavsdk
    from mavsdk.plugins.telemetry import Telemetry
    from mavsdk.plugins.telemetry_server import telemetry_server as server

    monkeypatch.setattr("edgecount.onboard.mavlink.connection._STATUS_INTERVAL_S", 2)
    vehicle_port, onboard_port, ground_port = (find_free_port() for _ in range(3))
    routes = f"--master=udpin:127.0.0.1:{vehicle_port}", f"--out=udpin:127.0.0.1:{onboard_port}"
    flags = "--non-interactive", "--no-state", "--default-modules=", "--streamrate=-1"
    status_texts = []
    stop_event = threading.Event()
    with (
        start_process(mavproxy, *routes, *flags, cwd=tmp_path, env={**os.environ, "HOME": str(tmp_path)}),
        Mavsdk(Configuration.create_with_component_type(ComponentType.AUTOPILOT)) as vehicle,
        Mavsdk(Configuration.create_with_component_type(ComponentType.GROUND_STATION)) as ground_station,
        RunThread(tmp_path / "out", hover_video.path, mavlink=f"udpout:127.0.0.1:{onboard_port}", hfov=15) as run,
    ):
        # The vehicle forwards between its two links, as an autopilot does between the companion and the radio.
        vehicle.add_any_connection_with_forwarding(f"udpout://127.0.0.1:{vehicle_port}", ForwardingOption.ON)
        vehicle.add_any_connection_with_forwarding(f"udpout://127.0.0.1:{ground_port}", ForwardingOption.ON)
        ground_station.add_any_connection(f"udpin://127.0.0.1:{ground_port}")
        publisher = server.TelemetryServer(vehicle.server_component())

        def publish_telemetry():
            while not stop_event.wait(0.05):
                position = server.Position(-63.4, -57, 70, 60)
                publisher.publish_position(position, server.VelocityNed(0, 0, 0), server.Heading(30))
                publisher.publish_attitude(server.EulerAngle(1, 2, 30, 0), server.AngularVelocityBody(0, 0, 0))
                publisher.publish_unix_epoch_time(round(1e6 * (time.time() + CLOCK_ERROR_S)))

        def list_nonzero_totals():
            return [int(text.split()[1]) for text in status_texts if " animals" in text and " 0 " not in text]

        (thread := threading.Thread(target=publish_telemetry)).start()
        try:
            telemetry = Telemetry(ground_station.first_autopilot(20))
            telemetry.subscribe_status_text(lambda status, *_: status_texts.append(status.text))
            run.wait_for_rows("frames WHERE count AND lat")
            totals = wait_until(list_nonzero_totals)
            summary = run.finish()
        finally:
            stop_event.set()
            thread.join()
    assert [totals[0], summary["animals"]] == pytest.approx([hover_video.animal_count] * 2, rel=0.05)
    row = [row for row in read_csv_rows(tmp_path / "out/flight-0001/frames.csv") if row["lat"]][-1]
    assert [float(row[key]) for key in ("lat", "lon", "height_m", "yaw_deg")] == pytest.approx([-63.4, -57, 60, 30])
    expected_dates = {time.strftime("%F", time.gmtime(time.time() + CLOCK_ERROR_S - age_s)) for age_s in (0, 600)}
    assert row["time_utc"][:10] in expected_dates


def build_autopilot_packets(dialect=mavlink):
    codec = dialect.MAVLink(None, 3, 1)
    heartbeat = codec.heartbeat_encode(1, 3, 128, 0, 4)
    position = codec.global_position_int_encode(9, 10**8, 10**8, 0, 50_000, 0, 0, 0, 0)
    return b"\xfd\x07noise" + (heartbeat.pack(codec) + position.pack(codec)) * 3


def receive_message(read_bytes, name):
    codec = mavlink.MAVLink(None)
    codec.robust_parsing = True
    while True:
        for message in codec.parse_buffer(read_bytes(4096)) or ():
            if message.get_type() == name:
                return message


def test_serial_port_is_reopened_and_mavlink_1_is_answered_in_mavlink_1(tmp_path):
    pty = pytest.importorskip("pty")
    tty = pytest.importorskip("tty")
    with MavlinkConnection(f"{tmp_path / 'tty'},57600", None) as link:
        for _ in range(2):  # connected after start-up, then reconnected
            controller_fd, device_fd = pty.openpty()
            tty.setraw(device_fd)
            (tmp_path / "tty").symlink_to(os.ttyname(device_fd))
            with open(controller_fd, "r+b", buffering=0) as port:
                assert receive_message(port.read, "HEARTBEAT").type == mavlink.MAV_TYPE_ONBOARD_CONTROLLER
                link.animal_count = 12
                sent_s = time.monotonic()
                port.write(build_autopilot_packets(mavlink_v1))
                wait_until(lambda: link.vehicle.last_fix_s > sent_s)  # noqa: B023
                request = receive_message(port.read, "COMMAND_LONG")
            assert (request.get_msgbuf()[0], request.get_srcSystem(), request.command) == (0xFE, 3, 511)
            (tmp_path / "tty").unlink()
            os.close(device_fd)


def test_tcp_client_reconnects():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        MavlinkConnection(f"tcp:127.0.0.1:{server.getsockname()[1]}", None) as link,
    ):
        server.settimeout(30)
        for _ in range(2):
            with closing(server.accept()[0]) as connection:
                sent_s = time.monotonic()
                connection.sendall(build_autopilot_packets())
                wait_until(lambda: link.vehicle.last_fix_s > sent_s)  # noqa: B023
                assert link.vehicle.relative_alt_m == 50
                assert receive_message(connection.recv, "HEARTBEAT").get_srcComponent() == 191


def test_doctor_distinguishes_corrupt_data_from_no_data(monkeypatch):
    monkeypatch.setattr("edgecount.onboard.preflight._TIMEOUT_S", 0)
    with socket.create_server(("127.0.0.1", 0)) as server:
        options = DoctorOptions(mavlink=f"tcp:127.0.0.1:{server.getsockname()[1]}")
        server.settimeout(30)
        with MavlinkConnection(options.mavlink, None) as link, closing(server.accept()[0]) as connection:
            checker = PreflightChecker(options, link)
            assert "no data arrives" in next(checker.check_autopilot()).finding
            connection.sendall(bytes(200))
            wait_until(lambda: link.corrupt_byte_count > 100)
            assert "corrupt; check the baud rate" in next(checker.check_autopilot()).finding
