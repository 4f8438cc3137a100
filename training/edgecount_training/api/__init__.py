"""The public functions, `train` and `evaluate`."""
