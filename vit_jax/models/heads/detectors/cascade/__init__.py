"""Cascade Mask R-CNN."""
