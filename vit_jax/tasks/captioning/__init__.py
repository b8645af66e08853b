"""Captions for photos, and for the events of videos."""
