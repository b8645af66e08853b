"""Data sets, decoding, augmentation and batching."""
