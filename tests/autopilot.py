"""A mock autopilot on 127.0.0.1, and `edgecount run` in a process or a thread. The benchmarks use them too."""

import json
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from math import radians

from pymavlink.dialects.v20 import ardupilotmega as mavlink

import edgecount
from edgecount.structures import Pose

START_S = 1_768_473_000.0  # the Unix time at which simulated flights start


def find_free_port(socket_type=socket.SOCK_DGRAM):
    with socket.socket(socket.AF_INET, socket_type) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60):
    """Return the first truthy result of `condition`."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"timed out after {timeout_s} s"
        time.sleep(0.05)
    return result


def get_northbound_pose(time_s):
    return Pose(-63.4 + 5e-5 * (time_s - START_S), -57, 60, 0, 0, 0)


def get_hover_pose(_):
    return get_northbound_pose(START_S)


def send_message(vehicle, received_s, name, *fields, system_id=1):
    """Encode and decode a MAVLink message, and pass it to a `VehicleState`."""
    codec = mavlink.MAVLink(None, system_id, 1)
    packet = getattr(codec, f"{name}_encode")(*fields).pack(codec)
    vehicle.handle_message(codec.decode(bytearray(packet)), received_s)


class MockAutopilot:
    """Streams `get_pose(unix_time_s)`, starting at `start_s` when the first packet arrives.

    It answers TIMESYNC and ignores all other requests.
    """

    def __init__(self, get_pose=get_northbound_pose, start_s=START_S, rate_hz=20, system_id=7, uptime_s=100):
        self.is_armed = True
        self.is_silent = False
        self.has_fix = True
        self.clock_error_s = 0
        self.received_messages = []  # (monotonic time, message)
        self._get_pose = get_pose
        self._start_s = start_s
        self._rate_hz = rate_hz
        self._uptime_s = uptime_s
        self._connected_s = self._boot_s = self._peer = None
        self._codec = mavlink.MAVLink(self, system_id, 1)
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self.url = f"udpout:127.0.0.1:{self._socket.getsockname()[1]}"
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._exchange_messages, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()
        self._socket.close()

    def write(self, data):
        if self._peer and not self.is_silent:
            self._socket.sendto(data, self._peer)

    @property
    def now_s(self):
        return self._start_s + time.monotonic() - self._connected_s

    def reboot(self):
        self._boot_s = time.monotonic() - 2

    def send_trigger(self):
        """Return the trigger's Unix time."""
        self._codec.camera_trigger_send(round(1e6 * (time_s := self.now_s)), 0)
        return time_s

    def get_messages(self, name):
        return [message for _, message in self.received_messages if message.get_type() == name]

    def has_status_text(self, text):
        return any(text in message.text for message in self.get_messages("STATUSTEXT"))

    def _exchange_messages(self):
        tick = deadline_s = 0
        while not self._stop_event.is_set():
            self._socket.settimeout(max(1e-3, deadline_s - time.monotonic()) if self._connected_s else 0.05)
            with suppress(TimeoutError, ConnectionError):
                data, self._peer = self._socket.recvfrom(4096)
                if not self._connected_s:
                    self._boot_s = time.monotonic() - self._uptime_s
                    self._connected_s = time.monotonic()
                for message in self._codec.parse_buffer(data) or ():
                    self.received_messages.append((time.monotonic(), message))
                    if message.get_type() == "TIMESYNC":
                        self._codec.timesync_send(round(1e9 * (time.monotonic() - self._boot_s)), message.ts1)
            if self._connected_s and (now_s := time.monotonic()) >= deadline_s:
                self._send_telemetry(now_s, should_send_status=tick % max(1, self._rate_hz // 2) == 0)
                tick += 1
                deadline_s = now_s + 1 / self._rate_hz

    def _send_telemetry(self, now_s, should_send_status):
        time_s = self._start_s + now_s - self._connected_s
        boot_ms = round(1e3 * (now_s - self._boot_s))
        if should_send_status:
            self._codec.heartbeat_send(2, 3, mavlink.MAV_MODE_FLAG_SAFETY_ARMED if self.is_armed else 0, 0, 4)
            self._codec.system_time_send(round(1e6 * (time_s + self.clock_error_s)), boot_ms)
            self._codec.gps_raw_int_send(0, 3 if self.has_fix else 0, 0, 0, 0, 0, 0, 0, 0, 12)
        if pose := self._get_pose(time_s):
            position = round(1e7 * pose.lat_deg), round(1e7 * pose.lon_deg), *[round(1e3 * pose.height_m)] * 2
            self._codec.global_position_int_send(boot_ms, *position, 0, 0, 0, 65535)
            self._codec.attitude_send(boot_ms, *map(radians, (pose.roll_deg, pose.pitch_deg, pose.yaw_deg)), 0, 0, 0)


class _BackgroundRun:
    def __enter__(self):
        return self

    def query_value(self, query, flight_number=1):
        """Return the first value of the result, or None if the flight's database does not exist yet."""
        self._check_not_failed()
        uri = f"{(self.output_directory / f'flight-{flight_number:04}/flight.db').as_uri()}?mode=rw"
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(uri, uri=True)) as database:
            return (database.execute(query).fetchone() or [None])[0]

    def wait_for_rows(self, from_clause, flight_number=1):
        return wait_until(lambda: self.query_value(f"SELECT count(*) FROM {from_clause}", flight_number))


class RunProcess(_BackgroundRun):
    """The `run` command in a subprocess, which is killed with SIGKILL on leaving the context."""

    def __init__(self, output_directory, source, *options, model="penguin", python=sys.executable, env=None):
        self.output_directory = output_directory
        self.log_path = output_directory.with_name(f"{output_directory.name}.log")
        arguments = ["run", "--source", source, "--out", output_directory, "--port", 0, "--json", *options]
        if model:
            arguments += ["--model", model]
        with self.log_path.open("ab") as log:
            command = [python, "-m", "edgecount", *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=env)

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def _check_not_failed(self):
        assert self.process.poll() in (None, 0, -signal.SIGKILL), self.log_path.read_text()

    def finish(self, should_stop=True):
        """Wait for the process to exit, and return the last flight's summary."""
        if should_stop:
            self.process.send_signal(signal.SIGTERM)
        output, _ = self.process.communicate(timeout=300)
        assert self.process.returncode == 0, self.log_path.read_text()
        return json.loads(output)


class RunThread(_BackgroundRun):
    """`edgecount.run` in a thread, which avoids the start-up time of a process."""

    def __init__(self, output_directory, source, model="penguin", **options):
        self.output_directory = output_directory
        self._stop_event = threading.Event()
        self._executor = ThreadPoolExecutor(1)
        options |= {"out": output_directory, "model": model, "page": False, "stop": self._stop_event}
        self._future = self._executor.submit(edgecount.run, source, **options)

    def __exit__(self, *_):
        self._stop_event.set()
        self._executor.shutdown()

    def _check_not_failed(self):
        if self._future.done():
            self._future.result()

    def finish(self, should_stop=True):
        """Wait for the run to return, and return the last flight's summary."""
        if should_stop:
            self._stop_event.set()
        return list(self._future.result(300).values())[-1].to_json()
