"""The flight loop aboard the aircraft, with its cameras, MAVLink connection and health checks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
