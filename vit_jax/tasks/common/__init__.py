"""What tasks build on: from a config to a model, and from stored weights to predictions."""
