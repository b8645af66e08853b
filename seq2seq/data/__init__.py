"""Parallel text: reading it, its vocabulary, and its batches."""
