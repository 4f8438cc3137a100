"""Exporting edgecount's models. Only exporting a checkpoint needs torch."""

from edgecount_export.api import export

__all__ = ["export"]
