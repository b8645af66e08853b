"""Models that make new images."""
