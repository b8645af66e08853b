"""Joints and meshes in 3D, from photos, point clouds or keypoints."""
