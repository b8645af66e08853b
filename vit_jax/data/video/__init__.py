"""Decoding videos, and cutting clips from them."""
