"""Count animals in aerial imagery.

Each command has a function with the same options: `count`, `replay`, `run`, `demo`, `bench`, `doctor`,
`read_telemetry`, `simulate_flight`, `report_flight`, `open_review` and `estimate_population`. A path or a time may be
given as a string, and an option that is None counts as omitted. Bad input raises `InputError`. `open_detector` runs a
model on one image in memory. Each name is imported on first use. The log goes to the `edgecount` logger.
"""

import lazy_loader

__version__ = "0.4.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
