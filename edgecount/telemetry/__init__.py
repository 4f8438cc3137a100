"""Where the aircraft was, and when."""
