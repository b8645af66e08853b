"""Heads that turn a backbone's feature maps into logits for every pixel."""
