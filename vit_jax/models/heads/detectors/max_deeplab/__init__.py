"""MaX-DeepLab: panoptic segmentation without boxes."""
