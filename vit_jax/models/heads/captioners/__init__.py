"""Heads that write about a photo, or about the events of a video."""
