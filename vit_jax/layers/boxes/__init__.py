"""What detectors share. A box is (x0, y0, x1, y1), and each function is for one image."""
