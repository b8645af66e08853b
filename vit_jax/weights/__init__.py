"""Stored weights: checkpoints, exports, rules that rename arrays, and fitting them to a model."""
