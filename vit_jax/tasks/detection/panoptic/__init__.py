"""Panoptic segmentation: each pixel gets a class and, if that is one of things, an object."""
