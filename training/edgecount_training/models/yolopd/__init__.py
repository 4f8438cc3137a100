"""YoloPd, the box detector for small animals."""
