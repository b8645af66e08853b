"""Heads, which go on any backbone."""
