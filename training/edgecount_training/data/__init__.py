"""Crop sampling, augmentation and batch loading."""
