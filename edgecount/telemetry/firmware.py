"""The autopilot's firmware and parameters, which determine the reference frame of the gimbal angles that it reports."""

import re
import struct
from dataclasses import dataclass, field
from typing import Any, Literal

# `reported`: as the message's flags state. `heading`: roll and pitch from the horizon, and yaw from the aircraft's
# heading, whatever the flags state. `servo`: the joint angles, relative to the airframe.
GimbalFrame = Literal["reported", "heading", "servo"]

ARDUPILOT, PX4 = 3, 12  # values of MAV_AUTOPILOT
_ARDUPILOT_SERVO_MOUNT = 1
_ARDUPILOT_TARGET_VERSION = (4, 5)  # the only release that reports a servo mount's target, and not its joint angles
_PX4_AUX_OUTPUT = 0
_PX4_STABILIZED_TILT_MODES = (1, 3)  # values of MNT_DO_STAB
_PX4_SETPOINT_VERSION = (1, 18)  # from this release, an AUX gimbal's flags are correct
_PARAMETER_TYPE_INT32 = 6
_MIN_NORMAL_FLOAT32 = 2.0**-126
_BANNER_PATTERN = re.compile(r"Ardu\w+ V(\d+)\.(\d+)")


@dataclass
class FirmwareInfo:
    """What a log or the live connection has revealed about the autopilot.

    Attributes:
        autopilot: A value of MAV_AUTOPILOT.
        version: The major and minor version.
        parameters: Those of the mount, by name.
    """

    autopilot: int | None = None
    version: tuple[int, int] | None = None
    parameters: dict[str, float] = field(default_factory=dict)

    def handle_message(self, name: str, message: Any) -> str | None:
        """Update from a pymavlink `message` of the autopilot, whose type is `name`.

        Returns:
            The name of the parameter that was read, `name` for an AUTOPILOT_VERSION, and otherwise None.
        """
        if name == "HEARTBEAT":
            self.autopilot = message.autopilot
        elif name == "STATUSTEXT":
            self.parse_banner(message.text)
        elif name == "AUTOPILOT_VERSION" and message.flight_sw_version:
            self.version = message.flight_sw_version >> 24, message.flight_sw_version >> 16 & 0xFF
            return name
        elif name == "PARAM_VALUE" and message.param_id.startswith("MNT"):
            value = message.param_value
            # ArduPilot casts an integer to a float. PX4 copies its bytes, which gives a subnormal float.
            if message.param_type == _PARAMETER_TYPE_INT32 and abs(value) < _MIN_NORMAL_FLOAT32:
                (value,) = struct.unpack("<i", struct.pack("<f", value))
            self.parameters[message.param_id] = value
            return str(message.param_id)
        return None

    def parse_banner(self, text: str) -> None:
        """Read the version from ArduPilot's start-up text, such as `ArduCopter V4.6.2 (1ebd4d99)`."""
        if match := _BANNER_PATTERN.match(text):
            self.version = int(match[1]), int(match[2])

    def list_gimbal_parameters(self, device_id: int) -> tuple[str, ...]:
        """Return the names of the parameters that `get_gimbal_frame` requires. An ID of 0 means the first mount."""
        if self.autopilot == PX4:
            return "MNT_MODE_OUT", "MNT_DO_STAB"
        if self.autopilot != ARDUPILOT:
            return ()
        is_before_4_3 = self.version < (4, 3) if self.version else "MNT_TYPE" in self.parameters
        return ("MNT_TYPE", "MNT_STAB_TILT") if is_before_4_3 else (f"MNT{max(device_id, 1)}_TYPE",)

    def get_gimbal_frame(self, device_id: int) -> GimbalFrame | None:
        """Return the frame of the angles that the autopilot reports for a mount, or None if a parameter is unknown."""
        values = [self.parameters.get(name) for name in self.list_gimbal_parameters(device_id)]
        if None in values:
            return None
        if self.autopilot == PX4:
            output_mode, stabilization_mode = values
            if output_mode != _PX4_AUX_OUTPUT or (self.version and self.version >= _PX4_SETPOINT_VERSION):
                return "reported"
            return "servo" if stabilization_mode in _PX4_STABILIZED_TILT_MODES else "heading"
        is_servo = values and values[0] == _ARDUPILOT_SERVO_MOUNT and all(values[1:])
        return "servo" if is_servo and self.version != _ARDUPILOT_TARGET_VERSION else "reported"
