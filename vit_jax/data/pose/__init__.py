"""Joints and meshes in 3D, and the inputs that they are found from."""
