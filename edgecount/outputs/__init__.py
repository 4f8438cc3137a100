"""Writers of the files that are derived from `flight.db`: CSV, GIS, JSON, map and HTML report."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
