"""DETR, Deformable DETR and UP-DETR."""
