"""Video instance segmentation: each object has a mask in every frame that shows it."""
