"""Conversion of third-party ONNX detectors to edgecount models. No third-party detector package is imported."""

IMPORTED_RECIPES = frozenset({"ultralytics", "rf-detr", "herdnet", "owl", "retinanet"})  # values of `ModelInfo.recipe`
