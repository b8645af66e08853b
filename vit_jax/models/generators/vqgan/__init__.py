"""VQ-GAN, and the files of diffusers' `VQModel`."""
