"""ViViT and TimeSformer."""
