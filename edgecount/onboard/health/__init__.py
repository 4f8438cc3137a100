"""Health checks and the event log of a flight."""
