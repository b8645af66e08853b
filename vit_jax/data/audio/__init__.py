"""Decoding sound, and turning it into samples or spectrograms."""
