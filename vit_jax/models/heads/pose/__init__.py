"""Models of joints and meshes in 3D."""
