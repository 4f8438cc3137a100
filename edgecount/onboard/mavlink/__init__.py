"""The MAVLink connection to the autopilot, its clocks and the vehicle state."""
