"""One backend for each inference runtime."""
