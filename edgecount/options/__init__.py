"""The options of each command, declared once for the command line, YAML files and Python."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
