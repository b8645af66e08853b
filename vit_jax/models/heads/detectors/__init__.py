"""Heads that find objects, on any backbone."""
