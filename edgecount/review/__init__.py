"""Checking a run by eye, and what the checks say of its total."""
