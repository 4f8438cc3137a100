"""Live camera sources: video streams and tethered still cameras."""
