"""The timestamp format of the output files."""

from datetime import datetime, timedelta


def format_iso_utc(time_s: float) -> str:
    """Format a Unix time as ISO 8601 in UTC with milliseconds, such as `2026-01-15T10:30:00.250Z`."""
    utc_time = datetime(1970, 1, 1) + timedelta(milliseconds=round(time_s * 1000))
    return f"{utc_time.isoformat(timespec='milliseconds')}Z"
