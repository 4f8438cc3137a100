"""Registration joined with tracking, so that each animal is counted once across overlapping frames."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
