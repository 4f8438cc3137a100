"""An in-process model of ArduPilot's and PX4's MAVLink behaviour, on a simulated clock.

It follows their source code, and has not been compared with a running autopilot.
"""

import struct
from math import radians

import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as mavlink
from scipy.spatial.transform import Rotation

from autopilot import START_S
from edgecount.onboard import MavlinkConnection

ARDUPILOT, PX4 = mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA, mavlink.MAV_AUTOPILOT_PX4
MONOTONIC_START_S = 1000.0
TICK_HZ = 10


class SimulatedFirmware:
    """Hovers 120 m above the take-off point, and exchanges packets with `link`, whose thread is not started.

    Args:
        streams: By the name under which a stream is requested, a function from the codec to its messages.
        denied_names: Streams for which SET_MESSAGE_INTERVAL is denied.
    """

    def __init__(
        self, autopilot=ARDUPILOT, version=(4, 7), parameters=(), attitude_deg=(0, 0, 0), denied_names=(), **streams
    ):
        self.link = MavlinkConnection("udpout:127.0.0.1:9", None)
        self.codec = mavlink.MAVLink(None, 1, 1)
        self.uptime_s = 100.0
        self.requests = []  # the messages from `link`
        self.log = b""
        self._tick = 0
        self._autopilot = autopilot
        self._version = version
        self._parameters = dict(parameters)
        self._denied_names = denied_names
        self._link_codec = mavlink.MAVLink(None, 1, mavlink.MAV_COMP_ID_ONBOARD_COMPUTER)
        self._streams = {
            "HEARTBEAT": lambda codec: [codec.heartbeat_encode(2, autopilot, 128, 0, 4)],
            "SYSTEM_TIME": lambda codec: [codec.system_time_encode(round(1e6 * self.unix_s), self.boot_ms)],
            "GPS_RAW_INT": lambda codec: [codec.gps_raw_int_encode(0, 3, *[0] * 8)],
            "GLOBAL_POSITION_INT": lambda codec: [
                codec.global_position_int_encode(self.boot_ms, 10**8, 10**8, 0, 120_000, 0, 0, 0, 0)
            ],
            "ATTITUDE": lambda codec: [codec.attitude_encode(self.boot_ms, *map(radians, attitude_deg), 0, 0, 0)],
        }
        self.rates_hz = dict.fromkeys(self._streams, 1) | {"GLOBAL_POSITION_INT": 2, "ATTITUDE": 2}
        self._streams |= streams

    @property
    def now_s(self):
        return MONOTONIC_START_S + self._tick / TICK_HZ

    @property
    def unix_s(self):
        return START_S + self._tick / TICK_HZ

    @property
    def boot_ms(self):
        return round(1e3 * (self.uptime_s + self._tick / TICK_HZ))

    def advance(self, duration_s):
        for _ in range(round(duration_s * TICK_HZ)):
            self._tick += 1
            for name, rate_hz in self.rates_hz.items():
                if name in self._streams and self._tick % max(1, round(TICK_HZ / rate_hz)) == 0:
                    self.send_messages(*self._streams[name](self.codec))
            slot, remainder = divmod(self._tick % (2 * TICK_HZ), 2)
            if not remainder and (request := self.link._encode_slot(self._link_codec, slot, self.now_s)):
                self.requests.append(self.codec.decode(bytearray(request.pack(self._link_codec))))
                self._answer_request(self.requests[-1])

    def send_messages(self, *messages):
        for index, message in enumerate(messages):
            packet = message.pack(self.codec)
            self.log += round(1e6 * self.unix_s + 1000 * index).to_bytes(8, "big") + packet
            self.link._handle_messages([self.codec.decode(bytearray(packet))], self.now_s + index / 1000)

    def _answer_request(self, request):
        if request.get_type() == "PARAM_REQUEST_READ" and request.param_id in self._parameters:
            value = self._parameters[request.param_id]
            value = struct.unpack("<f", struct.pack("<i", value))[0] if self._autopilot == PX4 else value
            self.send_messages(self.codec.param_value_encode(request.param_id.encode(), value, 6, 900, 0))
        elif request.get_type() == "COMMAND_LONG":
            name = mavlink.mavlink_map[int(request.param1)].msgname
            result = mavlink.MAV_RESULT_DENIED if name in self._denied_names else mavlink.MAV_RESULT_ACCEPTED
            self.send_messages(self.codec.command_ack_encode(request.command, result, 0, 0, 1, 191))
            if name == "AUTOPILOT_VERSION":
                version = self._version[0] << 24 | self._version[1] << 16
                self.send_messages(self.codec.autopilot_version_encode(0, version, 0, 0, 0, *[[0] * 8] * 3, 0, 0, 0))
            elif name not in self._denied_names:
                self.rates_hz[name] = 1e6 / request.param2


def encode_gimbal_status(codec, angles_deg, flags, device_id=1):
    wxyz = np.roll(Rotation.from_euler("ZYX", angles_deg[::-1], degrees=True).as_quat(), 1)
    return codec.gimbal_device_attitude_status_encode(0, 0, 0, flags, wxyz, 0, 0, 0, 0, 0, 0, device_id)


def encode_range(codec, distance_m, max_distance_m, sensor_id):
    return codec.distance_sensor_encode(0, 20, 100 * max_distance_m, 100 * distance_m, 0, sensor_id, 25, 0)
