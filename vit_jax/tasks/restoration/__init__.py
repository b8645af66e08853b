"""Mending and enlarging photos, and filling holes in videos."""
