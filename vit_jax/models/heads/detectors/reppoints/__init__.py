"""RepPoints v2."""
