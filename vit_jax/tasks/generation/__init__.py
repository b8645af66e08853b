"""Making new images: pixel by pixel, from codes, or by a GAN."""
